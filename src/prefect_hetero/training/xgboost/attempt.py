"""One attempt at training on a worker group: starts the ranks and supervises them."""

import logging
import os
import pickle
import threading
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, cast

from distributed import Future, get_worker
from distributed.comm import get_address_host
from distributed.utils import get_ip
from xgboost.core import XGBoostError
from xgboost.tracker import RabitTracker

from prefect_hetero.dataset import capacity
from prefect_hetero.dataset.capacity import Memory, Tier, Workload
from prefect_hetero.dataset.dataset import Dataset, PartitionRef, count_rows
from prefect_hetero.dataset.partitions import Partition, to_host
from prefect_hetero.diagnostics.progress import log_notice, warn
from prefect_hetero.diagnostics.waits import ask_workers
from prefect_hetero.errors import HeteroError
from prefect_hetero.models.history import History
from prefect_hetero.placement import confinement
from prefect_hetero.placement.context import PlacementContext
from prefect_hetero.placement.scheduler import PlacementPlugin
from prefect_hetero.run_store.plugin import RunStore
from prefect_hetero.run_store.records import Notice
from prefect_hetero.training.worker_group import (
    WorkerGroup,
    WorkerLost,
    has_failed,
    measure_memory,
    own_worker,
    scheduler_address,
)
from prefect_hetero.training.xgboost import rank
from prefect_hetero.training.xgboost.binning import CPU_BATCH_BYTES, GPU_BATCH_BYTES
from prefect_hetero.training.xgboost.checkpoints import Checkpoint
from prefect_hetero.training.xgboost.config import RankConfig, RoundReport, TrainConfig
from prefect_hetero.training.xgboost.failures import explain, is_peer_failure
from prefect_hetero.training.xgboost.parameters import (
    choose_device,
    is_binned,
    max_bin_of,
    needs_one_worker,
    outputs_of,
)
from prefect_hetero.utils.waiting import wait_until

# NCCL does not notice a lost peer. It gives up after this fraction of `silence_seconds`.
_NCCL_TIMEOUT_FRACTION = 2 / 3
# A dead worker's peers report broken connections before the scheduler knows of its death. This
# counts polls and not seconds, so that a slow scheduler gets more time.
_ROOT_CAUSE_POLLS, _POLL_SECONDS = 20, 0.1

# Each worker's partitions of each dataset, by its address.
Inputs = Mapping[str, list[list[Future[Partition]]]]


def train_on_group(
    config: TrainConfig,
    datasets: Sequence[Dataset],
    group: WorkerGroup,
    watch: Callable[[History], bool] | None = None,
    progress: Callable[[int], None] | None = None,
) -> Checkpoint:
    """Run one of a task's many trainings, which neither makes checkpoints nor logs its progress.

    Args:
        watch: Is given the history so far, a few times a second and at the end. If it returns
            True, the training stops within a few rounds.
        progress: Is given the number of finished rounds, a few times a second.
    """
    context, task = group.context, group.context.annotation.task
    config = replace(config, checkpoint_key=uuid.uuid4().hex, is_watched=watch is not None)
    if needs_one_worker(config.params):
        group = group.subset(group.addresses[:1])

    def follow(report: RoundReport) -> None:
        if progress:
            progress(report.rounds)
        if watch and watch(report.history):
            context.ask(RunStore.put_note, task, config.stop_key, b"stop")

    try:
        raw, _ = run_attempt(config, datasets, group, None, follow, is_quiet=True)
    finally:
        with suppress(HeteroError):
            context.ask(RunStore.drop_notes, task, config.notes)
    final = Checkpoint.from_bytes(raw)
    if watch:
        watch(final.history)
    return final


