"""The plan of a read, and the reading of one partition when the frame is computed."""

import io
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import dask.dataframe as dd
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from prefect_hetero._compat.provenance import Origin, Provenance
from prefect_hetero._compat.read_expressions import plan_of, read_frame
from prefect_hetero.data.conversion import (
    ArrowRows,
    conform,
    empty_frame,
    empty_table,
    schema_of,
    to_pandas,
)
from prefect_hetero.data.filters import filtered_columns, to_expression
from prefect_hetero.data.formats import delimited, parquet
from prefect_hetero.data.metadata import Span, UnreadableFile, is_text
from prefect_hetero.data.options import FileOptions
from prefect_hetero.data.scanning import READERS, TEXT_FORMATS
from prefect_hetero.data.schema import Column, filter_types
from prefect_hetero.data.sources import SourceFile, Stamp, open_source
from prefect_hetero.data.tables.snapshot import live_rows
from prefect_hetero.errors import HeteroError
from prefect_hetero.placement.annotation import PlacementAnnotation
from prefect_hetero.storage.stores import Store

_LARGE_BYTES = 64 * 2**20


@dataclass(frozen=True, slots=True)
class FileSlice:
    """The spans of one file that belong to one partition."""

    source: SourceFile
    format: str
    layout: Any
    spans: tuple[Span, ...]
    stamp: Stamp | None = None


Partition = tuple[FileSlice, ...]


@dataclass(frozen=True)
class ReadSpec:
    """The settings and columns that all partitions of a read share.

    Attributes:
        columns: The frame's columns.
        extra: Further columns that only the filters need.
        filename: The column that holds the name of each row's file.
        on_gpu: Partitions are cuDF frames.
        as_arrow: Partitions are `ArrowRows`.
    """

    store: Store
    options: FileOptions
    columns: tuple[Column, ...]
    extra: tuple[Column, ...] = ()
    filename: str | None = None
    on_gpu: bool = False
    as_arrow: bool = False

    def select(self, names: Sequence[str]) -> "ReadSpec":
        known = {column.name: column for column in self.columns + self.extra}
        extra = [name for name in filtered_columns(self.options.filters) if name not in names]
        return replace(
            self,
            columns=tuple(known[name] for name in names),
            extra=tuple(known[name] for name in extra),
        )

    def meta(self) -> pd.DataFrame:
        return empty_frame(self.columns)

    def row_filter(self) -> pc.Expression | None:
        filters, types = self.options.filters, filter_types(self.columns + self.extra)
        return to_expression(filters, types) if filters else None

    def check_conflicts(self) -> None:
        if conflicts := [c.conflict for c in self.columns + self.extra if c.conflict]:
            more = f" {len(conflicts) - 1} more columns have such faults." * (len(conflicts) > 1)
            raise HeteroError(conflicts[0] + more)


@dataclass(frozen=True, eq=False, repr=False)
class ReadPlan:
    """Everything that is needed to compute the frame of one call of `read_data`.

    Attributes:
        annotations: The placement annotation of each partition, if the files are node-local.
        origins: What the user asked for.
        token: Unique, so that Dask never reuses what another user or an earlier run computed.
    """

    spec: ReadSpec
    partitions: tuple[Partition, ...]
    annotations: tuple[PlacementAnnotation, ...] = ()
    origins: tuple[Origin, ...] = ()
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    def __dask_tokenize__(self) -> str:
        return self.token

    def __repr__(self) -> str:
        return f"<{len(self.partitions)} partitions>"

    def read_call(self, spec: ReadSpec, index: int) -> tuple[Any, ...]:
        return read_partition, spec, self.partitions[index]

    def to_frame(self) -> dd.DataFrame:
        """Return the lazy dataframe that this plan describes."""
        names = [column.name for column in self.spec.columns]
        bookkeeping = [column.name for column in self.spec.columns if column.bookkeeping]
        return read_frame(self, names, Provenance(tuple(bookkeeping), self.origins))


def without_pandas(
    frame: dd.DataFrame, names: Sequence[Any]
) -> tuple[dd.DataFrame, int | None] | None:
    """Return a frame of these columns whose partitions are `ArrowRows`, and its number of rows.

    The result is None unless `frame` comes straight from `read_data`, with at most a selection of
    columns. The number of rows is None if the read has filters.
    """
    if not isinstance(plan := plan_of(frame), ReadPlan):
        return None
    spec = replace(plan.spec.select(names), as_arrow=True)
    spans = (
        span for slices in plan.partitions for file_slice in slices for span in file_slice.spans
    )
    rows = None if spec.options.filters else sum(span.rows for span in spans)
    return ReadPlan(spec, plan.partitions, plan.annotations).to_frame(), rows


def read_partition(spec: ReadSpec, partition: Partition) -> Any:
    spec.check_conflicts()
    slices = [file_slice for file_slice in partition if file_slice.spans]
    if spec.on_gpu and spec.columns:
        return _read_on_gpu(spec, slices)
    keep, columns = spec.row_filter(), spec.columns + spec.extra
    # Most files have this schema already, and comparing it is faster than converting each column.
    ready = None if any(c.dtype is not None for c in columns) else schema_of(columns)
    tables = [table for file_slice in slices for table in _tables(spec, file_slice, keep, ready)]
    if not spec.columns:
        # Arrow loses the row count when it concatenates tables that have no columns.
        return to_pandas(pa.table([pa.nulls(sum(map(len, tables)))], [""]), ())
    table = pa.concat_tables(tables) if tables else empty_table(spec.columns)
    if table.get_total_buffer_size() < _LARGE_BYTES:
        return (ArrowRows if spec.as_arrow else to_pandas)(table, spec.columns)
    # Arrow's own allocator keeps what is freed, and Dask counts that against the worker's limit.
    pool = pa.system_memory_pool()
    rows = ArrowRows(table, spec.columns) if spec.as_arrow else to_pandas(table, spec.columns, pool)
    del tables, table
    pa.default_memory_pool().release_unused()
    return rows


