"""One attempt at training on a set of workers."""

import pickle
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, cast

from distributed import Future, get_worker, wait
from distributed.comm import get_address_host
from distributed.utils import get_ip
from xgboost.core import XGBoostError
from xgboost.tracker import RabitTracker

from prefect_hetero.errors import HeteroError
from prefect_hetero.models import capacity
from prefect_hetero.models.course import Course
from prefect_hetero.models.crew import Crew, pause, scheduler_address
from prefect_hetero.models.parameters import first_line
from prefect_hetero.models.pieces import Piece
from prefect_hetero.models.rank import train_rank
from prefect_hetero.placement import confinement
from prefect_hetero.placement.scheduler import Coordinator
from prefect_hetero.placement.scope import Scope

# A dead worker shows first as its peers' broken connections, and only then to the scheduler.
_VERDICT_POLLS = 20
_NETWORK_WORDS = ("collective", "socket", "allreduce", "broken pipe", "connection", "nccl")


class WorkerLost(HeteroError):
    """A worker left in the middle of a training."""


def assign(pieces: Sequence[Piece], workers: Sequence[str]) -> dict[str, list[Piece]]:
    """Leave each piece where it lies, if that is one of the workers; deal out the others."""
    shares = {worker: [p for p in pieces if p.home == worker] for worker in workers}
    for piece in sorted((p for p in pieces if p.home not in shares), key=lambda p: -p.rows):
        min(shares.values(), key=lambda share: sum(p.rows for p in share)).append(piece)
    return shares


def train_together(
    course: Course,
    matrices: Sequence[Sequence[Piece]],
    crew: Crew,
    scope: Scope,
    on_progress: Callable[[int, str, int], None],
) -> bytes:
    """Return the last checkpoint. `on_progress` gets the round, its scores and the round saved."""
    if not crew:
        raise WorkerLost("The GPU workers were lost as training began.")
    # A worker with no rows to train on stays out.
    ranks = [address for address, share in assign(matrices[0], list(crew)).items() if share]
    shares = [assign(pieces, ranks) for pieces in matrices]
    row_bytes = 4 * (len(course.feature_names) + 1)
    held = {at: [piece for share in shares for piece in share[at]] for at in ranks}
    sizes = {at: row_bytes * sum(piece.rows for piece in held[at]) for at in ranks}
    external = any(piece.on_disk for pieces in matrices for piece in pieces)
    if not external:
        capacity.check_room(sizes, crew)

    with _tracker(len(ranks), scope) as tracker:
        futures = {
            address: scope.client.submit(
                train_rank,
                course,
                rank,
                tracker,
                [[piece.future for piece in share[address]] for share in shares],
                external,
                key=f"train_xgboost_rank-{uuid.uuid4().hex}",
                workers=[address],
            )
            for rank, address in enumerate(ranks)
        }
        try:
            while pending := [f for f in futures.values() if f.status != "finished"]:
                scope.check_cancelled()
                _check_alive(ranks, crew, scope)
                if any(future.done() and future.status != "finished" for future in pending):
                    raise _blame(futures, sizes, crew, scope)
                if note := scope.ask(Coordinator.get_note, scope.label.task, course.progress_note):
                    on_progress(*pickle.loads(note))
                with suppress(TimeoutError):
                    wait(pending, timeout=0.2)
            return cast(bytes, futures[ranks[0]].result())
        finally:
            confinement.release(futures.values())


def _check_alive(ranks: Sequence[str], crew: Crew, scope: Scope) -> None:
    alive = {worker.address for worker in scope.workers()}
    if lost := [crew[address][0].name for address in ranks if address not in alive]:
        raise WorkerLost(f"The worker {lost[0]} was lost during training.")


def _blame(
    futures: dict[str, Future[Any]], sizes: dict[str, int], crew: Crew, scope: Scope
) -> BaseException:
    """Find the cause among the ranks' errors, most of which only report that a peer is gone."""
    for _ in range(_VERDICT_POLLS):
        _check_alive(list(futures), crew, scope)
        errors = {at: f.exception() for at, f in futures.items() if f.status == "error"}
        for address, error in errors.items():
            if capacity.is_out_of_memory(error):
                return capacity.out_of_memory(sizes[address], *crew[address])
            if not isinstance(error, XGBoostError):
                return error  # type: ignore[no-any-return]
        for error in errors.values():
            message = str(error).partition("Stack trace:")[0].lower()
            if not any(word in message for word in _NETWORK_WORDS):
                return HeteroError(f"XGBoost stopped: {first_line(error)}")
        pause(scope)
    reasons = "; ".join(first_line(error) for error in errors.values()) or "it was cancelled"
    return HeteroError(
        f"Training broke off: {reasons}. The GPU workers must be able to reach each other on any "
        "port; `prefect-hetero doctor` shows their interfaces."
    )


@contextmanager
def _tracker(ranks: int, scope: Scope) -> Iterator[dict[str, Any] | None]:
    """Run the meeting point of XGBoost's ranks, on the address by which Dask reaches us."""
    if ranks == 1:
        yield None
        return
    host = (
        get_ip(get_address_host(scheduler_address(scope))) if scope.flow_client else get_worker().ip
    )
    tracker = RabitTracker(n_workers=ranks, host_ip=host, sortby="task")
    tracker.start()
    try:
        # It listens already. Retries would only keep a rank that outlives it busy for a while.
        yield dict(tracker.worker_args()) | {"dmlc_retry": 1}
    finally:
        # Freeing it wakes ranks that still wait for a lost peer, but may itself take a while.
        threading.Thread(target=_free, args=[tracker], daemon=True).start()


def _free(tracker: RabitTracker) -> None:
    with suppress(XGBoostError):
        tracker.free()
