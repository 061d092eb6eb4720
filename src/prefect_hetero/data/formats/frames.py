"""Files that a function turns into a pandas frame: the user's `reader`, and pickles."""

import io
from collections.abc import Iterator, Sequence
from typing import BinaryIO

import pandas as pd
import pyarrow as pa

from prefect_hetero.data.formats.streams import decompressed
from prefect_hetero.data.metadata import (
    FileMetadata,
    Span,
    UnreadableFile,
    check_distinct,
    describe,
)
from prefect_hetero.data.options import FileOptions


def read_metadata(file: BinaryIO, options: FileOptions) -> FileMetadata:
    table, indexes = _load(file, options)
    columns = tuple(
        describe(name, table[name])._replace(bookkeeping=name in indexes)
        for name in table.column_names
    )
    return FileMetadata(columns, (Span(0, 1, len(table), table.nbytes),))


def read(
    file: BinaryIO, span: Span, layout: None, names: Sequence[str], options: FileOptions
) -> Iterator[pa.Table]:
    yield _load(file, options)[0]


def _load(file: BinaryIO, options: FileOptions) -> tuple[pa.Table, list[str]]:
    """Return the file's table, and which of its columns were the frame's index."""
    # Read first, so that a storage error is not reported as an error in the function.
    content = io.BytesIO((file if options.reader else decompressed(file)).read())
    what = "`reader`" if options.reader else "Unpickling"
    try:
        frame = (options.reader or pd.read_pickle)(content)
    except Exception as error:
        raise UnreadableFile(f"{what} raised {type(error).__name__}: {error}") from error
    if not isinstance(frame, pd.DataFrame):
        raise UnreadableFile(
            f"{what} gave a {type(frame).__name__}. It must give a pandas DataFrame."
        )
    indexes = [name for name in frame.index.names if name is not None and name not in frame]
    frame = (frame.reset_index(indexes) if indexes else frame).rename(columns=str)
    check_distinct(frame.columns, "Give them distinct names.")
    try:
        return pa.Table.from_pandas(frame, preserve_index=False), list(map(str, indexes))
    except pa.ArrowException as error:
        raise UnreadableFile(f"{error.args[-1]}. Give each column values of one type.") from None
