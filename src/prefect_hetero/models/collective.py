"""One attempt at training on a set of workers."""

import pickle
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, cast

from distributed import Future, get_worker, wait
from distributed.comm import get_address_host
from distributed.utils import get_ip
from xgboost.core import XGBoostError
from xgboost.tracker import RabitTracker

from prefect_hetero.clusters.survey import run_on_workers
from prefect_hetero.errors import HeteroError
from prefect_hetero.models import capacity, parts, rank
from prefect_hetero.models.capacity import Load, Memory, Tier
from prefect_hetero.models.course import Course
from prefect_hetero.models.crew import Crew, check_one_gpu_each, pause, scheduler_address
from prefect_hetero.models.memory import host_memory, measure
from prefect_hetero.models.parameters import first_line, outputs_of
from prefect_hetero.models.parts import Part
from prefect_hetero.models.pieces import HeteroDMatrix, Piece
from prefect_hetero.placement import confinement
from prefect_hetero.placement.scheduler import Coordinator
from prefect_hetero.placement.scope import Scope
from prefect_hetero.placement.telling import tell, warn

# A dead worker shows first as its peers' broken connections, and only then to the scheduler.
_VERDICT_POLLS = 20
# NCCL does not notice a lost peer. It gives up after this share of `silence_seconds`.
_NCCL_TIMEOUT_SHARE = 2 / 3


class WorkerLost(HeteroError):
    """A worker left in the middle of a training."""

    remedy = "If the worker's log speaks of memory, raise its limit or add GPU workers."


class Stalled(WorkerLost):
    """The ranks gave up waiting for each other, though none was lost."""

    remedy = "If a step of it can take that long on one worker, raise silence_seconds."


def assign(pieces: Sequence[Piece], workers: Sequence[str]) -> dict[str, list[Piece]]:
    """Leave each piece where it lies, if that is one of the workers; deal out the others."""
    shares = {worker: [p for p in pieces if p.home == worker] for worker in workers}
    for piece in sorted((p for p in pieces if p.home not in shares), key=lambda p: -p.rows):
        min(shares.values(), key=lambda share: sum(p.rows for p in share)).append(piece)
    return shares


def train_together(
    course: Course,
    matrices: Sequence[HeteroDMatrix],
    crew: Crew,
    scope: Scope,
    on_progress: Callable[[int, str, int], None],
) -> bytes:
    """Return the last checkpoint. `on_progress` gets the round, its scores and the round saved."""
    if not crew:
        raise WorkerLost("The GPU workers were lost as training began.")
    # A worker with no rows to train on stays out.
    crew = {at: crew[at] for at, share in assign(matrices[0]._pieces, list(crew)).items() if share}
    shares = [assign(matrix._pieces, list(crew)) for matrix in matrices]
    loads = {at: _load(course, [share[at] for share in shares]) for at in crew}
    inputs = {at: [[_fetch(p, at, crew, scope) for p in s[at]] for s in shares] for at in crew}
    on_gpus, memory = course.params["device"] == "cuda", host_memory(crew)
    timeout = max(round(_NCCL_TIMEOUT_SHARE * scope.ask(Coordinator.silence)), 1)
    if on_gpus:
        check_one_gpu_each(crew)
        _await_earlier_ranks(crew, scope)
        # This also brings the rows, so that no rank times out while another waits for its own.
        memory = _measure(inputs, crew, scope)
    tier = _choose_tier(course, matrices, [(loads[at], memory[at]) for at in crew])

    hosts, failure_note = Counter(map(get_address_host, crew)), uuid.uuid4().hex
    with _tracker(len(crew), scope) as tracker:
        communicator = tracker and tracker | ({"dmlc_timeout": timeout} if on_gpus else {})
        futures: dict[str, Future[Any]] = {}
        try:
            for number, at in enumerate(crew):
                batch = rank.GPU_BATCH_BYTES if on_gpus else rank.CPU_BATCH_BYTES
                batch = int(min(batch, memory[at].rmm_cap / 8))
                on_host = hosts[get_address_host(at)]
                futures[at] = scope.client.submit(
                    rank.train_rank,
                    course,
                    rank.Rank(number, communicator, tier, batch, on_host, failure_note),
                    inputs[at],
                    key=f"train_xgboost_rank-{uuid.uuid4().hex}",
                    workers=[at],
                )
            for pending in _until_finished(futures, crew, scope):
                failure = scope.ask(Coordinator.get_note, scope.label.task, failure_note)
                if failure or any(map(_has_failed, pending)):
                    error, address = _blame(futures, failure_note, crew, scope)
                    if capacity.is_out_of_memory(error):
                        raise capacity.out_of_memory(loads[address], memory[address]) from error
                    raise _explain(error, timeout if on_gpus else None)
                if note := scope.ask(Coordinator.get_note, scope.label.task, course.progress_note):
                    on_progress(*pickle.loads(note))
            return cast(bytes, futures[next(iter(crew))].result())
        finally:
            confinement.release(futures.values())


def _load(course: Course, shares: Sequence[Sequence[Piece]]) -> Load:
    train, *others = (sum(piece.rows for piece in share) for share in shares)
    unbinned = train * (not rank.is_binned(course.params)) + sum(others) * (
        not course.bins_validation
    )
    features, max_bin = len(course.feature_names), int(course.params.get("max_bin", 256))
    return Load(train + sum(others), features, outputs_of(course.params), max_bin, unbinned)


