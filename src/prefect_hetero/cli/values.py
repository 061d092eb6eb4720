"""Reads the values of flags."""

import argparse
import json
from contextlib import suppress
from typing import Any


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"needs a whole number of at least 1, not {text!r}")
    return int(text)


def number_or_text(text: str) -> float | str:
    """Read a number as one, exactly if it is whole.

    >>> number_or_text("-999"), number_or_text("-.5"), number_or_text("n/a")
    (-999, -0.5, 'n/a')
    """
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return text


def pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name.strip() and equals and value):
        # The text is not repeated, as it may be a secret.
        raise argparse.ArgumentTypeError("needs a name and a value, joined by '=' with no spaces")
    return name.strip(), value


def typed(text: str) -> Any:
    """Read a number, boolean, list or object as one; all else is text.

    >>> typed("0.1"), typed("True"), typed("binary:logistic"), typed("007")
    (0.1, True, 'binary:logistic', '007')
    """
    try:
        return json.loads(text.lower() if text.lower() in ("true", "false") else text)
    except ValueError:
        return text


def whole(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"needs a whole number, not {text!r}")
    return int(text)


def port(text: str) -> int:
    if whole(text) > 65535:
        raise argparse.ArgumentTypeError(f"needs a port up to 65535, not {text}")
    return int(text)
