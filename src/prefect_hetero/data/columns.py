"""Looks up a frame's columns by the names a user gives. Imports neither Prefect nor Dask."""

from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Any

from prefect_hetero.errors import HeteroError
from prefect_hetero.utils.text import did_you_mean

MOST_LISTED = 12


def find(names: Any, columns: Iterable[Hashable], role: str) -> list[Hashable]:
    """Return the frame's own names for these columns. The names 0 and "0" match each other."""
    by_text = {str(column): column for column in columns}
    names = () if names is None and role != "label" else names
    names = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    if missing := [str(name) for name in names if str(name) not in by_text]:
        hint = did_you_mean(missing[0], by_text)
        raise HeteroError(
            f"The data has no {role} column {listed(missing)}. "
            + f"{hint} Its columns are {listed(by_text)}.".lstrip()
        )
    return [by_text[str(name)] for name in names]


def dtypes_of(frame: Any) -> dict[Hashable, Any]:
    check_unique(names := list(frame.columns))
    return dict(zip(names, frame.dtypes, strict=True))


def check_unique(names: Iterable[Hashable]) -> None:
    if repeated := [name for name, n in Counter(map(str, names)).items() if n > 1]:
        raise HeteroError(f"More than one column is named {listed(repeated)}. Rename them.")


def listed(names: Iterable[Hashable]) -> str:
    """Quote column names for a message, up to `MOST_LISTED` of them."""
    shown = [repr(str(name)) for name in names]
    more = f" and {len(shown) - MOST_LISTED} more" if len(shown) > MOST_LISTED else ""
    return ", ".join(shown[:MOST_LISTED]) + more