def _tables(
    spec: ReadSpec, file_slice: FileSlice, keep: pc.Expression | None, ready: pa.Schema | None
) -> Iterator[pa.Table]:
    options, columns = spec.options, spec.columns + spec.extra
    if file_slice.format == "csv":
        options = delimited.options_for(file_slice.layout, options)
    names = [column.name for column in columns]
    constants = dict(file_slice.source.keys)
    if spec.filename:
        constants[spec.filename] = file_slice.source.name
    with open_source(file_slice.source, spec.store, file_slice.format == "table") as file:
        _check_unchanged(file, file_slice)
        for span in file_slice.spans:
            rows, position, deleted = 0, 0, file_slice.source.deleted
            live = live_rows(deleted, span.start, span.stop) if deleted else None
            for table in READERS[file_slice.format].read(
                file, span, file_slice.layout, names, options
            ):
                if live is not None:
                    start, position = position, position + len(table)
                    # A table with no columns would lose its number of rows.
                    table = table if table.num_columns else pa.table([pa.nulls(len(table))], [""])
                    table = table.filter(live[start:position])
                rows += len(table)
                if ready is None or not ready.equals(table.schema):
                    table = conform(table, columns, constants, options)
                table = table if keep is None else table.filter(keep)
                yield table.select(range(len(spec.columns))) if spec.extra else table
            if rows != span.rows:
                raise _changed(rows, span.rows)
        if isinstance(file, pa.NativeFile):
            # Only a local file can be rewritten while it is open.
            _check_unchanged(file, file_slice)


_READ_AGAIN = "Call `read_data` again once it is completely written."


def _check_unchanged(file: Any, file_slice: FileSlice) -> None:
    size, stamp = file_slice.source.size, file_slice.stamp
    if (size and file.seek(0, io.SEEK_END) != size) or (
        stamp and not stamp.matches(Stamp.of(file, file_slice.format in TEXT_FORMATS))
    ):
        raise UnreadableFile(f"It has changed since it was listed. {_READ_AGAIN}")


def _changed(rows: int, expected: int) -> UnreadableFile:
    return UnreadableFile(f"It has changed: {rows} rows are where {expected} were. {_READ_AGAIN}")


def _read_on_gpu(spec: ReadSpec, slices: Sequence[FileSlice]) -> Any:
    import cudf

    frames = []
    for file_slice in slices:
        if (decoded := _decode_on_gpu(spec, file_slice)) is not None:
            frames.append(decoded)
        else:
            frames.append(
                cudf.from_pandas(read_partition(replace(spec, on_gpu=False), (file_slice,)))
            )
    if not frames:
        return cudf.from_pandas(read_partition(replace(spec, on_gpu=False), ()))
    return cudf.concat(frames, ignore_index=True)


def _decode_on_gpu(spec: ReadSpec, file_slice: FileSlice) -> Any | None:
    """Decode with cuDF the Parquet columns that are already stored in the frame's types.

    Other columns, such as the file name and partition keys, are built on the host and copied to
    the GPU. Returns None if cuDF cannot decode any column of this slice.
    """
    import cudf

    if file_slice.format != "parquet" or spec.options.filters:
        return None
    with open_source(file_slice.source, spec.store) as file:
        _check_unchanged(file, file_slice)
        schema = (opened := parquet.open_file(file)).schema_arrow
        stored = dict(zip(schema.names, schema.types, strict=True))
        if not (names := [c.name for c in spec.columns if _is_plain(c, stored.get(c.name))]):
            return None
        file.seek(0)
        groups = {i: r for s in file_slice.spans for i, r in parquet.groups_of(opened, s).items()}
        if sum(map(len, groups.values())) != (expected := sum(s.rows for s in file_slice.spans)):
            # cuDF would decode all of a row group that this slice has only a part of.
            return None
        content = (
            file_slice.source.url if isinstance(file, pa.NativeFile) else io.BytesIO(file.read())
        )
        frame = cudf.read_parquet(
            content, columns=names, row_groups=[list(groups)], use_pandas_metadata=False
        )
        if len(frame) != expected:
            raise _changed(len(frame), expected)
    if others := [column.name for column in spec.columns if column.name not in names]:
        rest = read_partition(replace(spec.select(others), on_gpu=False), (file_slice,))
        # For a file that pandas wrote, cuDF indexes rows by position in the file, and `concat`
        # would align on that index.
        frame = cudf.concat([frame.reset_index(drop=True), cudf.from_pandas(rest)], axis=1)
    return frame[[column.name for column in spec.columns]]


def _is_plain(column: Column, stored: pa.DataType | None) -> bool:
    if stored is None or column.dtype is not None:
        return False
    numeric = pa.types.is_integer(stored) or pa.types.is_floating(stored)
    return bool(stored == column.type if numeric else is_text(stored) and is_text(column.type))
