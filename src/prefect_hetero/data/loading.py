"""Reading one partition. This is what runs when the frame is computed."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from prefect_hetero.data.arrow_rows import ArrowRows
from prefect_hetero.data.conversion import conform, empty_table, to_pandas
from prefect_hetero.data.filters import apply_filters, filtered_columns
from prefect_hetero.data.formats import delimited
from prefect_hetero.data.options import Options
from prefect_hetero.data.partitions import Partition, Piece
from prefect_hetero.data.schema import Column
from prefect_hetero.data.sources import opened
from prefect_hetero.data.survey import Unreadable, is_text
from prefect_hetero.data.surveying import READERS
from prefect_hetero.errors import HeteroError
from prefect_hetero.storage.stores import Store


@dataclass(frozen=True)
class Recipe:
    """What all the partitions of a read have in common.

    Attributes:
        columns: The frame's columns.
        extra: Further columns that only the filters need.
        filename: The column for each row's file.
        on_card: Partitions are cuDF frames.
        as_arrow: Partitions are `ArrowRows`.
    """

    store: Store
    options: Options
    columns: tuple[Column, ...]
    extra: tuple[Column, ...] = ()
    filename: str | None = None
    on_gpu: bool = False
    as_arrow: bool = False

    def select(self, names: Sequence[str]) -> "Recipe":
        known = {column.name: column for column in self.columns + self.extra}
        extra = [name for name in filtered_columns(self.options.filters) if name not in names]
        return replace(
            self,
            columns=tuple(known[name] for name in names),
            extra=tuple(known[name] for name in extra),
        )

    def check_conflicts(self) -> None:
        if conflicts := [c.conflict for c in self.columns + self.extra if c.conflict]:
            more = f" {len(conflicts) - 1} more columns have such faults." * (len(conflicts) > 1)
            raise HeteroError(conflicts[0] + more)


def load(recipe: Recipe, partition: Partition) -> Any:
    recipe.check_conflicts()
    pieces = [piece for piece in partition if piece.spans]
    if recipe.on_gpu and recipe.columns:
        return _load_on_card(recipe, pieces)
    tables = [table for piece in pieces for table in _tables(recipe, piece)]
    if not recipe.columns:
        # Arrow forgets the length of tables with no columns when it joins them.
        return to_pandas(pa.table([pa.nulls(sum(map(len, tables)))], [""]), ())
    table = pa.concat_tables(tables) if tables else empty_table(recipe.columns)
    return (ArrowRows if recipe.as_arrow else to_pandas)(table, recipe.columns)


def _tables(recipe: Recipe, piece: Piece) -> Iterator[pa.Table]:
    options, columns = recipe.options, recipe.columns + recipe.extra
    if piece.format == "csv":
        options = delimited.options_for(piece.layout, options)
    names = [column.name for column in columns]
    constants = dict(piece.source.keys)
    if recipe.filename:
        constants[recipe.filename] = piece.source.name
    with opened(piece.source, recipe.store) as file:
        for span in piece.spans:
            rows = 0
            for table in READERS[piece.format].read(file, span, piece.layout, names, options):
                rows += len(table)
                table = apply_filters(conform(table, columns, constants, options), options.filters)
                yield table.select(range(len(recipe.columns))) if recipe.extra else table
            if rows != span.rows:
                raise _changed(rows, span.rows)
        if piece.source.size and file.seek(0, io.SEEK_END) != piece.source.size:
            raise Unreadable(f"Its size has changed since it was listed. {_READ_AGAIN}")


_READ_AGAIN = "Call `read_data` again once it is completely written."


def _changed(rows: int, expected: int) -> Unreadable:
    return Unreadable(f"It has changed: {rows} rows are where {expected} were. {_READ_AGAIN}")


def _load_on_card(recipe: Recipe, pieces: Sequence[Piece]) -> Any:
    import cudf

    parts = []
    for piece in pieces:
        if (decoded := _decode_on_card(recipe, piece)) is not None:
            parts.append(decoded)
        else:
            parts.append(cudf.from_pandas(load(replace(recipe, on_gpu=False), (piece,))))
    if not parts:
        return cudf.from_pandas(load(replace(recipe, on_gpu=False), ()))
    return cudf.concat(parts, ignore_index=True)


def _decode_on_card(recipe: Recipe, piece: Piece) -> Any | None:
    """Let cuDF decode the columns that a Parquet file has in the frame's types already.

    The others, such as the file's name and partition keys, are made on the host and copied over.
    """
    import cudf
    import pyarrow.parquet as pq

    if piece.format != "parquet" or recipe.options.filters:
        return None
    with opened(piece.source, recipe.store) as file:
        schema = pq.read_schema(file)
        stored = dict(zip(schema.names, schema.types, strict=True))
        if not (names := [c.name for c in recipe.columns if _is_plain(c, stored.get(c.name))]):
            return None
        file.seek(0)
        groups = [i for span in piece.spans for i in range(span.start, span.stop)]
        content = piece.source.url if isinstance(file, pa.NativeFile) else io.BytesIO(file.read())
        frame = cudf.read_parquet(
            content, columns=names, row_groups=[groups], use_pandas_metadata=False
        )
        if len(frame) != (expected := sum(span.rows for span in piece.spans)):
            raise _changed(len(frame), expected)
    if others := [column.name for column in recipe.columns if column.name not in names]:
        rest = load(replace(recipe.select(others), on_gpu=False), (piece,))
        # cuDF numbers the rows of a file from pandas by their place in it, and joins on that.
        frame = cudf.concat([frame.reset_index(drop=True), cudf.from_pandas(rest)], axis=1)
    return frame[[column.name for column in recipe.columns]]


def _is_plain(column: Column, stored: pa.DataType | None) -> bool:
    if stored is None or column.dtype is not None:
        return False
    numeric = pa.types.is_integer(stored) or pa.types.is_floating(stored)
    return bool(stored == column.type if numeric else is_text(stored) and is_text(column.type))
