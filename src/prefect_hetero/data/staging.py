"""Stages a write, so that earlier output is replaced only by complete output.

Files are first written to a hidden staging folder. Where a rename is atomic, that folder is next
to the target and is renamed to it. Elsewhere it is inside the target, and the files are replaced
one by one while a marker file stops `read_data` from reading the folder.
"""

import os
import posixpath
import uuid
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from prefect_hetero.data.listing import INCOMPLETE
from prefect_hetero.data.write_journal import WriteJournal
from prefect_hetero.errors import HeteroError
from prefect_hetero.storage.failures import on_this_worker, tidy_after_failure
from prefect_hetero.storage.stores import Store, explained, is_local, redact
from prefect_hetero.utils.urls import WEB, protocol_of

SUCCESS = "_SUCCESS"
_STAGING_PREFIX = ".hetero-writing-"
_STARTED = "_STARTED"
_REPLACED = "-replaced"
_THREADS = 16


@dataclass(frozen=True)
class StagingFolder:
    """The hidden folder of one write."""

    url: str
    store: Store

    @contextmanager
    def open(self, name: str, mode: str) -> Iterator[Any]:
        fs, path = self.store.open(self.url)
        with explained(self.url):
            if "w" in mode and _has_folders(self.url):
                if not fs.exists(f"{path}/{_STARTED}"):
                    raise HeteroError(
                        f"The output folder {redact(posixpath.dirname(self.url))} is not shared: "
                        f"what was begun there cannot be seen{on_this_worker()}. Write to storage "
                        "that all CPU workers share."
                    )
                fs.makedirs(posixpath.dirname(f"{path}/{name}"), exist_ok=True)
            with fs.open(f"{path}/{name}", mode) as file:
                yield file