def run_attempt(
    config: TrainConfig,
    datasets: Sequence[Dataset],
    group: WorkerGroup,
    start: Checkpoint | None,
    follow: Callable[[RoundReport], None],
    is_quiet: bool = False,
) -> tuple[bytes, Inputs]:
    """Train on the first dataset. Return the final checkpoint, and the rows that each rank had."""
    if not group:
        raise WorkerLost("The GPU workers were lost as training began.")
    config = replace(
        config,
        params=config.params | {"device": choose_device(config.params, group.has_gpus)},
        start=start.to_bytes() if start else config.start,
    )
    config = _with_bin_edges(config, start, group.context)
    assigned = [datasets[0].assign_fairly(group.addresses, group.context)]
    # A worker with no rows to train on does not take part.
    group = group.subset(at for at, refs in assigned[0].items() if refs)
    context, addresses, task = group.context, group.addresses, group.context.annotation.task
    assigned += [dataset.assign_fairly(addresses, context) for dataset in datasets[1:]]
    loads = {
        at: workload_of(config, [count_rows(each[at]) for each in assigned]) for at in addresses
    }
    tiers = [(dataset.tier, refs) for dataset, refs in zip(datasets, assigned, strict=True)]
    inputs = {
        at: [inputs_for(refs[at], tier, at, group) for tier, refs in tiers] for at in addresses
    }
    on_gpus, memory, timeout = config.params["device"] == "cuda", group.memory, None
    if on_gpus:
        silence = context.ask(PlacementPlugin.silence_seconds)
        timeout = max(round(_NCCL_TIMEOUT_FRACTION * silence), 1)
        group.check_one_gpu_each()
        _await_earlier_ranks(group, silence)
        # This also fetches the rows, so that no rank times out while another waits for its own.
        memory = _measure(inputs, group)
    tier = _choose_tier(config, datasets, [(loads[at], memory[at]) for at in addresses], is_quiet)

    hosts, error_key = Counter(map(get_address_host, addresses)), uuid.uuid4().hex
    batch_bytes = GPU_BATCH_BYTES if on_gpus else CPU_BATCH_BYTES
    with _tracker(len(group), context) as tracker:
        communicator = tracker and tracker | ({"dmlc_timeout": timeout} if on_gpus else {})
        futures: dict[str, Future[bytes | None]] = {}
        try:
            for number, at in enumerate(addresses):
                settings = RankConfig(
                    number=number,
                    count=len(group),
                    on_host=hosts[get_address_host(at)],
                    communicator=communicator,
                    tier=tier,
                    batch_bytes=int(min(batch_bytes, memory[at].rmm_cap / 8)),
                    page_bytes=capacity.page_bytes(loads[at], memory[at]),
                    spare_bytes=capacity.spare_bytes(loads[at], memory[at], tier, on_gpus),
                    partition_keys=list(map(Dataset.name_of, datasets, inputs[at])),
                    error_key=error_key,
                )
                futures[at] = group.submit(
                    at, rank.train_xgboost_rank, config, settings, inputs[at]
                )
            for pending in group.until_finished(futures.values()):
                reported = context.ask(RunStore.get_note, task, error_key)
                if reported or any(map(has_failed, pending)):
                    error, address = _root_cause(futures, error_key, group)
                    if capacity.is_out_of_memory(error):
                        raise capacity.out_of_memory(loads[address], memory[address]) from error
                    raise explain(error, timeout)
                if update := context.ask(RunStore.get_note, task, config.progress_key):
                    follow(pickle.loads(update))
            context.ask(RunStore.drop_notes, task, [f"{error_key}-{n}" for n in range(len(group))])
            return cast(bytes, futures[addresses[0]].result()), inputs
        finally:
            confinement.release(futures.values())


def _with_bin_edges(
    config: TrainConfig, start: Checkpoint | None, context: PlacementContext
) -> TrainConfig:
    """Choose the checkpoint's edges, or else the matrix's, if a training has found them before."""
    if not is_binned(config.params):
        return config
    if start and start.bin_edges:
        return replace(config, bin_edges=start.bin_edges)
    if start:
        log_notice("That checkpoint has no bin edges, so the scores may shift a little from here.")
    stored = context.ask(RunStore.keep_first, config.bins_key, None)
    return replace(config, has_stored_edges=stored is not None)


def workload_of(config: TrainConfig, rows: Sequence[int]) -> Workload:
    """Return the size of a training with so many rows in each of its matrices."""
    train, *others = rows
    unbinned = 0 if config.bin_validation_sets else sum(others)
    unbinned += 0 if is_binned(config.params) else train
    features, max_bin = len(config.feature_names), max_bin_of(config.params)
    return Workload(sum(rows), features, outputs_of(config.params), max_bin, unbinned)


