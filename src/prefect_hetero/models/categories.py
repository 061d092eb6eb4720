"""Encodes text and categorical values as the numeric codes that a model takes. No I/O.

A column's *levels* are its distinct values. A value's code is its index among them, as a float,
and NaN stands for a value that is missing or not among them.
"""

import functools
import math
import re
import sys
from collections.abc import Hashable, Iterable, Sequence
from datetime import date
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np

from prefect_hetero.data.devices import arrays_for, is_on_gpu
from prefect_hetero.errors import HeteroError

Level = str | int | float
Levels = tuple[Level, ...]
# A value that stands for a missing one, as `as_missing` returns it.
Missing = float | str | None

MOST_CATEGORIES = 2**16
_MIDNIGHT = " 00:00:00"
_DATE = re.compile(
    r"(\d{4}-(0[1-9]|1[0-2])(-\d\d)?|\d{4}[/.]\d\d?[/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}"
    r"|\d\d?/\d\d?/\d\d)([ T]\d\d?:\d\d.*)?"
)


class Codebook:
    """Looks up values among levels. It is built once, and may be used from several threads.

    Readers infer types per file, so "7" in one file matches 7 in another.

    >>> Codebook(["7", "b", "?"], missing="?").codes([7, "b", "new", "?", None])
    [0, 1, nan, nan, nan]
    """

    def __init__(self, levels: Sequence[Level], missing: Level | None = None) -> None:
        self._levels, self._missing = levels, missing
        self._codes: dict[Level | None, float] = {None: np.nan}
        for code, level in enumerate(levels):
            self._codes[level] = np.nan if _is_missing(level, missing) else code

    def encode(self, column: Any, name: Hashable, strict: bool = False) -> Any:
        """Return the codes of a pandas or cuDF column.

        With `strict`, raise for a value of a type that none of the levels can have had.
        """
        indices, distinct = _factorize(column, name)
        codes = self.codes([_as_level(value) for value in distinct])
        for value, code in zip(distinct, codes, strict=True) if strict else ():
            if math.isnan(code) and not self._could_be_level(value):
                raise HeteroError(
                    f"The model knows {str(name)!r} as text, but was given {value!r:.40}. Give the "
                    "text itself, and no code for it: `model.categories` lists the known values."
                )
        return _take(codes, indices)

    def codes(self, values: Sequence[Level | None]) -> list[float]:
        exact = self._codes
        return [exact[value] if value in exact else self._of_other_type(value) for value in values]

    @functools.cached_property
    def is_only_text(self) -> bool:
        """Whether there are levels, and no number or boolean could match one of them."""
        keys = [key for _, key in self._by_normalized]
        return bool(keys) and all(isinstance(k, str) and k not in ("true", "false") for k in keys)

    def _could_be_level(self, value: Any) -> bool:
        level = _as_level(value)
        if isinstance(value, str) or level is None or _is_missing(level, self._missing):
            return True
        return is_mostly_dates(self._levels) if isinstance(value, date) else not self.is_only_text

    def _of_other_type(self, value: Any) -> float:
        # A date is the same level as a timestamp of its midnight.
        for day in (f"{value}{_MIDNIGHT}", str(value).removesuffix(_MIDNIGHT)):
            if day in self._codes and _DATE.fullmatch(day):
                return self._codes[day]
        return self._by_normalized.get((not isinstance(value, str), _normalized(value)), np.nan)

    @functools.cached_property
    def _by_normalized(self) -> dict[tuple[bool, Level], float]:
        found: dict[tuple[bool, Level], float] = {}
        for level, code in self._codes.items():
            if level is not None:
                key = isinstance(level, str), _normalized(level)
                found[key] = np.nan if key in found else code
        return found


def as_missing(value: object) -> Missing:
    """Check the argument `missing`. Text that reads as a number, as from a form, is that number.

    >>> [as_missing(value) for value in (-999, "-999", "?", float("nan"), None)]
    [-999.0, -999.0, '?', None, None]
    """
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Real | str):
        raise HeteroError(
            f"`missing` must be one number or one text, such as -999, not {value!r}. Replace "
            "any other values before this step."
        )
    try:
        number = float(value)
    except ValueError:
        return str(value)
    if math.isfinite(number):
        return number
    # JSON has no infinity, but any number beyond the range of float32 is infinite there.
    return None if math.isnan(number) else math.copysign(sys.float_info.max, number)


