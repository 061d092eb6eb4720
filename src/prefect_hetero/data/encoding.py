"""Tables as the bytes of a Parquet, CSV or JSON Lines file. No I/O of its own."""

import base64
import csv
import gzip
import io
import json
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from prefect_hetero.data.cells import looks_numeric
from prefect_hetero.data.formats.detection import split_extension
from prefect_hetero.data.options import refusal
from prefect_hetero.data.survey import TEXT, is_text
from prefect_hetero.errors import HeteroError

_FORMATS = {
    **dict.fromkeys(["parquet", "parq", "pq"], "parquet"),
    **dict.fromkeys(["jsonl", "ndjson", "json"], "jsonl"),
    "csv": "csv",
    "tsv": "tsv",
}
_UNWRITTEN = ("pkl", "pickle", "xlsx", "xls", "orc", "avro", "feather", "arrow", "h5")
_PARQUET_CODECS = ("snappy", "gzip", "zstd", "lz4", "brotli", "none")
_BATCH_ROWS = 2**16
_FORMULA = r"^([=+\-@\t\r])"


@dataclass(frozen=True)
class Encoding:
    format: str
    compression: str
    escape_formulas: bool = False

    @property
    def suffix(self) -> str:
        zipped = self.compression == "gzip" and self.format != "parquet"
        return f".{self.format}{'.gz' * zipped}"


def names_a_file(path: str) -> bool:
    """Say whether a path ends like a data file, and not like a folder."""
    return split_extension(path)[1] in _FORMATS


def choose_encoding(
    path: str, format: str | None, compression: str | None, escape_formulas: bool
) -> Encoding:
    """Go by the arguments, then by the path's ending.

    >>> choose_encoding("out.jsonl.gz", None, None, False).suffix
    '.jsonl.gz'
    """
    _, extension, packed = split_extension(path)
    if format is not None:
        _, asked, asked_packed = split_extension(f"x.{str(format).lstrip('.')}")
        if asked not in _FORMATS:
            raise refusal("format", "parquet, csv, tsv or jsonl", format)
        if _FORMATS.get(extension, _FORMATS[asked]) != _FORMATS[asked]:
            raise HeteroError(f"`format` is {format!r}, but the path ends in .{extension}.")
        extension, packed = asked, packed or asked_packed
    elif extension in _UNWRITTEN:
        raise HeteroError(f"Cannot write .{extension} files. Use .parquet, .csv, .tsv or .jsonl.")
    format = _FORMATS.get(extension, "parquet")
    compression = compression or {"gz": "gzip"}.get(packed, packed)
    codecs = _PARQUET_CODECS if format == "parquet" else ("none", "gzip")
    if compression and compression not in codecs:
        raise refusal("compression", f"one of {', '.join(codecs)} for {format}", compression)
    return Encoding(format, compression or codecs[0], escape_formulas)


def to_table(frame: Any) -> pa.Table:
    """Return a partition as it is stored: a named index becomes a column, another is dropped."""
    frame = frame.to_pandas() if hasattr(frame, "to_pandas") else frame
    named = [name for name in frame.index.names if name is not None and name not in frame]
    frame = (frame.reset_index(named) if named else frame).rename(columns=str)
    try:
        table = pa.Table.from_pandas(frame, preserve_index=False, nthreads=1)
    except (pa.ArrowException, ValueError) as error:
        raise HeteroError(
            f"Cannot write this frame. {error.args[-1]}. Give each column a name of its own and "
            "values of one type."
        ) from None
    # pandas sizes a category's codes by its count, which differs among partitions.
    fields = [
        field.with_type(pa.dictionary(pa.int32(), field.type.value_type, field.type.ordered))
        if pa.types.is_dictionary(field.type)
        else field
        for field in table.schema
    ]
    return table.cast(pa.schema(fields, table.schema.metadata))


def write_table(file: BinaryIO, table: pa.Table, encoding: Encoding, header: bool) -> None:
    if encoding.format == "parquet":
        pq.write_table(table, file, compression=encoding.compression)
        return
    if header:
        _write_text(file, _header(table.column_names, encoding), encoding)
    for batch in table.to_batches(_BATCH_ROWS):
        text = _json_lines(batch) if encoding.format == "jsonl" else _delimited(batch, encoding)
        _write_text(file, text, encoding)


def join_files(
    file: BinaryIO, pieces: Iterable[BinaryIO], schemas: Sequence[pa.Schema], encoding: Encoding
) -> None:
    """Make one file of pieces that were written with no header."""
    if encoding.format != "parquet":
        _write_text(file, _header(schemas[0].names, encoding), encoding)
        for piece in pieces:
            shutil.copyfileobj(piece, file, 2**22)
        return
    try:
        schema = pa.unify_schemas(schemas, promote_options="permissive")
    except pa.ArrowException as error:
        raise HeteroError(
            f"One file needs one type for each column, but the partitions differ ({error}). "
            "Convert the column with `astype`."
        ) from None
    with pq.ParquetWriter(file, schema, compression=encoding.compression) as writer:
        for piece in pieces:
            writer.write_table(pq.ParquetFile(piece).read().select(schema.names).cast(schema))


def _write_text(file: BinaryIO, text: bytes, encoding: Encoding) -> None:
    # A series of gzip members is one gzip file, so pieces can be joined as they are.
    file.write(gzip.compress(text, 6, mtime=0) if encoding.compression == "gzip" else text)


def _header(names: list[str], encoding: Encoding) -> bytes:
    if encoding.format == "jsonl":
        return b""
    if encoding.escape_formulas:
        names = _escape(pa.array(names, TEXT)).to_pylist()
    # Quotes are what tells names such as 0 and 1 from a row of data.
    quoting: Any = csv.QUOTE_ALL if any(map(looks_numeric, names)) else csv.QUOTE_MINIMAL
    line = io.StringIO()
    csv.writer(line, delimiter=_separator(encoding), quoting=quoting).writerow(names)
    return line.getvalue().removesuffix("\r\n").encode() + b"\n"


def _separator(encoding: Encoding) -> str:
    return "\t" if encoding.format == "tsv" else ","


def _escape(text: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(text, _FORMULA, r"'\1")


def _delimited(batch: pa.RecordBatch, encoding: Encoding) -> bytes:
    columns = []
    for name, values in zip(batch.column_names, batch.columns, strict=True):
        values = values.dictionary_decode() if pa.types.is_dictionary(values.type) else values
        if pa.types.is_nested(values.type):
            raise HeteroError(
                f"The column {name!r} holds {values.type}, which CSV cannot. Write Parquet or "
                "JSON Lines, or drop the column."
            )
        if encoding.escape_formulas and is_text(values.type):
            values = _escape(values)
        if batch.num_columns == 1 and values.null_count:
            # Readers skip an empty line, which would lose the row.
            values = pc.fill_null(values.cast(TEXT), "")
        columns.append(values)
    sink = io.BytesIO()
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter=_separator(encoding))
    pyarrow.csv.write_csv(pa.table(columns, batch.column_names), sink, options)
    return sink.getvalue()


def _json_lines(batch: pa.RecordBatch) -> bytes:
    # pandas' own writer rounds floats to 15 digits at best.
    encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=_as_text).encode
    return "".join(f"{encode(row)}\n" for row in batch.to_pylist()).encode()


def _as_text(value: Any) -> str:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return str(value.isoformat() if hasattr(value, "isoformat") else value)
