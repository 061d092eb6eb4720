"""Detects the format of a file."""

import codecs
import posixpath
from typing import BinaryIO

from prefect_hetero.data.formats.streams import decompressed
from prefect_hetero.data.metadata import UnreadableFile
from prefect_hetero.errors import HeteroError

# The names of each format, as a file extension or as the `format` argument.
FORMATS = {
    **dict.fromkeys(["parquet", "parq", "pq"], "parquet"),
    **dict.fromkeys(["csv", "tsv"], "csv"),
    **dict.fromkeys(["json", "jsonl", "ndjson"], "json"),
    **dict.fromkeys(["pickle", "pkl"], "pickle"),
}
_COMPRESSIONS = ("gz", "gzip", "bz2", "xz", "zst", "zstd", "lz4", "zip")
_UNSUPPORTED_FORMATS = {
    b"ORC": "an ORC file",
    b"Obj\x01": "an Avro file",
    b"ARROW1": "an Arrow file",
    b"\x89HDF": "an HDF5 file",
    b"\xd0\xcf\x11\xe0": "a workbook",
    b"<!DOCTYPE": "a web page",
    b"<!doctype": "a web page",
    b"<html": "a web page",
    b"<?xml": "XML",
    b"version https://git-lfs": "a Git LFS pointer",
}
_PICKLE = "It is a pickle, which can run any code. If you trust it, pass format='pickle'."


def parse_format(name: str | None) -> str | None:
    if name is not None and str(name).lower().lstrip(".") not in FORMATS:
        raise HeteroError(
            f"`format` must be parquet, csv, tsv, json, jsonl or pickle, but is {name!r}. For "
            "another format, pass a `reader`."
        )
    return name and FORMATS[name.lower().lstrip(".")]


def split_extension(name: str) -> tuple[str, str, str]:
    """Return a file name's stem, extension and compression.

    >>> split_extension("day/trips.2024.CSV.gz")
    ('day/trips.2024', 'csv', 'gz')
    """
    stem, last = posixpath.splitext(name)
    if (last := last[1:].lower()) not in _COMPRESSIONS:
        return stem, last, ""
    stem, extension = posixpath.splitext(stem)
    return stem, extension[1:].lower(), last


def is_json_lines(name: str) -> bool:
    return split_extension(name)[1] in ("jsonl", "ndjson")


def detect(file: BinaryIO, name: str) -> str:
    """Detect the format from the content, and from the file name where the content is ambiguous."""
    named = FORMATS.get(split_extension(name)[1])
    if named == "parquet":
        return named
    start = decompressed(file).read(256)
    if start.startswith(b"PAR1\x15"):
        return "parquet"
    if named == "pickle" or (start[:1] == b"\x80" and start[1:2] in b"\2\3\4\5"):
        raise UnreadableFile(_PICKLE)
    for magic, what in _UNSUPPORTED_FORMATS.items():
        if start.startswith(magic) and not start[len(magic) :][:1].isalpha():
            raise UnreadableFile(f"It is {what}. Use Parquet, CSV or JSON, or pass a `reader`.")
    text = start.removeprefix(codecs.BOM_UTF8).translate(None, b" \t\r\n\0\xff\xfe")
    return named or ("json" if text.startswith((b'{"', b"[{")) else "csv")