def learn(column: Any, name: Hashable, missing: Missing = None) -> tuple[Any, Levels]:
    """Return a column's codes among its own levels, and those levels, sorted."""
    indices, distinct = _factorize(column, name)
    check_count(len(distinct), name)
    found = [_as_level(value) for value in distinct]
    levels = _sorted_levels(
        level for level in found if level is not None and not _is_missing(level, missing)
    )
    return _look_up(indices, found, levels), levels


def translate(codes: Any, old: Sequence[Level] | None, new: Sequence[Level]) -> Any:
    """Recode from the `old` levels to the `new` ones. With no `old`, `codes` holds raw values."""
    xp = arrays_for(is_on_gpu(codes))
    if old is None:
        distinct, indices = xp.unique(codes, return_inverse=True)
        # Converting through the shortest string turns the float32 nearest to 0.1 back into 0.1.
        values = np.array(distinct.tolist(), "float32").astype(str).astype("float64").tolist()
        return _look_up(indices, [_as_level(value) for value in values], new)
    return _look_up(xp.where(codes != codes, -1, codes).astype("int32"), old, new)


def merge(partitions: Sequence[Levels]) -> Levels:
    """Return the union of several partitions' levels."""
    if all(levels == partitions[0] for levels in partitions):
        return partitions[0]
    return _sorted_levels(level for levels in partitions for level in levels)


def absent(found: Sequence[Level], levels: Sequence[Level]) -> list[Level]:
    """List the values that have no code among these levels."""
    codes = Codebook(levels).codes(found)
    return [value for value, code in zip(found, codes, strict=True) if math.isnan(code)]


def check_count(count: int, name: Hashable) -> None:
    if count > MOST_CATEGORIES:
        raise HeteroError(
            f"A text or categorical column may have {MOST_CATEGORIES:,} distinct values, but "
            f"{name!r} has at least {count:,}. Leave it out with `exclude` if it is an id, or "
            "turn it into numbers first."
        )


def is_mostly_numbers(levels: Levels) -> bool:
    """Return whether a text column looks like numbers mixed with a few stray words.

    >>> is_mostly_numbers((*map(str, range(30)), "n/a")), is_mostly_numbers(("1", "2", "x"))
    (True, False)
    """
    numbers = sum(isinstance(v, str) and isinstance(_normalized(v), float) for v in levels)
    return numbers > max(20, 0.9 * len(levels))


def is_mostly_dates(levels: Sequence[Level]) -> bool:
    """Return whether a text column holds dates or times, as it does if they were read from CSV.

    >>> is_mostly_dates(["2024-05-01", "2024-05-02T08:00:00Z", "unknown"])
    True
    >>> is_mostly_dates(["1.2.10", "1234-56", 2024])
    False
    """
    return 2 * sum(bool(_DATE.fullmatch(str(level))) for level in levels) > len(levels)


def _factorize(column: Any, name: Hashable) -> tuple[Any, Any]:
    try:
        indices, distinct = column.factorize()
    except TypeError as error:
        raise HeteroError(
            f"The column {name!r} must hold single values, such as text, but: {error}. Leave it "
            "out with `exclude`, or make plain columns of it."
        ) from None
    return indices, (distinct.to_pandas() if is_on_gpu(distinct) else distinct).tolist()


def _as_level(value: Any) -> Level | None:
    """Convert a value to one that survives a round trip through JSON, or None for NaN."""
    if isinstance(value, np.number | np.bool_):
        value = value.item()
    if isinstance(value, float | Decimal):
        return None if value != value else float(value) if abs(value) != np.inf else str(value)
    return value if isinstance(value, str | int) else str(value)


def _sorted_levels(levels: Iterable[Level]) -> Levels:
    return tuple(sorted(set(levels), key=lambda level: (isinstance(level, str), level)))


def _look_up(indices: Any, found: Sequence[Level | None], levels: Sequence[Level]) -> Any:
    return _take(Codebook(levels).codes(found), indices)


def _take(table: Sequence[float], indices: Any) -> Any:
    # The index -1 marks a missing value, and selects the NaN at the end.
    return arrays_for(is_on_gpu(indices)).asarray([*table, np.nan], "float32")[indices]


def _is_missing(level: Level, missing: Level | None) -> bool:
    return (_normalized(level) if isinstance(missing, float) else level) == missing


def _normalized(level: Level) -> Level:
    if isinstance(level, bool):
        return str(level).lower()
    try:
        return float(level)
    except ValueError:
        return str(level).lower()
