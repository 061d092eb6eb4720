"""CSV, TSV and the like.

Every cell is read as text, and `read_metadata` scans the whole file, so that a column's type never
depends on which rows were sampled.
"""

import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, reduce
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from prefect_hetero.data.cells import CellCounts, blank_out, looks_numeric
from prefect_hetero.data.formats.dialect import Dialect, parse_rows, sniff
from prefect_hetero.data.formats.streams import BLOCK, TextStream, count_lines, end_of_last_line
from prefect_hetero.data.metadata import (
    TEXT,
    FileMetadata,
    Span,
    UnreadableFile,
    join_spans,
    shorten,
)
from prefect_hetero.data.options import FileOptions

_HEAD = 128 * 2**10
_TOTAL = re.compile(r"(?i)(grand )?(totals?|sum|summe|gesamt):?")


def read_metadata(file: BinaryIO, options: FileOptions) -> FileMetadata:
    text = TextStream(file, options.encoding)
    head, whole = text.head(_HEAD)
    if whole and not head.strip():
        return FileMetadata((), ())
    dialect, line, notes = sniff(head, whole, options)
    start = text.first + len("".join(io.StringIO(head, newline="").readlines()[:line]).encode())
    numbers = options_for(dialect, options)
    cell_counts = {name: CellCounts() for name in dialect.names}
    spans, repeats = [], 0
    last_rows = None
    size = min(options.blocksize or BLOCK, BLOCK)
    for block, is_last in text.blocks(
        start, None, size, lambda data: _last_record_end(data, dialect.sep)
    ):
        if is_last and options.skip_footer:
            block = _without_footer(block, options.skip_footer)
        table, repeated = _drop_headers(_parse(block, dialect, line), dialect)
        for name, counts in cell_counts.items():
            counts.add(_without(table[name], options.na_values), numbers)
        spans.append(Span(start, start + len(block), len(table), len(block)))
        start, line, repeats = start + len(block), line + count_lines(block), repeats + repeated
        last_rows = table if len(table) else last_rows
    if last_rows and options.skip_footer is None:
        _check_no_total(last_rows)
    if any(
        cell_counts[name].values for name in dialect.names[len(dialect.names) - dialect.spare :]
    ):
        raise UnreadableFile(
            "Some rows have more values than there are names. Quote or remove them."
        )
    if repeats:
        notes.append("Skipped a header that is repeated among the rows.")

    positional = not dialect.header and not options.names
    columns = [counts.stats(name) for name, counts in cell_counts.items()]
    for i, stats in enumerate(columns):
        if stats.name == f"Unnamed: {i}" or (positional and i == len(columns) - 1 > 0):
            columns[i] = stats._replace(optional=True, bookkeeping=i == 0)
    commas = dialect.sep == ";" and any(
        counts.has_decimal_commas for counts in cell_counts.values()
    )
    return FileMetadata(
        tuple(columns),
        tuple(spans) if text.can_seek else join_spans(spans),
        dialect,
        tuple(notes),
        positional,
        decimal_comma=commas and not options.decimal and not options.thousands,
    )


def read(
    file: BinaryIO, span: Span, dialect: Dialect, names: Sequence[str], options: FileOptions
) -> Iterator[pa.Table]:
    text = TextStream(file, options.encoding)
    for block, _ in text.blocks(
        span.start, span.stop, BLOCK, lambda data: _last_record_end(data, dialect.sep)
    ):
        table, _ = _drop_headers(_parse(block, dialect, 0), dialect)
        table = table.select([name for name in names if name in dialect.names])
        for i, name in enumerate(table.column_names if options.na_values else ()):
            table = table.set_column(i, name, _without(table[name], options.na_values))
        yield table


def options_for(dialect: Dialect, options: FileOptions) -> FileOptions:
    """Return the options under which a file's numbers are read."""
    if options.decimal_comma_found and dialect.sep == ";":
        return replace(options, decimal=",")
    return options


def _without(cells: pa.ChunkedArray, values: tuple[str, ...]) -> pa.ChunkedArray:
    return blank_out(cells, values) if values else cells


@cache
def _whole_records(sep: str) -> re.Pattern[bytes]:
    """Match records up to the first that is unfinished or wrongly quoted.

    A quote counts only at the start of a field, so that 5" is plain text. Text may follow the
    closing quote only if the quotes enclose no separator or line break. Otherwise two stray quotes
    would turn all the rows between them into one field.
    """
    s = re.escape(sep)
    pad = "" if sep == " " else " *+"
    plain = rf"[^{s}\r\n]*+"
    quoted = rf'{pad}"(?:[^"]++|"")*+"{pad}(?=[{s}\r\n])|{pad}"[^"{s}\r\n]*+"(?!"){plain}'
    field = rf'(?>{quoted}|(?!{pad}"){plain})'
    return re.compile(rf'(?:(?>[^"\r\n]*+(?=[\r\n])|{field}(?:{s}{field})*+)[\r\n])*+'.encode())


