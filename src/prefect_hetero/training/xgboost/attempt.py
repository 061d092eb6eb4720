"""One attempt at training on a worker group: starts the ranks and supervises them."""

import logging
import os
import pickle
import threading
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, cast

from distributed import Future, get_worker, wait
from distributed.comm import get_address_host
from distributed.utils import get_ip
from xgboost.core import XGBoostError
from xgboost.tracker import RabitTracker

from prefect_hetero.dataset import capacity
from prefect_hetero.dataset.capacity import Memory, Tier, Workload
from prefect_hetero.dataset.dataset import Dataset, PartitionRef, count_rows
from prefect_hetero.dataset.partitions import Partition, to_host
from prefect_hetero.diagnostics.progress import ProgressReporter, log_notice, warn
from prefect_hetero.diagnostics.waits import ask_workers
from prefect_hetero.errors import HeteroError
from prefect_hetero.placement import confinement
from prefect_hetero.placement.context import PlacementContext
from prefect_hetero.placement.scheduler import PlacementPlugin
from prefect_hetero.run_store.plugin import RunStore
from prefect_hetero.run_store.records import Notice
from prefect_hetero.training.worker_group import (
    WorkerGroup,
    measure_memory,
    own_worker,
    scheduler_address,
)
from prefect_hetero.training.xgboost import rank
from prefect_hetero.training.xgboost.checkpoints import CheckpointManager
from prefect_hetero.training.xgboost.config import TrainConfig
from prefect_hetero.training.xgboost.failures import WorkerLost, explain, is_peer_failure
from prefect_hetero.training.xgboost.parameters import is_binned, max_bin_of, outputs_of
from prefect_hetero.utils.waiting import wait_until

# NCCL does not notice a lost peer. It gives up after this fraction of `silence_seconds`.
_NCCL_TIMEOUT_FRACTION = 2 / 3
# A dead worker's peers report broken connections before the scheduler knows of its death. This
# counts polls and not seconds, so that a slow scheduler gets more time.
_ROOT_CAUSE_POLLS, _POLL_SECONDS = 20, 0.1

# Each worker's partitions of each dataset, by its address.
Inputs = Mapping[str, list[list[Future[Partition]]]]


def run_attempt(
    config: TrainConfig,
    datasets: Sequence[Dataset],
    group: WorkerGroup,
    progress: ProgressReporter,
    checkpoints: CheckpointManager,
) -> tuple[bytes, Inputs]:
    """Train on the first dataset. Return the final checkpoint, and the rows that each rank had."""
    if not group:
        raise WorkerLost("The GPU workers were lost as training began.")
    assigned = [datasets[0].assign_fairly(group.addresses, group.context)]
    # A worker with no rows to train on does not take part.
    group = group.subset(at for at, refs in assigned[0].items() if refs)
    context, addresses, task = group.context, group.addresses, group.context.annotation.task
    assigned += [dataset.assign_fairly(addresses, context) for dataset in datasets[1:]]
    loads = {at: _workload(config, [count_rows(each[at]) for each in assigned]) for at in addresses}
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
    tier = _choose_tier(config, datasets, [(loads[at], memory[at]) for at in addresses])

    hosts, error_key = Counter(map(get_address_host, addresses)), uuid.uuid4().hex
    batch_bytes = rank.GPU_BATCH_BYTES if on_gpus else rank.CPU_BATCH_BYTES
    with _tracker(len(group), context) as tracker:
        communicator = tracker and tracker | ({"dmlc_timeout": timeout} if on_gpus else {})
        futures: dict[str, Future[bytes | None]] = {}
        try:
            for number, at in enumerate(addresses):
                settings = rank.RankConfig(
                    number=number,
                    count=len(group),
                    on_host=hosts[get_address_host(at)],
                    communicator=communicator,
                    tier=tier,
                    batch_bytes=int(min(batch_bytes, memory[at].rmm_cap / 8)),
                    page_bytes=capacity.page_bytes(loads[at], memory[at]),
                    error_key=error_key,
                )
                futures[at] = group.submit(
                    at, rank.train_xgboost_rank, config, settings, inputs[at]
                )
            for pending in until_finished(futures, group):
                reported = context.ask(RunStore.get_note, task, error_key)
                if reported or any(map(has_failed, pending)):
                    error, address = _root_cause(futures, error_key, group)
                    if capacity.is_out_of_memory(error):
                        raise capacity.out_of_memory(loads[address], memory[address]) from error
                    raise explain(error, timeout)
                if update := context.ask(RunStore.get_note, task, config.progress_key):
                    rounds, scores, saved_round = pickle.loads(update)
                    progress.update(rounds, scores)
                    checkpoints.store(saved_round)
            return cast(bytes, futures[addresses[0]].result()), inputs
        finally:
            confinement.release(futures.values())


def _workload(config: TrainConfig, rows: Sequence[int]) -> Workload:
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
    for pending in until_finished(futures, group):
        group.context.client.gather(list(filter(has_failed, pending)))
    return {address: future.result() for address, future in futures.items()}


def _choose_tier(
    config: TrainConfig, datasets: Sequence[Dataset], workers: Iterable[tuple[Workload, Memory]]
) -> Tier:
    external = any(each.external_memory for each in datasets) or datasets[0].external_memory
    choice = capacity.choose_for_all(workers, external if is_binned(config.params) else False)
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


def until_finished(
    futures: Mapping[str, Future[Any]], group: WorkerGroup
) -> Iterator[list[Future[Any]]]:
    """Yield the unfinished futures a few times a second. Raise if a worker is lost meanwhile."""
    while pending := [future for future in futures.values() if future.status != "finished"]:
        group.context.check_cancelled()
        _check_alive(group)
        yield pending
        with suppress(TimeoutError):
            wait(pending, timeout=0.2)


def has_failed(future: Future[Any]) -> bool:
    return future.done() and future.status != "finished"


def _check_alive(group: WorkerGroup) -> None:
    if lost := group.lost_worker():
        raise WorkerLost(f"The worker {lost} was lost during training.")


def _root_cause(
    futures: Mapping[str, Future[Any]], error_key: str, group: WorkerGroup
) -> tuple[BaseException, str]:
    """Return the error that caused the others, and its worker. Most only report a lost peer."""
    context = group.context
    for _ in range(_ROOT_CAUSE_POLLS):
        _check_alive(group)
        errors = [(f.exception(), at) for at, f in futures.items() if f.status == "error"]
        if causes := [(error, at) for error, at in errors if not is_peer_failure(error)]:
            return causes[0]
        context.sleep(_POLL_SECONDS)
    if report := context.ask(RunStore.get_note, context.annotation.task, error_key):
        number, text = pickle.loads(report)
        address = group.addresses[number]
        return HeteroError(f"Training failed on {group.workers[address].name}. {text}"), address
    return errors[0] if errors else (HeteroError("Training was interrupted: it was cancelled."), "")