class StagedWrite:
    """One write to a file or a folder. Leaving the context removes whatever was not committed."""

    def __init__(self, url: str, store: Store, *, is_file: bool, overwrite: bool) -> None:
        if protocol_of(url) in WEB:
            raise HeteroError(
                f"Cannot write to {redact(url)}. Use a path, hdfs://, s3:// or gs://."
            )
        self.url = os.path.realpath(url) if is_local(url) else url.rstrip("/")
        self._journal = WriteJournal(self.url)
        self.is_file, self.overwrite = is_file, overwrite or self._journal.owns_target
        self.fs, self.path = store.open(self.url)
        with explained(self.url):
            self._check_target()
            self.by_rename = _has_folders(self.url) and (is_file or self._can_be_renamed())
        parent = posixpath.dirname(self.url) if self.by_rename or is_file else self.url
        self.stage = StagingFolder(
            f"{parent.rstrip('/')}/{_STAGING_PREFIX}{uuid.uuid4().hex}", store
        )
        self.staged = store.open(self.stage.url)[1]

    def __enter__(self) -> "StagedWrite":
        self._journal.note_stage(self.staged)
        with explained(self.url):
            if _has_folders(self.url):
                try:
                    self.fs.makedirs(self.staged, exist_ok=True)
                except (NotADirectoryError, FileExistsError):
                    raise HeteroError(
                        f"Cannot write to {redact(self.url)}, as part of that path is a file."
                    ) from None
            self.fs.pipe_file(f"{self.staged}/{_STARTED}", b"")
        return self

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        stages = self._journal.stages
        if failure:
            tidy_after_failure(self.url, lambda: self._discard(stages))
        else:
            # An attempt that was killed between its two renames has left the old output too.
            self._discard([*stages, *(f"{stage}{_REPLACED}" for stage in stages[:-1])])

    def _discard(self, folders: Collection[str]) -> None:
        # Leftovers are hidden, and a failure to remove them must not mask the write's own outcome.
        for folder in folders:
            with suppress(Exception):
                self.fs.invalidate_cache()
                self.fs.rm(folder, recursive=True)

    def commit(self, names: Collection[str]) -> None:
        """Replace the target with these files from the staging folder."""
        with explained(self.url):
            self._check_target()
            staged = self._files(self.staged)
            if missing := set(names) - staged:
                raise HeteroError(
                    f"{min(missing)} was written for {redact(self.url)}, but is gone. Nothing "
                    "was replaced. Write again."
                )
            self._journal.note_commit()
            if self.is_file:
                self._commit_file(f"{self.staged}/{next(iter(names))}")
            elif self.by_rename:
                # A task that ran twice may have left files that its last run did not write.
                self._remove(self.staged, staged - set(names))
                for folder in {name.split("/")[0] for name in staged if name[0] == "."}:
                    with suppress(FileNotFoundError):
                        self.fs.rm(f"{self.staged}/{folder}", recursive=True)
                self.fs.pipe_file(f"{self.staged}/{SUCCESS}", b"")
                self._swap(self.staged)
            else:
                self._swap_files(names)

    def _check_target(self) -> None:
        self.fs.invalidate_cache()
        if not (self.fs.isfile(self.path) or self._existing_files()):
            return
        if not self.overwrite:
            raise HeteroError(
                f"{redact(self.url)} exists already. Pass overwrite=True to replace it, or "
                "choose another path."
            )

    def _existing_files(self) -> set[str]:
        return {name for name in self._files(self.path) if not name.startswith(_STAGING_PREFIX)}

    def _files(self, folder: str) -> set[str]:
        if not self.fs.isdir(folder):
            return set()
        return {name.removeprefix(folder).lstrip("/") for name in self.fs.find(folder)} - {""}

    def _can_be_renamed(self) -> bool:
        if not self.fs.isdir(self.path):
            return True
        if not is_local(self.url):
            # A user often may write to their own folder, but not to its parent.
            return self.fs.exists(f"{self.path}/{SUCCESS}") and self._can_write_beside()
        return not os.path.ismount(self.path) and os.access(os.path.dirname(self.path), os.W_OK)

    def _can_write_beside(self) -> bool:
        probe = posixpath.join(posixpath.dirname(self.path), f"{_STAGING_PREFIX}{uuid.uuid4().hex}")
        try:
            self.fs.makedirs(probe)
        except (OSError, HeteroError):
            return False
        self.fs.rm(probe, recursive=True)
        return True

    def _commit_file(self, staged: str) -> None:
        if is_local(self.url) and not os.path.isdir(self.path):
            os.replace(staged, self.path)
        elif self.by_rename:
            self._swap(staged)
        else:
            existing = self._existing_files()
            self.fs.cp_file(staged, self.path)
            self._remove(self.path, existing)

    def _swap(self, staged: str) -> None:
        if not self.fs.exists(self.path):
            self._rename(staged, self.path)
            return
        backup = f"{self.staged}{_REPLACED}"
        self._rename(self.path, backup)
        try:
            self._rename(staged, self.path)
        except BaseException:
            self._rename(backup, self.path)
            raise
        with suppress(OSError):
            self.fs.rm(backup, recursive=True)

    def _swap_files(self, names: Collection[str]) -> None:
        existing = self._existing_files() - {INCOMPLETE}
        if self.fs.isfile(self.path):
            self.fs.rm_file(self.path)
        self.fs.pipe_file(f"{self.path}/{INCOMPLETE}", b"")
        self._remove(self.path, existing & {SUCCESS})
        # The old files are removed first, so that no reader, ours or not, sees a row twice.
        self._remove(self.path, existing - {SUCCESS})
        old, new = ([f"{top}/{name}" for name in names] for top in (self.staged, self.path))
        if _has_folders(self.url):
            for source, target in zip(old, new, strict=True):
                self.fs.makedirs(posixpath.dirname(target), exist_ok=True)
                self._rename(source, target)
        else:
            with ThreadPoolExecutor(_THREADS) as threads:
                list(threads.map(self.fs.cp_file, old, new))
        self.fs.pipe_file(f"{self.path}/{SUCCESS}", b"")
        self.fs.rm_file(f"{self.path}/{INCOMPLETE}")

    def _rename(self, source: str, target: str) -> None:
        # fsspec would move a local folder into the target, if another writer has just made one.
        (os.rename if is_local(self.url) else self.fs.mv)(source, target)

    def _remove(self, folder: str, names: Collection[str]) -> None:
        # `rm` would take a name with brackets for a pattern.
        with ThreadPoolExecutor(_THREADS) as threads:
            list(threads.map(self.fs.rm_file, [f"{folder}/{name}" for name in names]))


def _has_folders(url: str) -> bool:
    return is_local(url) or protocol_of(url) in ("hdfs", "viewfs")