def _last_record_end(data: bytes, sep: str) -> int:
    end = end_of_last_line(data)
    return _end_of_records(data[:end], sep)


def _end_of_records(data: bytes, sep: str) -> int:
    match = _whole_records(sep).match(data) if b'"' in data else None
    return match.end() if match else len(data)


def _parse(block: bytes, dialect: Dialect, lines_before: int) -> pa.Table:
    """Return a block's trimmed cells, with null for a blank one and with no blank rows."""
    block = block if block.endswith(b"\n") else block + b"\n"
    if (end := _end_of_records(block, dialect.sep)) < len(block):
        raise UnreadableFile(
            f"A quote on line {lines_before + count_lines(block[:end]) + 1} is not closed where "
            'its field ends. The file may be cut short. Inside quotes, write a quote as "".'
        )
    table = _parse_with_arrow(block, dialect) or _parse_with_python(block, dialect, lines_before)
    columns = [blank_out(pc.utf8_trim_whitespace(cells), ("",)) for cells in table.columns]
    table = pa.table(columns, dialect.names)
    if len(columns) > 1 and all(cells.null_count for cells in columns):
        return table.filter(reduce(pc.or_, map(pc.is_valid, columns)))
    return table


def _parse_with_arrow(block: bytes, dialect: Dialect) -> pa.Table | None:
    # Arrow cannot skip spaces before a quote.
    if dialect.sep == " " or (b' "' in block and re.search(_padded_quote(dialect.sep), block)):
        return None
    try:
        return pyarrow.csv.read_csv(
            pa.BufferReader(block),
            pyarrow.csv.ReadOptions(
                column_names=dialect.names, use_threads=False, block_size=len(block) + 1
            ),
            pyarrow.csv.ParseOptions(delimiter=dialect.sep, newlines_in_values=True),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(dialect.names, TEXT)),
        )
    except pa.ArrowInvalid:
        return None


def _padded_quote(sep: str) -> bytes:
    return rf'(?:^|[\r\n{re.escape(sep)}]) +"'.encode()


def _parse_with_python(block: bytes, dialect: Dialect, lines_before: int) -> pa.Table:
    """Parse a block that Arrow cannot, or raise an error that names the faulty line."""
    width, rows = len(dialect.names), []
    header = list(dialect.header[: width - dialect.spare])
    for row in parse_rows(block.decode(), dialect.sep):
        if len(row.cells) == width:
            rows.append(row.cells)
        elif row.filled and row.cells != header:
            raise UnreadableFile(
                f"Line {lines_before + row.line} has {len(row.cells)} fields where {width} are "
                f"expected, with {dialect.sep!r} between them: {shorten(row.cells)}. "
                + (
                    "Quote the values that hold that character, or pass `sep` or `header`."
                    if len(row.cells) > width
                    else "If it is a footer, pass `skip_footer`; else the file may be cut short."
                )
            )
    columns = zip(*rows, strict=True) if rows else [()] * width
    return pa.table([pa.array(cells, TEXT) for cells in columns], dialect.names)


def _drop_headers(table: pa.Table, dialect: Dialect) -> tuple[pa.Table, int]:
    """Drop repeated header rows, as left by concatenating files. Also return their number."""
    named = [(table[i], name) for i, name in enumerate(dialect.header) if name]
    if len(named) < 2 or not pc.any(pc.equal(*named[-1])).as_py():
        return table, 0
    same = reduce(pc.and_, (pc.equal(pc.utf8_ltrim(c, "\ufeff"), name) for c, name in named))
    kept = table.filter(pc.invert(pc.fill_null(same, False)))
    return kept, len(table) - len(kept)


def _without_footer(block: bytes, lines: int) -> bytes:
    for _ in range(lines):
        block = block.rstrip()
        block = block[: max(block.rfind(b"\n"), block.rfind(b"\r")) + 1]
    return block


def _check_no_total(table: pa.Table) -> None:
    last = [(cells, value) for cells in table.columns if (value := cells[-1].as_py())]
    words = [(cells, value) for cells, value in last if not looks_numeric(value)]
    if len(words) == 1 < len(last):
        cells, word = words[0]
        if _TOTAL.fullmatch(word) and pc.sum(pc.equal(cells, word)).as_py() == 1 < len(table):
            raise UnreadableFile(
                f"Its last row looks like totals: {shorten([value for _, value in last])}. "
                "Pass skip_footer=1 to drop it, or skip_footer=0 to keep it."
            )
