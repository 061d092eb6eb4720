"""Turns dataframe partitions into float32 parts, and deals their rows out. No I/O.

A part is a dict of arrays under the names that `xgboost.dask` expects, and its `facts`.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from prefect_hetero.errors import HeteroError
from prefect_hetero.models.columns import Columns
from prefect_hetero.models.devices import arrays_for, column_values, is_on_card, join

Part = dict[str, Any]

ARRAYS = ("data", "label", "weight")
MOST_CLASSES = 20
# Up to here, float32 holds every whole number.
_EXACT = 2**24
_FINGERPRINT_ROWS = 2**16


@dataclass(frozen=True)
class Facts:
    """What was seen while packing some rows.

    Attributes:
        labels: The label's values, or None if they are too many, or not fit, to be classes.
        blurred: The whole-number columns in which float32 has changed a value.
    """

    rows: int = 0
    labels: frozenset[int] | None = frozenset()
    blurred: frozenset[str] = frozenset()

    @classmethod
    def of_all(cls, each: Iterable["Facts"]) -> "Facts":
        rows, blurred = 0, frozenset[str]()
        labels: frozenset[int] | None = frozenset()
        for facts in each:
            rows, blurred = rows + facts.rows, blurred | facts.blurred
            labels = None if labels is None or facts.labels is None else labels | facts.labels
        return cls(rows, labels, blurred)


def pack(partition: Any, columns: Columns) -> Part:
    blurred: set[str] = set()
    part = {"data": pack_features(partition, columns.features, blurred)}
    for role, name in (("label", columns.label), ("weight", columns.weight)):
        if name is not None:
            part[role] = _floats(partition, name, role, blurred)
            _check_complete(part[role], name, role)
    return part | {"facts": Facts(len(partition), _classes(part["label"]), frozenset(blurred))}


def pack_features(partition: Any, features: Sequence[Hashable], blurred: set[str]) -> Any:
    xp = arrays_for(is_on_card(partition))
    # Filling by column and transposing once is faster than writing each column across the rows.
    by_column = xp.empty((len(features), len(partition)), "float32")
    for index, name in enumerate(features):
        by_column[index] = _floats(partition, name, "feature", blurred)
    return xp.ascontiguousarray(by_column.T)


def share_bounds(rows: int, index: int, share: int, shares: int) -> tuple[int, int]:
    """Return the rows of partition `index` that go to one of several workers.

    Every partition is cut for all workers, so that no row counts are needed beforehand. The
    spare rows go to a different worker each time.

    >>> [share_bounds(5, index=1, share=share, shares=3) for share in range(3)]
    [(4, 5), (0, 2), (2, 4)]
    """
    turn = (share - index) % shares
    each, spare = divmod(rows, shares)
    start = turn * each + min(turn, spare)
    return start, start + each + (turn < spare)


def cut(part: Part, index: int, share: int, shares: int) -> Part:
    start, stop = share_bounds(len(part["data"]), index, share, shares)
    arrays = {name: part[name][start:stop] for name in ARRAYS if name in part}
    return arrays | {"facts": replace(part["facts"], rows=stop - start)}


def join_parts(parts: Sequence[Part], on_card: bool) -> Part:
    names = [name for name in ARRAYS if name in parts[0]]
    arrays = {name: join([part[name] for part in parts], on_card) for name in names}
    return arrays | {"facts": Facts.of_all(part["facts"] for part in parts)}


def select(part: Part, features: Sequence[int]) -> Part:
    xp = arrays_for(is_on_card(part["data"]))
    return part | {"data": xp.ascontiguousarray(part["data"][:, list(features)])}


def facts_of(part: Part) -> Facts:
    facts: Facts = part["facts"]
    return facts


def fingerprint(part: Part) -> int:
    """Return a checksum of the rows. Summed over parts, it ignores their order and their cuts."""
    xp, total = arrays_for(is_on_card(part["data"])), 0
    for start in range(0, len(part["data"]), _FINGERPRINT_ROWS):
        chunk = [part[name][start : start + _FINGERPRINT_ROWS] for name in ARRAYS if name in part]
        bits = xp.column_stack(chunk).view("uint32").astype("uint64")
        position = _mix(xp.arange(1, bits.shape[1] + 1, dtype="uint64")) | np.uint64(1)
        total += int(_mix((bits * position).sum(axis=1)).sum())
    return total % 2**64


def _mix(values: Any) -> Any:
    for _ in range(2):
        values = (values ^ (values >> np.uint64(31))) * np.uint64(0x9E3779B97F4A7C15)
    return values


def _floats(partition: Any, name: Hashable, role: str, blurred: set[str]) -> Any:
    column = partition[name]
    try:
        values = column_values(column, "float32")
    except (TypeError, ValueError) as error:
        raise HeteroError(
            f"The {role} {name!r} must hold numbers, but: {error}. Clean that column first."
        ) from None
    large = abs(values) >= _EXACT
    if not large.any():
        return values
    exact = column_values(column, "float64")
    if (infinite := abs(values) == np.inf).any():
        value = float(exact[infinite][0])
        found = "an infinite value" if abs(value) == np.inf else f"{value:g}, too large for float32"
        remedy = (
            "Make those values missing, or clip them" if role == "feature" else "Drop those rows"
        )
        raise HeteroError(f"The {role} {name!r} must be finite, but holds {found}. {remedy} first.")
    if (exact[large] != values[large]).any() and not (exact % 1 > 0).any():
        blurred.add(str(name))
    return values


def _check_complete(values: Any, name: Hashable, role: str) -> None:
    if missing := int((values != values).sum()):
        raise HeteroError(
            f"Every row needs a {role}, but {name!r} is missing in {missing} of the "
            f"{len(values)} rows of one partition. Drop or fill those rows first."
        )
    if role == "weight" and (values < 0).any():
        raise HeteroError(
            f"A weight cannot be negative, but {name!r} holds {float(values.min()):g}. "
            "Drop or clip those rows first."
        )


def _classes(labels: Any) -> frozenset[int] | None:
    if len(labels) and (labels.min() < 0 or labels.max() >= MOST_CLASSES):
        return None
    whole = labels.astype("int32")
    if (whole != labels).any():
        return None
    return frozenset(arrays_for(is_on_card(labels)).unique(whole).tolist())
