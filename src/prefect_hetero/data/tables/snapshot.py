"""One version of a table, in the same form for Delta Lake and Iceberg. No I/O."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from prefect_hetero.data.filters import (
    Types,
    filtered_columns,
    guarantee_of,
    may_match,
    to_expression,
)
from prefect_hetero.data.options import FileOptions
from prefect_hetero.data.sources import SourceFile

# The keys of a field's metadata that identify it in a data file: its id, and a JSON list of names.
FIELD_ID, STORED_NAMES = b"PARQUET:field_id", b"stored_names"

Ranges = Mapping[str, tuple[pa.Scalar, pa.Scalar]]


@dataclass(frozen=True, eq=False)
class TableSchema:
    """A table's columns.

    Attributes:
        defaults: A column's value in the files that were written before it was added.
    """

    fields: pa.Schema
    partition_keys: frozenset[str]
    defaults: Mapping[str, pa.Scalar] = field(default_factory=dict)


@dataclass(frozen=True)
class Snapshot:
    """The live files of a table that the filters do not rule out.

    Attributes:
        version: A Delta version or an Iceberg snapshot id. A new Iceberg table has none.
    """

    version: int | None
    schema: TableSchema
    sources: list[SourceFile]
    notes: list[str] = field(default_factory=list)


def identified(field: pa.Field, identity: Callable[[pa.Field], dict[bytes, Any]]) -> pa.Field:
    """Replace the metadata of a field and its children with what identifies them in a file."""
    type = getattr(field.type, "storage_type", field.type)
    if pa.types.is_struct(type):
        type = pa.struct(identified(child, identity) for child in type)
    elif pa.types.is_map(type):
        pair = (type.key_field, type.item_field)
        type = pa.map_(*(identified(child, identity).type for child in pair))
    elif type.num_fields:
        list_of = pa.list_ if pa.types.is_list(type) else pa.large_list
        type = list_of(identified(type.value_field, identity).type)
    return pa.field(field.name, type, metadata=identity(field))


def prunable_types(fields: pa.Schema, options: FileOptions) -> Types:
    """Return the columns that filters can prune by. A declared type may order values otherwise."""
    names = set(filtered_columns(options.filters)) - set(options.dtypes)
    return {one.name: one.type for one in fields if one.name in names and not one.type.num_fields}


def prune(ranges: Sequence[Ranges], types: Types, options: FileOptions) -> Sequence[int]:
    """Return the positions of the files that may hold a row that passes the filters."""
    if not types:
        return range(len(ranges))
    expression = to_expression(options.filters, types, stored=True)
    return may_match(expression, list(map(guarantee_of, ranges)), types)


def pack_deleted(positions: np.ndarray) -> bytes:
    """Return the positions of a file's deleted rows as a bitmap that is small enough for a task.

    >>> live_rows(pack_deleted(np.array([1, 3])), 2, 12).nonzero()[0]
    array([0, 2, 3, 4, 5, 6, 7, 8, 9])
    """
    if not len(positions):
        return b""
    deleted = np.zeros(positions.max() + 1, bool)
    deleted[positions] = True
    return zlib.compress(np.packbits(deleted).tobytes(), 1)


def live_rows(deleted: bytes, start: int, stop: int) -> np.ndarray:
    """Return which of a file's rows from `start` to `stop` are live."""
    bits = np.frombuffer(zlib.decompress(deleted), np.uint8)[start // 8 : stop // 8 + 1]
    live, gone = np.ones(stop - start, bool), np.unpackbits(bits)[start % 8 :][: stop - start]
    live[: len(gone)] = gone == 0
    return live
