"""Keeps a training's checkpoints: always in the cluster, and in a folder if one is given."""

from collections.abc import Callable
from typing import Any

from distributed import Future

from prefect_hetero.models.files import Folder
from prefect_hetero.placement.context import PlacementContext
from prefect_hetero.placement.pools import CPU_POOL
from prefect_hetero.run_store.plugin import RunStore
from prefect_hetero.training.xgboost import checkpoints
from prefect_hetero.training.xgboost.checkpoints import Checkpoint
from prefect_hetero.training.xgboost.config import Course


class Keeper:
    """The folder is reached through a CPU worker, so GPU workers need no credentials."""

    def __init__(self, course: Course, folder: Folder | None, context: PlacementContext) -> None:
        self._course, self._folder, self._context = course, folder, context
        self._writing: Future[None] | None = None
        self._written = 0

    def discard_earlier(self) -> None:
        """Remove another run's checkpoints. An earlier attempt of this task keeps its own."""
        if self._folder and not self._in_cluster():
            self._on_cpu(checkpoints.clear).result()

    def latest(self) -> Checkpoint | None:
        raw = self._in_cluster()
        if not raw and self._folder:
            raw = self._on_cpu(checkpoints.read_latest).result()
        if not raw:
            return None
        checkpoint = Checkpoint.from_bytes(raw, self._course.rounds)
        checkpoint.check_origin(self._course.origin, str(self._folder))
        return checkpoint

    def store(self, saved_round: int) -> None:
        """Copy the cluster's checkpoint to the folder, unless the last copy is still under way."""
        if (
            self._folder
            and saved_round > self._written
            and (not self._writing or self._writing.done())
        ):
            self._write(self._in_cluster())

    def finish(self, raw: bytes | None) -> None:
        if self._folder:
            self._write(raw)
            self._wait()
        for note in (self._course.note, self._course.progress_note):
            self._context.ask(RunStore.put_note, self._context.annotation.task, note, b"")

    def _write(self, raw: bytes | None) -> None:
        self._wait()
        if raw:
            self._written = Checkpoint.from_bytes(raw).rounds
            self._writing = self._on_cpu(checkpoints.write, raw, self._written)

    def _wait(self) -> None:
        if self._writing:
            self._writing.result()

    def _in_cluster(self) -> bytes | None:
        return self._context.ask(
            RunStore.get_note, self._context.annotation.task, self._course.note
        )

    def _on_cpu(self, function: Callable[..., Any], *args: Any) -> Future[Any]:
        with self._context.using(CPU_POOL).entered():
            return self._context.client.submit(function, self._folder, *args, pure=False)
