"""What a write leaves with the scheduler, for the task's next attempt if its worker is lost."""

import hashlib
import json

from distributed import get_worker

from prefect_hetero.placement.context import current_context
from prefect_hetero.run_store.plugin import RunStore


class WriteJournal:
    """The attempts of the running task at one target. Outside a worker's task, it keeps nothing.

    Attributes:
        stages: The staging folder of each attempt.
    """

    def __init__(self, url: str) -> None:
        context = current_context()
        self._context = context if context and not context.flow_client else None
        self._name = f"write-{hashlib.sha256(url.encode()).hexdigest()}"
        self.stages: list[str] = []
        self._committer: str | None = None
        if (context := self._context) and (
            note := context.ask(RunStore.get_note, context.annotation.task, self._name)
        ):
            self.stages, self._committer = json.loads(note)

    @property
    def owns_target(self) -> bool:
        """Whether an attempt on a worker that is now lost had begun to replace the target."""
        return self._committer is not None and self._committer != get_worker().address

    def note_stage(self, path: str) -> None:
        self.stages.append(path)
        self._save()

    def note_commit(self) -> None:
        if self._context:
            self._committer = get_worker().address
            self._save()

    def _save(self) -> None:
        if context := self._context:
            note = json.dumps([self.stages, self._committer]).encode()
            context.ask(RunStore.put_note, context.annotation.task, self._name, note)
