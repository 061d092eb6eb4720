"""Converts a frame's columns to float32, and notices values that do not survive it. No I/O."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from prefect_hetero.data.devices import arrays_for, column_values, is_on_gpu, is_plain
from prefect_hetero.data.hashing import incomplete
from prefect_hetero.errors import HeteroError
from prefect_hetero.models.categories import Missing

# Up to here, float32 holds every whole number.
_MAX_EXACT = 2**24
_CACHE_BYTES = 2**20
_MIN_CHUNK_ROWS = 2**11


def pack_table(
    partition: Any,
    names: Sequence[Hashable],
    role: str,
    codes: Mapping[Hashable, Any] | None = None,
    imprecise: set[str] | None = None,
    missing: Missing = None,
) -> Any:
    """Return columns as float32 rows.

    Args:
        partition: A pandas or cuDF frame, or `ArrowRows`.
        role: What the columns are for, as error messages call it.
        codes: The category codes to use in place of some columns.
        imprecise: Receives the names of integer columns in which float32 changed a value.
        missing: A number that becomes NaN. As in XGBoost, it is compared in float32.
    """
    on_gpu, rows, codes = is_on_gpu(partition), len(partition), codes or {}
    xp = arrays_for(on_gpu)
    table = xp.empty((rows, len(names)), "float32")
    if not rows:
        return table
    sources = [codes[name] if name in codes else _numbers(partition, name, role) for name in names]
    # A chunk that fits the CPU cache is filled by column, checked, and then copied by row.
    step = rows if on_gpu else max(_MIN_CHUNK_ROWS, _CACHE_BYTES // (4 * len(names)))
    buffer = xp.empty((len(names), min(step, rows)), "float32")
    is_large = xp.zeros(len(names), bool)
    with np.errstate(over="ignore"):
        sentinel = np.float32(missing) if isinstance(missing, float) else None
        for start in range(0, rows, step):
            chunk = buffer[:, : min(step, rows - start)]
            for name, target, source in zip(names, chunk, sources, strict=True):
                target[:] = source[start : start + step]
                if sentinel is not None and name not in codes:
                    target[target == sentinel] = np.nan
            table[start : start + step] = chunk.T
            is_large |= (xp.abs(chunk, out=chunk) >= _MAX_EXACT).any(axis=1)
    for index in xp.flatnonzero(is_large).tolist():
        if (
            _lost_precision(partition[names[index]], table[:, index], names[index], role)
            and imprecise is not None
        ):
            imprecise.add(str(names[index]))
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
    """Return the table, or raise if a value is missing in it."""
    for name, missing in zip(names, (table != table).sum(axis=0).tolist(), strict=True):
        if missing:
            raise incomplete(name, role, missing, len(table))
    return table


def _numbers(partition: Any, name: Hashable, role: str) -> Any:
    # `ArrowRows` is known by its method, because importing it would import Dask.
    if hasattr(type(partition), "numbers") and (chunks := partition.numbers(name)) is not None:
        return chunks
    column = partition[name]
    try:
        return column.to_numpy() if is_plain(column) else column_values(column, "float32")
    except (TypeError, ValueError, OverflowError) as error:
        raise HeteroError(
            f"The {role} {name!r} must hold numbers, but: {error}. Clean that column first."
        ) from None


def _lost_precision(column: Any, packed: Any, name: Hashable, role: str) -> bool:
    """Return whether float32 changed a large integer. Raise if a value is or became infinite."""
    exact = column_values(column, "float64")
    if (infinite := abs(packed) == np.inf).any():
        value = float(exact[infinite][0])
        found = "an infinite value" if abs(value) == np.inf else f"{value:g}, too large for float32"
        remedy = (
            "Make those values missing, or clip them" if role == "feature" else "Drop those rows"
        )
        raise HeteroError(f"The {role} {name!r} must be finite, but holds {found}. {remedy} first.")
    large = abs(packed) >= _MAX_EXACT
    return bool((exact[large] != packed[large]).any() and not (exact % 1 > 0).any())
