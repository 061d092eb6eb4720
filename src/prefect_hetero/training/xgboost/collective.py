"""One attempt at training on a set of workers."""

import pickle
import threading
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, cast

from distributed import Future, get_worker
from distributed.comm import get_address_host
from distributed.utils import get_ip
from xgboost.core import XGBoostError
from xgboost.tracker import RabitTracker

from prefect_hetero.dataset import capacity, partitions
from prefect_hetero.dataset.capacity import Load, Memory, Tier
from prefect_hetero.dataset.memory import host_memory, measure
from prefect_hetero.dataset.partitions import Part
from prefect_hetero.dataset.pieces import HeteroDMatrix, Piece
from prefect_hetero.diagnostics.progress import log_notice, warn
from prefect_hetero.placement import confinement
from prefect_hetero.placement.context import PlacementContext
from prefect_hetero.placement.scheduler import PlacementPlugin
from prefect_hetero.run_store.plugin import RunStore
from prefect_hetero.training.worker_group import Crew, check_one_gpu_each, scheduler_address
from prefect_hetero.training.xgboost import rank, supervision
from prefect_hetero.training.xgboost.config import Course
from prefect_hetero.training.xgboost.parameters import outputs_of

# NCCL does not notice a lost peer. It gives up after this share of `silence_seconds`.
_NCCL_TIMEOUT_SHARE = 2 / 3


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
    context: PlacementContext,
    on_progress: Callable[[int, str, int], None],
) -> bytes:
    """Return the last checkpoint. `on_progress` gets the round, its scores and the round saved."""
    if not crew:
        raise supervision.WorkerLost("The GPU workers were lost as training began.")
    # A worker with no rows to train on stays out.
    crew = {at: crew[at] for at, share in assign(matrices[0]._pieces, list(crew)).items() if share}
    shares = [assign(matrix._pieces, list(crew)) for matrix in matrices]
    loads = {at: _load(course, [share[at] for share in shares]) for at in crew}
    inputs = {at: [[_fetch(p, at, context) for p in s[at]] for s in shares] for at in crew}
    on_gpus, memory = course.params["device"] == "cuda", host_memory(crew)
    timeout = max(round(_NCCL_TIMEOUT_SHARE * context.ask(PlacementPlugin.silence)), 1)
    if on_gpus:
        check_one_gpu_each(crew)
        supervision.await_earlier_ranks(crew, context)
        # This also brings the rows, so that no rank times out while another waits for its own.
        memory = _measure(inputs, crew, context)
    tier = _choose_tier(course, matrices, [(loads[at], memory[at]) for at in crew])

    hosts, note = Counter(map(get_address_host, crew)), uuid.uuid4().hex
    with _tracker(len(crew), context) as tracker:
        communicator = tracker and tracker | ({"dmlc_timeout": timeout} if on_gpus else {})
        futures: dict[str, Future[Any]] = {}
        try:
            for number, at in enumerate(crew):
                batch = rank.GPU_BATCH_BYTES if on_gpus else rank.CPU_BATCH_BYTES
                settings = rank.Rank(
                    number=number,
                    count=len(crew),
                    on_host=hosts[get_address_host(at)],
                    communicator=communicator,
                    tier=tier,
                    batch_bytes=int(min(batch, memory[at].rmm_cap / 8)),
                    page_bytes=capacity.page_bytes(loads[at], memory[at]),
                    note=note,
                )
                futures[at] = context.client.submit(
                    rank.train_rank,
                    course,
                    settings,
                    inputs[at],
                    key=f"train_xgboost_rank-{uuid.uuid4().hex}",
                    workers=[at],
                )
            for pending in supervision.until_finished(futures, crew, context):
                failure = context.ask(RunStore.get_note, context.annotation.task, note)
                if failure or any(map(supervision.has_failed, pending)):
                    error, address = supervision.blame(futures, note, crew, context)
                    if capacity.is_out_of_memory(error):
                        raise capacity.out_of_memory(loads[address], memory[address]) from error
                    raise supervision.explain(error, timeout if on_gpus else None)
                if news := context.ask(
                    RunStore.get_note, context.annotation.task, course.progress_note
                ):
                    on_progress(*pickle.loads(news))
            return cast(bytes, futures[next(iter(crew))].result())
        finally:
            confinement.release(futures.values())


def _load(course: Course, shares: Sequence[Sequence[Piece]]) -> Load:
    train, *others = (sum(piece.rows for piece in share) for share in shares)
    unbinned = 0 if course.bins_validation else sum(others)
    unbinned += 0 if rank.is_binned(course.params) else train
    features, max_bin = len(course.feature_names), int(course.params.get("max_bin", 256))
    return Load(train + sum(others), features, outputs_of(course.params), max_bin, unbinned)


def _fetch(piece: Piece, address: str, context: PlacementContext) -> Future[Part]:
    """Dask would put rows from another GPU straight onto this one, which may lack the room."""
    if piece.home == address or piece.tier is not Tier.GPU:
        return piece.future
    where = {"workers": [piece.home], "allow_other_workers": True}
    future: Future[Part] = context.client.submit(
        partitions.on_host, piece.future, pure=False, **where
    )
    return future


def _measure(
    inputs: Mapping[str, list[list[Future[Part]]]], crew: Crew, context: PlacementContext
) -> dict[str, Memory]:
    futures = {
        at: context.client.submit(
            measure, [part for share in shares for part in share], pure=False, workers=[at]
        )
        for at, shares in inputs.items()
    }
    for pending in supervision.until_finished(futures, crew, context):
        context.client.gather(list(filter(supervision.has_failed, pending)))
    return {at: future.result() for at, future in futures.items()}


def _choose_tier(
    course: Course, matrices: Sequence[HeteroDMatrix], shares: Iterable[tuple[Load, Memory]]
) -> Tier:
    external = any(matrix._external for matrix in matrices) or matrices[0]._external
    choice = capacity.choose_for_all(shares, external if rank.is_binned(course.params) else False)
    if choice.tier is Tier.EXTERNAL:
        say = log_notice if external else warn
        say(f"Training uses external memory, which is slower: {choice.reason}.")
    elif choice.tier is Tier.GPU:
        log_notice(f"Training keeps the rows in GPU memory: {choice.reason}.")
    elif choice.tier is Tier.STREAMED:
        log_notice(
            f"Training streams the rows from the host, and bins them on the GPU: {choice.reason}."
        )
    else:
        log_notice(f"Training keeps the rows in host memory: {choice.reason}.")
    return choice.tier


@contextmanager
def _tracker(ranks: int, context: PlacementContext) -> Iterator[dict[str, Any] | None]:
    """Run the meeting point of XGBoost's ranks, on the address by which Dask reaches us."""
    if ranks == 1:
        yield None
        return
    host = (
        get_ip(get_address_host(scheduler_address(context)))
        if context.flow_client
        else get_worker().ip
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