def _fetch(piece: Piece, address: str, crew: Crew, scope: Scope) -> Future[Part]:
    """Dask would put rows from another GPU straight onto this one, which may lack the room."""
    if piece.home == address or piece.on_disk or not crew[address][1]:
        return piece.future
    where = {"workers": [piece.home], "allow_other_workers": True}
    future: Future[Part] = scope.client.submit(parts.on_host, piece.future, pure=False, **where)
    return future


def _measure(
    inputs: Mapping[str, list[list[Future[Part]]]], crew: Crew, scope: Scope
) -> dict[str, Memory]:
    futures = {
        at: scope.client.submit(
            measure, [part for share in shares for part in share], pure=False, workers=[at]
        )
        for at, shares in inputs.items()
    }
    for pending in _until_finished(futures, crew, scope):
        scope.client.gather(list(filter(_has_failed, pending)))
    return {at: future.result() for at, future in futures.items()}


def _choose_tier(
    course: Course, matrices: Sequence[HeteroDMatrix], shares: Iterable[tuple[Load, Memory]]
) -> Tier:
    external = any(matrix._external for matrix in matrices) or matrices[0]._external
    choice = capacity.choose_for_all(shares, external if rank.is_binned(course.params) else False)
    if choice.tier is Tier.EXTERNAL:
        say = tell if external else warn
        say(f"Training uses external memory, which is slower: {choice.reason}.")
    elif choice.tier is Tier.GPU:
        tell(f"Training keeps the rows in GPU memory: {choice.reason}.")
    elif course.params["device"] == "cuda":
        tell(f"Training streams the rows from the host, and bins them on the GPU: {choice.reason}.")
    else:
        tell(f"Training keeps the rows in host memory: {choice.reason}.")
    return choice.tier


def _await_earlier_ranks(crew: Crew, scope: Scope) -> None:
    """A rank whose peer was lost holds its GPU until NCCL times out, and may hang even then."""
    silence = scope.ask(Coordinator.silence)
    deadline, told = time.monotonic() + silence, False
    while True:
        answers = run_on_workers(scope.client, rank.is_training, workers=list(crew))
        if not (stuck := [address for address, is_training in answers.items() if is_training]):
            return
        names = ", ".join(crew[address][0].name for address in stuck)
        if time.monotonic() > deadline:
            break
        if not told:
            tell(f"Training waits up to {silence:g} s for an earlier attempt to end on {names}.")
        told = True
        pause(scope)
    found = f"An earlier attempt at training has held the GPU of {names} for over {silence:g} s"
    known = scope.client.scheduler_info(n_workers=-1)["workers"]
    if not all(known[address]["nanny"] for address in stuck if address in known):
        raise HeteroError(f"{found}, and no nanny is there to end it. Restart that worker.")
    warn(f"{found}, so that worker is restarted.")
    scope.client.restart_workers(stuck, raise_for_error=False)
    raise WorkerLost(f"The worker {names} was restarted.")


def _until_finished(
    futures: Mapping[str, Future[Any]], crew: Crew, scope: Scope
) -> Iterator[list[Future[Any]]]:
    """Give the unfinished futures a few times a second. Raise if a worker is lost meanwhile."""
    while pending := [future for future in futures.values() if future.status != "finished"]:
        scope.check_cancelled()
        _check_alive(crew, scope)
        yield pending
        with suppress(TimeoutError):
            wait(pending, timeout=0.2)


def _has_failed(future: Future[Any]) -> bool:
    return future.done() and future.status != "finished"


def _check_alive(crew: Crew, scope: Scope) -> None:
    alive = {worker.address for worker in scope.workers()}
    if lost := [worker.name for address, (worker, _) in crew.items() if address not in alive]:
        raise WorkerLost(f"The worker {lost[0]} was lost during training.")


def _blame(
    futures: Mapping[str, Future[Any]], failure_note: str, crew: Crew, scope: Scope
) -> tuple[BaseException, str]:
    """Find the cause among the ranks' errors, most of which only report that a peer is gone."""
    for _ in range(_VERDICT_POLLS):
        _check_alive(crew, scope)
        errors = [(f.exception(), at) for at, f in futures.items() if f.status == "error"]
        if causes := [(error, at) for error, at in errors if not rank.is_peers_fault(error)]:
            return causes[0]
        pause(scope)
    if note := scope.ask(Coordinator.get_note, scope.label.task, failure_note):
        number, text = pickle.loads(note)
        address = list(crew)[number]
        return HeteroError(f"Training failed on {crew[address][0].name}. {text}"), address
    return errors[0] if errors else (HeteroError("Training broke off: it was cancelled."), "")


def _explain(error: BaseException, timeout: int | None) -> BaseException:
    if not isinstance(error, XGBoostError):
        return error
    if not rank.is_peers_fault(error):
        return HeteroError(f"XGBoost stopped: {first_line(error)}")
    if timeout and "timeout" in str(error).partition("Stack trace:")[0].lower():
        return Stalled(f"The GPU workers waited over {timeout} s for each other.")
    return HeteroError(
        f"Training broke off: {first_line(error)}. The GPU workers must be able to reach each "
        "other on any port; `prefect-hetero doctor` shows their interfaces."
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
