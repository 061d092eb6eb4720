"""Wording that error messages share."""

from collections.abc import Iterable
from difflib import get_close_matches


def did_you_mean(given: object, known: Iterable[str]) -> str:
    """Suggest the known name that is closest to a mistyped one, or return "" if none is close.

    >>> did_you_mean("max_dept", ["eta", "max_depth"]), did_you_mean("AGE", ["age"])
    ("Did you mean 'max_depth'?", "Did you mean 'age'?")
    >>> did_you_mean("colour", ["eta"])
    ''
    """
    names = {name.lower(): name for name in reversed(list(known))}
    close = get_close_matches(str(given).lower(), names, n=1)
    return f"Did you mean {names[close[0]]!r}?" if close else ""