def inputs_for(
    refs: Sequence[PartitionRef], tier: Tier, address: str, group: WorkerGroup
) -> list[Future[Partition]]:
    """Return a worker's partitions. Those on another GPU go through host memory.

    Dask would put them straight onto this worker's GPU, which may lack the room.
    """
    client, futures = group.context.client, []
    for ref in refs:
        if ref.worker == address or tier is not Tier.GPU:
            futures.append(ref.future)
        else:
            where = {"workers": [ref.worker], "allow_other_workers": True}
            futures.append(client.submit(to_host, ref.future, pure=False, **where))
    return futures


def _measure(inputs: Inputs, group: WorkerGroup) -> dict[str, Memory]:
    futures = {
        address: group.submit(address, measure_memory, [f for each in lists for f in each])
        for address, lists in inputs.items()
    }
    group.wait(futures.values())
    return {address: future.result() for address, future in futures.items()}


def _choose_tier(
    config: TrainConfig,
    datasets: Sequence[Dataset],
    workers: Iterable[tuple[Workload, Memory]],
    is_quiet: bool,
) -> Tier:
    external = any(each.external_memory for each in datasets) or datasets[0].external_memory
    choice = capacity.choose_for_all(workers, external if is_binned(config.params) else False)
    if is_quiet:
        return choice.tier
    action = {
        Tier.GPU: "keeps the rows in GPU memory",
        Tier.HOST: "keeps the rows in host memory",
        Tier.STREAMED: "streams the rows from the host, and bins them on the GPU",
        Tier.EXTERNAL: "uses external memory, which is slower",
    }[choice.tier]
    log = warn if choice.tier is Tier.EXTERNAL and not external else log_notice
    log(f"Training {action}: {choice.reason}.")
    return choice.tier


@contextmanager
def _tracker(ranks: int, context: PlacementContext) -> Iterator[dict[str, Any] | None]:
    """Run the tracker that connects XGBoost's ranks, on the address by which Dask reaches us."""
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


def _await_earlier_ranks(group: WorkerGroup, silence: float) -> None:
    """A rank whose peer was lost holds its GPU until NCCL times out, and may hang even then."""
    context = group.context
    stuck: list[str] = []

    def all_idle() -> bool:
        answers = ask_workers(context, group.addresses, rank.is_training)
        stuck[:] = [address for address, is_training in answers.items() if is_training]
        return not stuck

    def names() -> str:
        return ", ".join(group.workers[address].name for address in stuck)

    if all_idle():
        return
    log_notice(f"Training waits up to {silence:g} s for an earlier attempt to end on {names()}.")
    if wait_until(all_idle, silence, sleep=context.sleep, is_quick=True):
        return
    found = f"An earlier attempt at training has held the GPU of {names()} for over {silence:g} s"
    known = context.client.scheduler_info(n_workers=-1)["workers"]
    if not all(known[address]["nanny"] for address in stuck if address in known):
        raise HeteroError(f"{found}, and no nanny is there to end it. Restart that worker.")
    # The flow's process logs this, as this process may be about to end.
    text = f"{found}, so that worker is restarted."
    context.ask(RunStore.put_notice, Notice(logging.WARNING, text))
    own = own_worker(context)
    if others := [address for address in stuck if address not in own]:
        context.client.restart_workers(others, raise_for_error=False)
    if others != stuck:
        # A graceful close would fail this task. If its worker dies, the task is rescheduled.
        os._exit(1)
    raise WorkerLost(f"The worker {names()} was restarted.")


def _root_cause(
    futures: Mapping[str, Future[Any]], error_key: str, group: WorkerGroup
) -> tuple[BaseException, str]:
    """Return the error that caused the others, and its worker. Most only report a lost peer."""
    context = group.context
    for _ in range(_ROOT_CAUSE_POLLS):
        group.check_alive()
        errors = [(f.exception(), at) for at, f in futures.items() if f.status == "error"]
        if causes := [(error, at) for error, at in errors if not is_peer_failure(error)]:
            return causes[0]
        context.sleep(_POLL_SECONDS)
    if report := context.ask(RunStore.get_note, context.annotation.task, error_key):
        number, text = pickle.loads(report)
        address = group.addresses[number]
        return HeteroError(f"Training failed on {group.workers[address].name}. {text}"), address
    return errors[0] if errors else (HeteroError("Training was interrupted: it was cancelled."), "")
