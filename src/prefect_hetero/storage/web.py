"""Files on web servers.

fsspec's own file system reports a refusal or a dead server as a missing file, and cannot seek
unless the server honours ranges, which Parquet needs.
"""

import io
import re
import tempfile
from typing import Any

import aiohttp
import yarl
from fsspec.asyn import sync, sync_wrapper
from fsspec.implementations.http import HTTPFileSystem

from prefect_hetero._compat.filesystems import CustomStatusCheck
from prefect_hetero.storage.failures import cannot_use, explained
from prefect_hetero.utils.urls import redact

# Time out only on inactivity. aiohttp's default would end any download after five minutes.
_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=10, sock_read=30)
_ALREADY_QUOTED = re.compile(r"[!#-;=?-\[\]_a-z~]+")
_CHUNK_BYTES = 2**20
_READ_ONLY = "Web addresses can only be read. Write to another store."


class WebFileSystem(CustomStatusCheck, HTTPFileSystem):
    def __init__(self, client_kwargs: dict[str, Any] | None = None, **options: Any) -> None:
        super().__init__(client_kwargs={"timeout": _TIMEOUT, **(client_kwargs or {})}, **options)

    def encode_url(self, url: str) -> yarl.URL:
        # Quoting a signed URL again could invalidate its signature.
        signed = "?" in url and bool(_ALREADY_QUOTED.fullmatch(url))
        return yarl.URL(url, encoded=self.encoded or signed)

    def check_status(self, response: aiohttp.ClientResponse, url: str) -> None:
        with explained(url):
            super().check_status(response, redact(url))

    async def _info(self, url: str, **kwargs: Any) -> dict[str, Any]:
        try:
            with explained(url):
                return dict(await super()._info(url, **kwargs))
        except FileNotFoundError:
            raise FileNotFoundError(redact(url)) from None

    async def _exists(self, path: str, **kwargs: Any) -> bool:
        with explained(path):
            return bool(await super()._exists(path, **{**kwargs, "strict": True}))

    async def _ls(self, url: str, detail: bool = True, **kwargs: Any) -> list[Any]:
        with explained(url):
            return list(await super()._ls(url, detail, **kwargs))

    ls = sync_wrapper(_ls)

    async def _isdir(self, path: str) -> bool:
        # Otherwise a CSV file that mentions URLs could be mistaken for a page of links.
        try:
            page = (await self._info(path)).get("mimetype") == "text/html"
        except FileNotFoundError:
            return False
        return page and bool(await super()._isdir(path))

    async def _pipe_file(self, path: str, *args: Any, **kwargs: Any) -> None:
        raise cannot_use(path, _READ_ONLY)

    _makedirs = _rm_file = _pipe_file

    async def _honours_ranges(self, url: str) -> bool:
        headers = {**self.kwargs.get("headers", {}), "Range": "bytes=0-0"}
        session = await self.set_session()
        async with session.get(self.encode_url(url), **{**self.kwargs, "headers": headers}) as got:
            return bool(got.status == 206)

    def _open(self, path: str, mode: str = "rb", **kwargs: Any) -> Any:
        if mode != "rb":
            raise cannot_use(path, _READ_ONLY)
        size = kwargs.pop("size", None) or self.info(path)["size"]
        if size and sync(self.loop, self._honours_ranges, path):
            return super()._open(path, mode, size=size, **kwargs)
        stream = super()._open(path, mode, size=size, **{**kwargs, "block_size": 0})
        return io.BufferedReader(_Download(stream, size))

    def cat_file(
        self, url: str, start: int | None = None, end: int | None = None, **kwargs: Any
    ) -> bytes:
        """Unlike fsspec's, never return the whole file in place of a range."""
        if start is None and end is None:
            return bytes(sync(self.loop, self._cat_file, url, **kwargs))
        with self.open(url, "rb", cache_type="none") as file:
            if (start or 0) < 0 or (end or 0) < 0:
                start, end, _ = slice(start, end).indices(file.seek(0, io.SEEK_END))
            file.seek(start := start or 0)
            return bytes(file.read(-1 if end is None else max(end - start, 0)))


class _Download(io.RawIOBase):
    """A stream made seekable by keeping the bytes received so far in a temporary file."""

    def __init__(self, stream: Any, size: int | None) -> None:
        self._stream, self._size = stream, size
        self._copy = tempfile.TemporaryFile()  # noqa: SIM115
        self._position = 0

    def _fetch(self, until: float) -> int:
        held = self._copy.seek(0, io.SEEK_END)
        while held < until and (chunk := self._stream.read(_CHUNK_BYTES)):
            held += self._copy.write(chunk)
        return held

    def readinto(self, buffer: Any) -> int:
        self._fetch(self._position + len(buffer))
        self._copy.seek(self._position)
        count = self._copy.readinto(buffer)
        self._position += count
        return count

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END:
            offset += self._fetch(float("inf")) if self._size is None else self._size
        elif whence == io.SEEK_CUR:
            offset += self._position
        self._position = offset
        return offset

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        self._stream.close()
        self._copy.close()
        super().close()
