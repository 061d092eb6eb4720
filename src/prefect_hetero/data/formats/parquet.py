"""Parquet. The metadata comes from the footer alone."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from prefect_hetero.data.filters import filtered_columns, may_match
from prefect_hetero.data.metadata import (
    TEXT,
    ColumnStats,
    FileMetadata,
    Span,
    check_distinct,
    exceeds_float64,
)
from prefect_hetero.data.options import FileOptions

_UNNAMED_INDEXES = ("__index_level_", "__null_dask_index__")
_MICROSECONDS = pa.timestamp("us")
_DAY = 86_400_000_000
_DAY_ZERO = -2_440_588 * _DAY
_SHIFT = (2**32 * _DAY + 2**64 // 1000 + 2**63) % 2**64 - 2**63


def read_metadata(file: BinaryIO, options: FileOptions) -> FileMetadata:
    parquet = _open(file)
    footer = parquet.metadata
    groups = [footer.row_group(i) for i in range(footer.num_row_groups)]
    filled = [group for group in groups if group.num_rows]
    fields = _fields(parquet.schema_arrow.serialize().to_pybytes())
    columns = [
        _with_statistics(stats, leaf, nulls_matter, filled) for stats, leaf, nulls_matter in fields
    ]
    if b"ARROW:schema" not in (footer.metadata or {}):
        columns = _find_text(parquet, columns)

    # A declared type may order the values differently.
    wanted = set(filtered_columns(options.filters)) - set(options.dtypes)
    leaves = {stats.name: leaf for stats, leaf, _ in fields if stats.name in wanted}
    spans = tuple(
        Span(i, i + 1, group.num_rows, group.total_byte_size)
        for i, group in enumerate(groups)
        if may_match(options.filters, _ranges(group, leaves))
    )
    return FileMetadata(tuple(columns), spans)


def read(
    file: BinaryIO, span: Span, layout: None, names: Sequence[str], options: FileOptions
) -> Iterator[pa.Table]:
    parquet = _open(file)
    groups = range(span.start, min(span.stop, parquet.num_row_groups))
    # Dask runs one task per core already. Arrow ignores names that the file lacks.
    table = parquet.read_row_groups(groups, list(names), use_threads=False)
    yield _undo_overflow(table, parquet) if _MICROSECONDS in table.schema.types else table


def _undo_overflow(table: pa.Table, parquet: pq.ParquetFile) -> pa.Table:
    """Restore Spark's INT96 times after the year 287,564.

    Spark's own sum overflows there, and it stores a negative day and time of day. Arrow reads
    both as unsigned, which shifts the result by a constant, to long before day zero.
    """
    int96 = {leaf.path for leaf in parquet.schema if leaf.physical_type == "INT96"}
    for name in int96.intersection(table.column_names):
        micros = table[name].cast(pa.int64())
        corrected = pc.if_else(pc.less(micros, _DAY_ZERO), pc.subtract(micros, _SHIFT), micros)
        table = table.set_column(
            table.column_names.index(name), name, corrected.cast(_MICROSECONDS)
        )
    return table


def _open(file: BinaryIO) -> pq.ParquetFile:
    return pq.ParquetFile(
        file,
        # In nanoseconds, years beyond 1677 to 2262 would silently wrap around.
        coerce_int96_timestamp_unit="us",
        pre_buffer=not isinstance(file, pa.NativeFile),
        page_checksum_verification=True,
    )


@lru_cache(maxsize=64)
def _fields(serialized: bytes) -> tuple[tuple[ColumnStats, int | None, bool], ...]:
    """Return each column, its index in the statistics, and whether a null changes its type."""
    schema = pa.ipc.read_schema(pa.py_buffer(serialized))
    check_distinct(schema.names, "Write the file with distinct names.")
    pandas = json.loads((schema.metadata or {}).get(b"pandas", "{}"))
    fields, leaf = [], 0
    for field in schema:
        if not field.name.startswith(_UNNAMED_INDEXES):
            stats = ColumnStats(
                field.name, field.type, bookkeeping=field.name in pandas.get("index_columns", ())
            )
            nulls_matter = pa.types.is_integer(field.type) or pa.types.is_boolean(field.type)
            flat = _count_leaves(field.type) == 1 and not pa.types.is_nested(field.type)
            fields.append((stats, leaf if flat else None, nulls_matter))
        leaf += _count_leaves(field.type)
    return tuple(fields)


def _count_leaves(type: pa.DataType) -> int:
    type = getattr(type, "storage_type", type)
    return sum(_count_leaves(type.field(i).type) for i in range(type.num_fields)) or 1


def _with_statistics(
    stats: ColumnStats, leaf: int | None, nulls_matter: bool, groups: list[Any]
) -> ColumnStats:
    if not groups or stats.type == pa.null():
        return stats._replace(empty=True, nulls=bool(groups))
    if leaf is None:
        return stats
    empty, nulls, exceeds_float = True, False, False
    for group in groups:
        statistics = group.column(leaf).statistics
        if statistics is None or not statistics.has_null_count:
            # Without statistics, only the nullable type is sure to keep every value.
            return stats._replace(nulls=True, exceeds_float=True)
        missing = statistics.null_count
        nulls |= missing > 0
        if missing < group.num_rows:
            empty = False
            if not nulls_matter:
                return stats
            exceeds_float |= not statistics.has_min_max or exceeds_float64(
                statistics.min, statistics.max
            )
    return stats._replace(empty=empty, nulls=nulls, exceeds_float=exceeds_float)


def _find_text(parquet: pq.ParquetFile, columns: list[ColumnStats]) -> list[ColumnStats]:
    """Treat binary columns whose first rows are UTF-8 as text, as Impala and Hive store it so."""
    bare = [stats.name for stats in columns if stats.type == pa.binary()]
    batch = (
        next(parquet.iter_batches(1024, columns=bare, use_threads=False), None) if bare else None
    )
    text = set()
    for name in bare:
        with suppress(pa.ArrowInvalid):
            if batch:
                batch[name].cast(TEXT)
            text.add(name)
    return [stats._replace(type=TEXT) if stats.name in text else stats for stats in columns]


def _ranges(group: Any, leaves: dict[str, int | None]) -> dict[str, tuple[Any, Any]]:
    ranges = {}
    for name, leaf in leaves.items():
        statistics = None if leaf is None else group.column(leaf).statistics
        # Bytes may be read as text, and Python's times cannot hold every Parquet time.
        if statistics is not None and statistics.has_min_max:
            with suppress(ValueError, OverflowError):
                if not isinstance(statistics.min, bytes):
                    ranges[name] = statistics.min, statistics.max
    return ranges
