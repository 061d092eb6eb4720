"""Optuna's journal in a folder on any store, with one file for each record."""

import json
import re
import uuid
from typing import Any

from optuna.storages.journal import BaseJournalBackend

from prefect_hetero.errors import HeteroError
from prefect_hetero.models.files import Folder
from prefect_hetero.storage.folders import for_each

_NAME = re.compile(r"\d{8}-[0-9a-f]{32}\.jsonl")


class FolderJournal(BaseJournalBackend):
    """Needs no lock and no append, which object stores lack, and a kill leaves no torn record.

    A file's name begins with the number of records that its writer had seen. Two writers do not see
    each other's records, which is harmless as long as they only add finished trials.
    Joined in the order of their names, the files are a journal file of Optuna's.
    """

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._is_read = False
        self._records: list[dict[str, Any]] = []

    def read_logs(self, log_number_from: int) -> list[dict[str, Any]]:
        # What other runs add is read only at the start, so a trial's end costs one write.
        if not self._is_read:
            names = filter(_NAME.fullmatch, self._folder.names())
            self._records += [r for records in for_each(self._read, names) for r in records]
            self._is_read = True
        return self._records[log_number_from:]

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        name = f"{len(self._records):08d}-{uuid.uuid4().hex}.jsonl"
        lines = [json.dumps(log, separators=(",", ":")) + "\n" for log in logs]
        self._folder.write({name: "".join(lines).encode()})
        self._records += map(json.loads, lines)

    def _read(self, name: str) -> list[dict[str, Any]]:
        try:
            return [dict(json.loads(line)) for line in self._folder.read(name).splitlines()]
        except (ValueError, TypeError):
            raise HeteroError(
                f"{name} in {self._folder} is damaged. Restore that file, or delete it to go on "
                "without its trial."
            ) from None
