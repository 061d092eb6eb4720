"""Turns a dataframe partition into float32, with no value spoiled unseen. No I/O."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from prefect_hetero.data.conversion import ArrowRows
from prefect_hetero.data.devices import arrays_for, column_values, is_on_gpu, is_plain
from prefect_hetero.data.hashing import hash_values, incomplete
from prefect_hetero.dataset.partitions import LABEL, Facts, Part
from prefect_hetero.errors import HeteroError
from prefect_hetero.models import categories
from prefect_hetero.models.columns import Columns

MOST_CLASSES = 1024
# Up to here, float32 holds every whole number.
_EXACT = 2**24
_CACHE_BYTES = 2**20
_FEWEST_ROWS = 2**11


def pack(partition: Any, columns: Columns) -> Part:
    """Pack a partition. Its codes are its own, until `parts` aligns them with the others'."""
    blurred: set[str] = set()
    codes, levels = {}, {}
    for at, name in [*enumerate(columns.features), (LABEL, columns.label)]:
        if name in columns.coded:
            codes[name], levels[at] = categories.learn(partition[name], name)
    part = {"data": pack_table(partition, columns.features, "feature", codes, blurred)}
    label = pack_table(partition, [columns.label], "label", codes, blurred)
    part["label"] = complete(label, [columns.label], "label")[:, 0]
    if columns.weight is not None:
        part["weight"] = pack_weights(partition, columns.weight)
    if columns.base_margin:
        part["base_margin"] = pack_margins(partition, columns.base_margin)
    if columns.group is not None:
        part["query"] = hash_values(partition[columns.group], columns.group, "group")
    facts = _label_facts(part["label"])
    return part | {"facts": replace(facts, blurred=frozenset(blurred), levels=levels)}


def pack_table(
    partition: Any,
    names: Sequence[Hashable],
    role: str,
    codes: Mapping[Hashable, Any] | None = None,
    blurred: set[str] | None = None,
) -> Any:
    """Return columns as float32 rows. Those in `codes` are taken from there."""
    on_gpu, rows, codes = is_on_gpu(partition), len(partition), codes or {}
    xp = arrays_for(on_gpu)
    table = xp.empty((rows, len(names)), "float32")
    if not rows:
        return table
    sources = [codes[name] if name in codes else _numbers(partition, name, role) for name in names]
    # A block that fits the cache is filled by column, checked, and only then laid out by row.
    step = rows if on_gpu else max(_FEWEST_ROWS, _CACHE_BYTES // (4 * len(names)))
    buffer = xp.empty((len(names), min(step, rows)), "float32")
    is_large = xp.zeros(len(names), bool)
    with np.errstate(over="ignore"):
        for start in range(0, rows, step):
            block = buffer[:, : min(step, rows - start)]
            for target, source in zip(block, sources, strict=True):
                target[:] = source[start : start + step]
            table[start : start + step] = block.T
            is_large |= (xp.abs(block, out=block) >= _EXACT).any(axis=1)
    for at in xp.flatnonzero(is_large).tolist():
        if _is_blurred(partition[names[at]], table[:, at], names[at], role) and blurred is not None:
            blurred.add(str(names[at]))
    return table


def pack_weights(partition: Any, name: Hashable) -> Any:
    weights = complete(pack_table(partition, [name], "weight"), [name], "weight")[:, 0]
    if (weights < 0).any():
        raise HeteroError(
            f"A weight cannot be negative, but {name!r} holds {float(weights.min()):g}. "
            "Drop or clip those rows first."
        )
    return weights


def pack_margins(partition: Any, names: Sequence[Hashable]) -> Any:
    margins = complete(pack_table(partition, names, "base margin"), names, "base margin")
    return margins[:, 0] if len(names) == 1 else margins


def complete(table: Any, names: Sequence[Hashable], role: str) -> Any:
    """Return the table, if no value is missing in it."""
    for name, missing in zip(names, (table != table).sum(axis=0).tolist(), strict=True):
        if missing:
            raise incomplete(name, role, missing, len(table))
    return table


def _numbers(partition: Any, name: Hashable, role: str) -> Any:
    if isinstance(partition, ArrowRows) and (chunks := partition.numbers(name)) is not None:
        return chunks
    column = partition[name]
    try:
        return column.to_numpy() if is_plain(column) else column_values(column, "float32")
    except (TypeError, ValueError) as error:
        raise HeteroError(
            f"The {role} {name!r} must hold numbers, but: {error}. Clean that column first."
        ) from None


def _is_blurred(column: Any, packed: Any, name: Hashable, role: str) -> bool:
    """Look closer at a column with large values. Raise if one is, or has become, infinite."""
    exact = column_values(column, "float64")
    if (infinite := abs(packed) == np.inf).any():
        value = float(exact[infinite][0])
        found = "an infinite value" if abs(value) == np.inf else f"{value:g}, too large for float32"
        remedy = (
            "Make those values missing, or clip them" if role == "feature" else "Drop those rows"
        )
        raise HeteroError(f"The {role} {name!r} must be finite, but holds {found}. {remedy} first.")
    large = abs(packed) >= _EXACT
    return bool((exact[large] != packed[large]).any() and not (exact % 1 > 0).any())


def _label_facts(labels: Any) -> Facts:
    if not len(labels):
        return Facts()
    xp = arrays_for(is_on_gpu(labels))
    least, most = float(labels.min()), float(labels.max())
    whole = bool((xp.floor(labels) == labels).all())
    seen = None
    if whole and least >= 0 and most < MOST_CLASSES:
        seen = frozenset(xp.flatnonzero(xp.bincount(labels.astype("int32"))).tolist())
    return Facts(len(labels), seen, least, most, whole)
