"""The GPU workers that one estimator has to itself."""

import contextvars
import math
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent import futures
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, TypeVar

import dask.array as da
from dask.utils import format_bytes
from distributed import Future

from prefect_hetero.data.devices import arrays_for
from prefect_hetero.dataset import capacity
from prefect_hetero.dataset.memory import memory_of
from prefect_hetero.diagnostics.progress import warn
from prefect_hetero.errors import HeteroError
from prefect_hetero.placement.context import PlacementContext
from prefect_hetero.training.worker_group import (
    Crew,
    check_one_gpu_each,
    leased,
    muster,
    own_worker,
)

T = TypeVar("T")

_POLL_SECONDS = 0.2
_WITH_CARDS = {"cuml": "cuML", "raft_dask": "raft-dask"}
_WITHOUT = {"sklearn": "scikit-learn", "treelite": "Treelite"}


@dataclass(frozen=True)
class Share:
    """An array that lies on one worker."""

    future: Future[Any]
    home: str
    shape: tuple[int, ...]
    dtype: str = "float32"


@dataclass(frozen=True)
class Team:
    """Leased workers, which all have a card or all have none."""

    context: PlacementContext
    crew: Crew
    what: str

    @property
    def has_cards(self) -> bool:
        return any(card for _, card in self.crew.values())

    @property
    def device(self) -> str:
        return "cuda" if self.has_cards else "cpu"

    def submit(self, address: str, function: Callable[..., T], *args: Any) -> Future[T]:
        key = f"{function.__name__.strip('_')}-{uuid.uuid4().hex}"
        future: Future[T] = self.context.client.submit(function, *args, key=key, workers=[address])
        return future

    def gather(self, pending: Any) -> Any:
        return self.watch(lambda: self.context.client.gather(pending))

    def stacked(self, shares: Sequence[Share]) -> da.Array:
        """Return the shares as one array, with a chunk on each worker."""
        meta = arrays_for(self.has_cards).empty((0,) * len(shares[0].shape), shares[0].dtype)
        chunks = [da.from_delayed(share.future, share.shape, meta=meta) for share in shares]
        array: da.Array = da.concatenate(chunks)
        return array

    def check_room(self, sizes: Mapping[str, int]) -> None:
        """Raise unless each GPU has room for its bytes of rows, or each CPU fallback for all."""
        for address, memory in memory_of(self.crew, self.context).items():
            if gpu := self.crew[address][1]:
                # cuML allocates through RMM, so what its pool holds is not lost to it.
                size, room = sizes.get(address, 0), min(gpu.memory or math.inf, memory.rmm_cap)
                limit = "RMM's maximum_pool_size" if room == memory.rmm_cap else "its GPU"
            else:
                size = sum(sizes.values()) * (address in sizes)
                room, limit = memory.host, "its memory limit"
            if (need := capacity.TRAINING_FACTOR * size) > room:
                raise HeteroError(
                    f"Out of memory: the worker {memory.worker} needs about "
                    f"{format_bytes(int(need))} for {self.what}, but {limit} leaves "
                    f"{format_bytes(int(room))}. Give it more, add GPU workers, or use fewer rows "
                    "or features."
                )

    def watch(self, work: Callable[[], T]) -> T:
        """Run blocking work, but give it up if a worker is lost: cuML would wait for ever."""
        outcome: futures.Future[T] = futures.Future()

        def run() -> None:
            try:
                with self.context.client.as_current():
                    outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)

        threading.Thread(target=contextvars.copy_context().run, args=[run], daemon=True).start()
        while not futures.wait([outcome], _POLL_SECONDS).done:
            self._check()
        if error := outcome.exception():
            self._check()
            if capacity.is_out_of_memory(error):
                raise HeteroError(
                    f"Out of memory in {self.what}: {error}. Add GPU workers, or use fewer rows "
                    "or features."
                ) from None
        return outcome.result()

    def _check(self) -> None:
        self.context.check_cancelled()
        alive = {worker.address for worker in self.context.workers()}
        if lost := [worker.name for at, (worker, _) in self.crew.items() if at not in alive]:
            raise HeteroError(
                f"The worker {lost[0]} was lost during {self.what}, which cannot go on without "
                "it. If its log speaks of memory, raise its limit or add GPU workers. With "
                "`retries`, the task starts again on the workers that are there."
            )


@contextmanager
def team(context: PlacementContext, what: str, most: int | None) -> Iterator[Team]:
    """Lease up to `most` workers, once it is known that they have the libraries."""
    with leased(context, most, 1, own_worker(context)) as workers:
        found = Team(context, muster(context, workers), what)
        check_one_gpu_each(found.crew)
        found.watch(lambda: _check_libraries(found))
        if not found.has_cards:
            warn(
                f"These workers have no card, so scikit-learn stands in for cuML in {what}. It "
                "is far slower, and each worker holds all the rows.",
                once=True,
            )
        yield found


def _check_libraries(team: Team) -> None:
    client, needed = team.context.client, _WITH_CARDS if team.has_cards else _WITHOUT
    answers = client.run(_absent, needed, workers=list(team.crew))
    absent = {f"the worker {team.crew[at][0].name}": names for at, names in answers.items()}
    if team.has_cards:
        # cuML has the scheduler unpickle its functions, and make the id of its communicator.
        absent["the scheduler"] = client.run_on_scheduler(_absent, needed)
        absent["the machine that runs this task"] = _absent(needed)
    for where, names in absent.items():
        if names:
            raise HeteroError(
                f"{team.what} needs {' and '.join(names)} on {where}. Run `pip install "
                f"'prefect-hetero[{'cuml' if team.has_cards else 'sklearn'}]'` there."
            )


def _absent(libraries: dict[str, str]) -> list[str]:
    return [name for module, name in libraries.items() if not find_spec(module)]
