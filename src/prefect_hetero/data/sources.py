"""A file to read, and opening it so that every error names the file."""

import io
import lzma
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from prefect_hetero.data.metadata import UnreadableFile
from prefect_hetero.errors import HeteroError
from prefect_hetero.run_store.shared import Shared
from prefect_hetero.storage.failures import on_this_worker
from prefect_hetero.storage.stores import Store, explained, is_local, redact
from prefect_hetero.utils.urls import WEB, protocol_of

_CORRUPTION_ERRORS = (pa.ArrowException, EOFError, lzma.LZMAError, zipfile.BadZipFile, zlib.error)


@dataclass(frozen=True, slots=True)
class SourceFile:
    """One input file.

    Attributes:
        url: Its URL, with secrets redacted.
        keys: The hive partition keys in its path. None is a missing value.
        secret: The whole URL, if that holds a password or a signature.
        host: The host that holds it, if it is a node-local shard.
    """

    url: str
    size: int = 0
    keys: tuple[tuple[str, str | None], ...] = ()
    secret: Shared[str] | None = None
    host: str = ""

    @property
    def name(self) -> str:
        return f"{self.host}:{self.url}" if self.host else self.url


@contextmanager
def open_source(source: SourceFile, store: Store) -> Iterator[Any]:
    """Open a file for reading at any offset."""
    url = source.secret.get() if source.secret else source.url
    try:
        with explained(url), _open(url, store) as file:
            yield file
    except UnreadableFile as error:
        raise HeteroError(f"Cannot read {source.name}. {error}") from error.__cause__
    except FileNotFoundError:
        remedy = "Keep files in place while a flow reads them."
        if is_local(url) and not source.host:
            remedy += " If each host has its own files, pass node_local=True."
        raise HeteroError(
            f"{source.name} was listed, but is not there{on_this_worker()}. {remedy}"
        ) from None
    except (*_CORRUPTION_ERRORS, OSError) as error:
        # Arrow reports bad data as a plain OSError with no errno. Storage errors are re-raised.
        is_corrupt = isinstance(error, _CORRUPTION_ERRORS) or (
            type(error) is OSError and not error.errno
        )
        if not is_corrupt or isinstance(error, MemoryError):
            raise
        raise HeteroError(
            f"Cannot read {source.name}: it is truncated, damaged or in another format "
            f"({redact(str(error)).strip().rstrip('.')}). Copy or write it again."
        ) from None


def _open(url: str, store: Store) -> Any:
    if is_local(url):
        return pa.OSFile(url)
    fs, path = store.open(url)
    # Our reads are large already, and reading ahead of a footer would only waste time.
    file = fs.open(path, "rb", cache_type="none")
    if protocol_of(url) in WEB and not _serves_ranges(file):
        file.close()
        return io.BytesIO(fs.cat_file(path))
    return file


def _serves_ranges(file: Any) -> bool:
    try:
        file.seek(1)
        file.read(1)
        file.seek(0)
    except ValueError:
        return False
    return True
