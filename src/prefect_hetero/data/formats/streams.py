"""Reads a text file as UTF-8 bytes, whatever its compression and encoding."""

import codecs
import io
import lzma
import zipfile
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import pyarrow as pa

from prefect_hetero.data.metadata import UnreadableFile

BLOCK = 16 * 2**20
# A longer record is assumed to come from a quote that was never closed.
_LONGEST_RECORD = 256 * 2**20
_HEAD_LINES = 40
_BUFFER = 4 * 2**20
_CODECS = {
    b"\x1f\x8b": "gzip",
    **{b"BZh%d%s" % (n, tail): "bz2" for n in range(1, 10) for tail in (b"1AY&", b"\x17rE8")},
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\x04\x22\x4d\x18": "lz4",
    b"\xfd7zXZ\x00": "xz",
    b"PK\x03\x04": "zip",
}
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}


class _NonClosingReader(io.RawIOBase):
    """Reads from a file, and leaves it open."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def decompressed(file: BinaryIO) -> Any:
    """Return a stream of a file's content from its start, or the file itself if uncompressed."""
    file.seek(0)
    magic = file.read(8)
    file.seek(0)
    codec = next((name for start, name in _CODECS.items() if magic.startswith(start)), None)
    if codec is None:
        return file
    if codec == "zip":
        return _only_member(zipfile.ZipFile(file))
    buffered = io.BufferedReader(_NonClosingReader(file), _BUFFER)
    return lzma.open(buffered) if codec == "xz" else pa.CompressedInputStream(buffered, codec)


def _only_member(archive: zipfile.ZipFile) -> Any:
    names = [n for n in archive.namelist() if not n.endswith("/") and not n.startswith("__MACOSX")]
    if len(names) != 1:
        raise UnreadableFile(
            f"It is a workbook or an archive of {len(names)} files. Save it as CSV, unpack it, "
            "or pass a `reader`."
        )
    return archive.open(names[0])


class TextStream:
    """A file's text. Offsets count bytes of UTF-8, from the start of the content."""

    def __init__(self, file: BinaryIO, encoding: str | None) -> None:
        start = decompressed(file).read(4)
        marked = (name for mark, name in _BYTE_ORDER_MARKS.items() if start.startswith(mark))
        self.encoding = codecs.lookup(next(marked, encoding or "utf-8")).name
        self.first = len(codecs.BOM_UTF8) if start.startswith(codecs.BOM_UTF8) else 0
        self._file = file
        self._is_utf8 = self.encoding in ("utf-8", "utf-8-sig")
        self.can_seek = self._is_utf8 and decompressed(file) is file

    def chunks(self, start: int, stop: int | None, size: int) -> Iterator[bytes]:
        """Yield the text between two offsets, about `size` bytes at a time."""
        stream = decompressed(self._file)
        position = stream.seek(start) if self.can_seek else 0
        decoder = codecs.getincrementaldecoder("utf-8" if self._is_utf8 else self.encoding)()
        while stop is None or position < stop:
            data = stream.read(min(size, stop - position) if stop and self.can_seek else size)
            try:
                text = decoder.decode(data, final=not data)
            except UnicodeError as error:
                raise UnreadableFile(self._explain(error)) from None
            if not data:
                return
            data = data if self._is_utf8 else text.encode()
            if wanted := data[max(start - position, 0) : None if stop is None else stop - position]:
                yield wanted
            position += len(data)

    def head(self, size: int) -> tuple[str, bool]:
        """Return the start of the text, and whether that is all of it."""
        chunks = self.chunks(self.first, None, size)
        data = next(chunks, b"") + next(chunks, b"")
        while count_lines(data) < _HEAD_LINES and len(data) < BLOCK and (more := next(chunks, b"")):
            data += more
        if data.count(b"\0") > len(data) / 4:
            raise UnreadableFile(
                "It is not text, or is UTF-16 with no byte-order mark. Pass `format`, or "
                "encoding='utf-16-le'."
            )
        return data.decode(errors="ignore"), next(chunks, None) is None

    def blocks(
        self, start: int, stop: int | None, size: int, cut: Callable[[bytes], int]
    ) -> Iterator[tuple[bytes, bool]]:
        """Yield whole records, and whether they are the last. `cut` finds where they end."""
        chunks = self.chunks(start, stop, size)
        pending, ahead = next(chunks, b""), next(chunks, b"")
        for chunk in chunks:
            if end := cut(pending):
                yield pending[:end], False
            elif len(pending) > _LONGEST_RECORD:
                raise UnreadableFile("A record never ends. Look for a quote that is not closed.")
            pending, ahead = pending[end:] + ahead, chunk
        yield pending + ahead, True

    def _explain(self, error: UnicodeError) -> str:
        near = ""
        if isinstance(error, UnicodeDecodeError):
            near = f" near {error.object[max(error.start - 12, 0) : error.end + 8]!r}"
        return (
            f"It is not valid {self.encoding.upper()} text{near}. Pass its `encoding`, such as "
            "'cp1252' for a file from Western Windows, or save it as UTF-8."
        )


def end_of_last_line(data: bytes) -> int:
    """Return where the last whole line ends. A final CR may be half of a CRLF."""
    return max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1


def count_lines(data: bytes) -> int:
    return data.count(b"\n") or data.count(b"\r")
