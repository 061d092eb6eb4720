"""Operations on folders that mean the same on every store, where fsspec's own do not."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem

from prefect_hetero.storage.failures import cannot_use
from prefect_hetero.utils.urls import split

# The start of the name of each folder in which a write keeps files that are not yet published.
HIDDEN = ".hetero-"

_OBJECT_STORES = {"s3", "s3a", "gs", "gcs", "abfs", "az", "oss"}
T = TypeVar("T")
_THREADS = 16

Tree = dict[str, dict[str, Any]]


def is_disk(fs: AbstractFileSystem) -> bool:
    return isinstance(fs, LocalFileSystem)


def has_folders(fs: AbstractFileSystem) -> bool:
    """Return whether the store has real folders, with permissions and an atomic rename."""
    return is_disk(fs) or "hdfs" in fs.protocol


def is_object_store(fs: AbstractFileSystem) -> bool:
    """Return whether an upload is atomic, and making a folder would mean making a bucket."""
    protocols = [fs.protocol] if isinstance(fs.protocol, str) else fs.protocol
    return not _OBJECT_STORES.isdisjoint(protocols)


@contextmanager
def needs_bucket(fs: AbstractFileSystem, url: str) -> Iterator[None]:
    """Explain a missing bucket, which is all that an upload can fail to find."""
    try:
        yield
    except FileNotFoundError:
        if not is_object_store(fs):
            raise
        raise cannot_use(
            url, f"There is no bucket {split(url).host!r}. Correct the name, or create it first."
        ) from None


def rename(fs: AbstractFileSystem, source: str, target: str) -> None:
    """Rename on a disk or on HDFS. `fs.mv` may copy, make folders, or move into the target."""
    (os.replace if is_disk(fs) else fs.replace)(source, target)


def for_each(action: Callable[[str], T], names: Iterable[str]) -> list[T]:
    """Act on many files at once, as each call to a remote store is mostly waiting."""
    with ThreadPoolExecutor(_THREADS) as threads:
        return list(threads.map(action, names))


def entries(fs: AbstractFileSystem, folder: str) -> Tree:
    """Return the details of a folder's entries by name. A missing folder or a file has none."""
    try:
        listing = fs.ls(folder, detail=True)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    return {name: info for info in listing if (name := _below(folder, info))}


def tree(fs: AbstractFileSystem, folder: str) -> Tree:
    """Return the details of all that is below a folder by relative path, without `HIDDEN` ones.

    Unlike `fs.find`, this fails at a folder that may not be listed.
    """
    if not has_folders(fs):
        fs.invalidate_cache()
        found = {_below(folder, info): info for info in fs.find(folder, detail=True).values()}
        return {name: info for name, info in found.items() if name and not is_hidden(name)}
    found = {name: info for name, info in entries(fs, folder).items() if not is_hidden(name)}
    for name, info in list(found.items()):
        if info["type"] == "directory":
            found.update({f"{name}/{n}": each for n, each in tree(fs, info["name"]).items()})
    return found


def file_sizes(found: Tree) -> dict[str, int]:
    return {name: info["size"] for name, info in found.items() if info["type"] != "directory"}


def is_hidden(relative_path: str) -> bool:
    return f"/{HIDDEN}" in f"/{relative_path}"


def _below(folder: str, info: dict[str, Any]) -> str:
    return str(info["name"]).lstrip("/").removeprefix(folder.strip("/")).lstrip("/")
