"""Detects the separator, header and title of a delimited file from its first lines. No I/O."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import NamedTuple

from prefect_hetero.data.cells import MISSING, looks_numeric
from prefect_hetero.data.metadata import UnreadableFile, check_distinct, shorten
from prefect_hetero.data.options import FileOptions

_SEPARATORS = ("\t", ";", "|", ",")
_SAMPLE_ROWS = 200
_LONGEST_TITLE = 30
_DATE_OR_BOOLEAN = re.compile(r"\d{1,4}[-/]\d\d?[-/]\d{1,4}([ T].*)?|(?i:true|false)")
_HEADER_ADVICE = "Pass header=True if it holds names, or header=False if it holds data."


@dataclass(frozen=True)
class Dialect:
    """What is needed to read any block of a file.

    Attributes:
        names: One for each field of a row.
        header: The header's cells, if there is one.
        spare: How many fields at the end exist only because rows end with a separator.
    """

    sep: str
    names: tuple[str, ...]
    header: tuple[str, ...] = ()
    spare: int = 0


class Row(NamedTuple):
    cells: list[str]
    line: int
    last_line: int

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


def parse_rows(text: str, sep: str) -> Iterator[Row]:
    """Yield every record with its line number, counted from 1."""
    lines: Iterator[str] = io.StringIO(text, newline="")
    if sep == " ":
        lines = (line.strip(" \r\n") + "\n" for line in lines)
    csv.field_size_limit(max(csv.field_size_limit(), 2**30))
    reader = csv.reader(lines, delimiter=sep, skipinitialspace=True)
    before = 0
    for cells in reader:
        yield Row([cell.strip() for cell in cells], before + 1, reader.line_num)
        before = reader.line_num


def sniff(head: str, whole: bool, options: FileOptions) -> tuple[Dialect, int, list[str]]:
    """Return the dialect, how many lines come before the data, and notes for the log."""
    above = 0 if isinstance(options.header, bool) else options.header or 0
    # Excel names the separator in a first line such as `sep=;`.
    hint = re.match(r'"?sep=(.)"?[,;\t]*[\r\n]', head)
    above = max(above, bool(hint))

    def sample(sep: str) -> list[Row]:
        rows = list(islice(parse_rows(head, sep), above + _SAMPLE_ROWS))
        rows = rows if whole else rows[:-1] or rows
        rows = [row for row in rows if row.line > above and row.filled]
        if whole and options.skip_footer and len(rows) > options.skip_footer:
            return rows[: -options.skip_footer]
        return rows

    sep = options.sep or (hint[1] if hint and hint[1] in _SEPARATORS else None)
    sep = sep or _choose_separator({sep: sample(sep) for sep in (*_SEPARATORS, " ")})
    if not (rows := sample(sep)):
        raise UnreadableFile("It has no header and no rows.")
    title = 0 if type(options.header) is int else _count_title_rows(rows, options.header)
    notes = [f"Skipped the title above line {rows[title].line}."] if title else []
    first, *below = rows[title:]
    if options.header is None and options.names:
        same = [cell.lower() for cell in first.cells] == [name.lower() for name in options.names]
        has_header = same or _names_over_values(first, below) > sum(map(_is_value, first.cells))
    elif options.header is None:
        raw = io.StringIO(head, newline="").readlines()
        has_header = _is_header(first, below, [raw[row.line - 1] for row in (first, *below[:1])])
    else:
        has_header = options.header is not False
    if not has_header:
        names = _given_names(options, len(first.cells), [first, *below])
        spare = len(names) - len(options.names or names)
        return Dialect(sep, names, spare=spare), first.line - 1, notes

    if options.header is None and not options.names:
        _check_no_title(first, below)
    _check_single_header(below, options)
    width = _usual_width(below) if below else len(first.cells)
    header = _fit_header(first.cells, width, below)
    if options.names:
        names = _given_names(options, len(header), rows[title:])
    else:
        names = tuple(name or f"Unnamed: {i}" for i, name in enumerate(header))
        check_distinct(names, "Rename one, or pass `names` for all of them.")
    spare = max(len(names) - len(options.names or first.cells), 0)
    return Dialect(sep, names, tuple(header), spare), first.last_line, notes


def _usual_width(rows: Sequence[Row]) -> int:
    return Counter(len(row.cells) for row in rows).most_common(1)[0][0]


def _choose_separator(samples: dict[str, list[Row]]) -> str:
    def fit(sep: str) -> tuple[float, float]:
        """Return the share of rows that are split alike, then of cells that are numbers."""
        rows = samples[sep]
        widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
        if not widths:
            return 0, 0
        cells = [cell for row in rows[:20] for cell in row.cells]
        return max(widths.values()) / len(rows), sum(map(looks_numeric, cells)) / len(cells)

    best = max(_SEPARATORS, key=fit)
    if fit(best)[0] >= 0.5 or (fit(best)[0] and _usual_width(samples[best]) > 1):
        return best
    alike, numeric = fit(" ")
    return " " if alike == 1 and numeric >= 0.5 else best if fit(best)[0] > 0.3 else ","


def _count_title_rows(rows: Sequence[Row], header: bool | int | None) -> int:
    """Count the sparse rows above an unambiguous header. If in doubt, return 0."""
    if header is False:
        return 0
    for at, row in enumerate(rows[:_LONGEST_TITLE]):
        below = rows[at + 1 :]
        if not at or not below or len(row.cells) != _usual_width(below):
            continue
        title = rows[:at]
        if any(one.filled > max(2, row.filled / 2) or one.filled >= row.filled for one in title):
            continue
        used = sum(any(column) for column in _columns(row, below))
        if row.filled < used - 1:
            continue
        all_text = not any(map(_is_value, row.cells))
        comments = all(one.cells[0].startswith("#") for one in title)
        apart = title[-1].last_line + 1 < row.line or (comments and title[-1].filled == 1)
        if all_text and (apart or _names_over_values(row, below)):
            return at
        if apart and len(row.cells) > 2 and not _is_value(title[0].cells[0]) and header is None:
            return at
    return 0


def _is_value(cell: str) -> bool:
    """Return whether a cell is a number, a date or a boolean, and so unlikely to be a name."""
    return looks_numeric(cell) or bool(_DATE_OR_BOOLEAN.fullmatch(cell))


def _columns(top: Row, below: Sequence[Row]) -> list[list[str]]:
    return [
        [cell for row in below for cell in row.cells[i : i + 1] if cell not in MISSING]
        for i in range(len(top.cells))
    ]


def _is_mostly_values(column: Sequence[str]) -> bool:
    return sum(map(_is_value, column[:50])) * 2 > len(column[:50])


def _names_over_values(top: Row, below: Sequence[Row]) -> int:
    """Count the cells of `top` that are text although the column below mostly holds values."""
    return sum(
        cell not in MISSING and not _is_value(cell) and _is_mostly_values(column)
        for cell, column in zip(top.cells, _columns(top, below), strict=True)
    )


def _is_header(top: Row, below: Sequence[Row], raw: Sequence[str]) -> bool:
    values = [cell for cell in top.cells if _is_value(cell)]
    if not values:
        return any(cell not in MISSING for cell in top.cells)
    quotes = [line.count('"') for line in raw]
    if quotes[0] == 2 * len(top.cells) > quotes[-1]:
        return True
    numbers = [int(cell) for cell in values if cell.isascii() and cell.isdigit()]
    rising = len(numbers) == len(values) and all(a < b for a, b in pairwise(numbers))
    if names := _names_over_values(top, below):
        if names >= len(values) or rising:
            return True
    else:
        counted = rising and len(numbers) > 2 and numbers == list(range(len(numbers)))
        years = rising and len(numbers) > 1 and numbers[0] >= 1900 and numbers[-1] <= 2100
        if not counted and not years:
            return False
        under = [
            column
            for cell, column in zip(top.cells, _columns(top, below), strict=True)
            if cell in values
        ]
        if counted and any(column and all("." in cell for cell in column) for column in under):
            return True
    raise UnreadableFile(
        f"Line {top.line} could be a header or data: {shorten(top.cells)}. {_HEADER_ADVICE}"
    )


def _check_no_title(top: Row, below: Sequence[Row]) -> None:
    used = [name for name, column in zip(top.cells, _columns(top, below), strict=True) if column]
    if used and used[0] and used.count("") * 2 >= len(used):
        raise UnreadableFile(
            f"Line {top.line} names too few of the columns: {shorten(top.cells)}. If it is a "
            f"title, pass header={below[0].line - 1}. If not: {_HEADER_ADVICE}"
        )


def _check_single_header(rows: Sequence[Row], options: FileOptions) -> None:
    if type(options.header) is int or len(rows) < 3 or len(rows[0].cells) < 2:
        return
    top, *below = rows
    typed = sum(map(_is_mostly_values, _columns(top, below)))
    if typed > 1 and not any(map(_is_value, top.cells)) and _names_over_values(top, below):
        raise UnreadableFile(
            f"Line {top.line} looks like units or a second header: {shorten(top.cells)}. Remove "
            f"it, or pass header={top.line - 1}, with `names` if that line does not hold them."
        )


def _fit_header(cells: list[str], width: int, rows: Sequence[Row]) -> list[str]:
    """Allow for a separator at the end of the header alone, or of every row but the header."""
    if len(cells) > width and not any(cells[width:]):
        return cells[:width]
    if all(len(row.cells) == width and not any(row.cells[len(cells) :]) for row in rows):
        return cells + [""] * (width - len(cells))
    return cells


def _given_names(options: FileOptions, width: int, rows: Sequence[Row]) -> tuple[str, ...]:
    if options.names is None:
        return tuple(map(str, range(width)))
    count = len(options.names)
    if count > width or any(any(row.cells[count:width]) for row in rows):
        raise UnreadableFile(f"It has {width} columns, but `names` has {count}. Name each of them.")
    return options.names + tuple(f"Unnamed: {i}" for i in range(count, width))
