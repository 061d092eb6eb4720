"""Small files in any store, written whole or not at all."""

import os
import uuid
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from prefect_hetero.errors import HeteroError
from prefect_hetero.placement.context import current_context
from prefect_hetero.storage.failures import tidy_after_failure
from prefect_hetero.storage.stores import Store, explained, is_local, redact


class Folder:
    """A folder or URL. A relative path is taken from the flow's folder. Safe in a task graph."""

    def __init__(self, url: str | os.PathLike[str], storage: Any = None) -> None:
        self.url = os.fspath(url)
        if is_local(self.url) and "://" not in self.url:
            context = current_context()
            self.url = os.path.join(
                context.folder if context else os.getcwd(), os.path.expanduser(url)
            )
        self.store = storage if isinstance(storage, Store) else Store(storage)

    def __str__(self) -> str:
        return redact(self.url)

    def names(self) -> list[str]:
        fs, path = self.store.open(self.url)
        with suppress(FileNotFoundError), explained(self.url):
            return sorted(name.rpartition("/")[2] for name in fs.ls(path, detail=False))
        return []

    def read(self, name: str = "") -> bytes:
        """Read a file in the folder or, with no name, the file that the URL itself names."""
        fs, path = self.store.open(self.url)
        with explained(self.url):
            return bytes(fs.cat_file(f"{path.rstrip('/')}/{name}" if name else path))

    def write(self, files: Mapping[str, bytes]) -> None:
        """Replace files. None takes its name until all are written out."""
        fs, path = self.store.open(self.url)
        path = path.rstrip("/")
        drafts = {name: f"{path}/.{name}.{uuid.uuid4().hex}.tmp" for name in files}
        try:
            with explained(self.url):
                fs.makedirs(path, exist_ok=True)
                for name, content in files.items():
                    fs.pipe_file(drafts[name], content)
                for name in files:
                    fs.mv(drafts[name], f"{path}/{name}")
                    del drafts[name]
        except OSError as error:
            raise HeteroError(
                f"Could not write to {self} ({error.strerror or type(error).__name__}). "
                "It must be a folder with room, which this user may write to."
            ) from None
        finally:
            for draft in drafts.values():
                tidy_after_failure(self.url, partial(fs.rm_file, draft))

    def remove(self, names: list[str]) -> None:
        fs, path = self.store.open(self.url)
        for name in names:
            with suppress(FileNotFoundError), explained(self.url):
                fs.rm_file(f"{path.rstrip('/')}/{name}")
