"""Text and categorical values as the numbers that a model sees. No I/O.

A column's *levels* are its distinct values. A value's code is its place among them, as a float,
and NaN stands for a value that is missing or not among them.
"""

from collections.abc import Hashable, Iterable, Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from prefect_hetero.data.devices import arrays_for, is_on_gpu
from prefect_hetero.errors import HeteroError

Level = str | int | float
Levels = tuple[Level, ...]

MOST_CATEGORIES = 2**16


def learn(column: Any, name: Hashable) -> tuple[Any, Levels]:
    """Return a column's codes among its own levels, and those levels, sorted."""
    places, distinct = _factorize(column, name)
    check_count(len(distinct), name)
    found = [_as_level(value) for value in distinct]
    levels = _in_order(level for level in found if level is not None)
    return _look_up(places, found, levels), levels


def encode(column: Any, name: Hashable, levels: Sequence[Level]) -> Any:
    """Return a column's codes among these levels.

    >>> encode(pd.Series(["b", "new", None, "a"]), "c", ["a", "b"]).tolist()
    [1.0, nan, nan, 0.0]
    """
    places, distinct = _factorize(column, name)
    return _look_up(places, [_as_level(value) for value in distinct], levels)


def translate(codes: Any, old: Sequence[Level] | None, new: Sequence[Level]) -> Any:
    """Turn codes among some levels into codes among others. With no `old`, they are the values."""
    xp = arrays_for(is_on_gpu(codes))
    if old is None:
        distinct, places = xp.unique(codes, return_inverse=True)
        # By way of its shortest text, the float32 nearest to 0.1 is 0.1 again.
        values = np.array(distinct.tolist(), "float32").astype(str).astype("float64").tolist()
        return _look_up(places, [_as_level(value) for value in values], new)
    return _look_up(xp.where(codes != codes, -1, codes).astype("int32"), old, new)


def merge(each: Sequence[Levels]) -> Levels:
    """Return the levels of several parts together."""
    if all(levels == each[0] for levels in each):
        return each[0]
    return _in_order(level for levels in each for level in levels)


def absent(found: Sequence[Level], levels: Sequence[Level]) -> list[Level]:
    """List the values that have no code among these levels."""
    codes = _look_up(np.arange(len(found)), found, levels)
    return [found[index] for index in np.flatnonzero(np.isnan(codes)).tolist()]


def check_count(count: int, name: Hashable) -> None:
    if count > MOST_CATEGORIES:
        raise HeteroError(
            f"A text or categorical column may have {MOST_CATEGORIES:,} distinct values, but "
            f"{name!r} has at least {count:,}. Leave it out with `exclude` if it is an id, or "
            "turn it into numbers first."
        )


def is_mostly_numbers(levels: Levels) -> bool:
    """Say whether text looks like a column of numbers that a stray word has spoiled.

    >>> is_mostly_numbers((*map(str, range(30)), "n/a")), is_mostly_numbers(("1", "2", "x"))
    (True, False)
    """
    numbers = sum(isinstance(v, str) and isinstance(_loosely(v), float) for v in levels)
    return numbers > max(20, 0.9 * len(levels))


def _factorize(column: Any, name: Hashable) -> tuple[Any, Any]:
    try:
        places, distinct = column.factorize()
    except TypeError as error:
        raise HeteroError(
            f"The column {name!r} must hold single values, such as text, but: {error}. Leave it "
            "out with `exclude`, or make plain columns of it."
        ) from None
    return places, (distinct.to_pandas() if is_on_gpu(distinct) else distinct).tolist()


def _as_level(value: Any) -> Level | None:
    """Return a value that comes back from JSON as it went in."""
    if isinstance(value, np.number | np.bool_):
        value = value.item()
    if isinstance(value, float | Decimal):
        return None if value != value else float(value) if abs(value) != np.inf else str(value)
    return value if isinstance(value, str | int) else str(value)


def _in_order(levels: Iterable[Level]) -> Levels:
    return tuple(sorted(set(levels), key=lambda level: (isinstance(level, str), level)))


def _look_up(places: Any, found: Sequence[Level | None], levels: Sequence[Level]) -> Any:
    codes: dict[Any, float] = {level: code for code, level in enumerate(levels)}
    table = [codes.get(value, np.nan) for value in found]
    # One file's "7" is another's 7, as a reader guesses each file's types from what it holds.
    for is_text in {isinstance(value, str) for value in found if value not in codes}:
        loose: dict[Any, float] = {}
        for level, code in codes.items():
            if isinstance(level, str) != is_text:
                key = _loosely(level)
                loose[key] = np.nan if key in loose else code
        for index, value in enumerate(found if loose else ()):
            if value is not None and value not in codes and isinstance(value, str) == is_text:
                table[index] = loose.get(_loosely(value), np.nan)
    # The place -1, which marks a missing value, finds the last entry.
    return arrays_for(is_on_gpu(places)).asarray([*table, np.nan], "float32")[places]


def _loosely(level: Level) -> Level:
    if isinstance(level, bool):
        return str(level).lower()
    try:
        return float(level)
    except ValueError:
        return str(level).lower()
