"""The way of a frame's rows: packed in its own pool, then dealt over the GPU workers."""

import math
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from distributed import Future, get_worker, wait

from prefect_hetero.data.devices import is_on_gpu
from prefect_hetero.dataset import capacity, disk, partitions
from prefect_hetero.dataset.capacity import Choice, Load, Memory, Tier
from prefect_hetero.dataset.partitions import Part
from prefect_hetero.dataset.scatter import Feed
from prefect_hetero.dataset.transfer import as_block
from prefect_hetero.diagnostics.progress import ProgressReporter, log_notice, warn
from prefect_hetero.errors import HeteroError
from prefect_hetero.placement.context import PlacementContext
from prefect_hetero.training.worker_group import Crew

# Many small parts slow XGBoost down; one large one could not arrive while reading goes on.
_FEWEST_PARTS, _MOST_PARTS = 4, 16
_SMALL_PART, _LARGEST_PART = 2**24, 2**30
# In external memory several parts, and their cuts, pass through a worker's host memory at once.
_PARTS_IN_LIMIT = 32


def foresee(
    feed: Feed,
    memory: Sequence[Memory],
    external: bool | None,
    context: PlacementContext,
    meter: ProgressReporter,
) -> float:
    """Estimate each worker's share in bytes. If a decision hangs on it, wait and measure it."""
    if feed.size is not None:
        return feed.size / len(memory)

    def share() -> float:
        done = [future for future in feed.started if future.done()]
        context.client.gather([future for future in done if future.status != "finished"])
        sizes = context.client.nbytes([future.key for future in done], summary=False)
        return float(sum(sizes.values()) / len(done) * feed.total / len(memory))

    def fits(size: float) -> bool:
        with suppress(HeteroError):
            return not _choose(size, feed, memory, False).on_disk
        return False

    wait(feed.started, return_when="FIRST_COMPLETED")
    size = share()
    if external or fits(2 * size) or (external is None and not fits(size / 2)):
        return size
    feed.start(feed.total)
    follow(feed.started, context, meter.update)
    return share()


def place(size: float, feed: Feed, memory: Sequence[Memory], external: bool | None) -> Choice:
    """Decide where each worker's share is to lie, and say so. Raise if it can lie nowhere."""
    choice = _choose(size, feed, memory, external)
    if external:
        log_notice("The matrix goes to external memory, as was asked for.")
    elif choice.tier is Tier.EXTERNAL:
        warn(
            f"The matrix goes to external memory, which is slower: {choice.reason}. More GPU "
            "workers would avoid that."
        )
    elif choice.tier is Tier.STREAMED:
        where = "on the GPU workers' disks" if choice.on_disk else "in host memory"
        log_notice(f"The matrix's rows wait {where}, and not on the GPUs: {choice.reason}.")
    return choice


def _choose(size: float, feed: Feed, memory: Sequence[Memory], external: bool | None) -> Choice:
    load = Load(size / 4 / len(feed.columns.all), len(feed.columns.features))
    return capacity.choose_for_all([(load, each) for each in memory], external)


def part_count(size: float, memory: Sequence[Memory], on_disk: bool) -> float:
    limits = [each.host_limit / _PARTS_IN_LIMIT for each in memory if on_disk]
    usual = min(max(size / _SMALL_PART, _FEWEST_PARTS), _MOST_PARTS)
    return max(usual, size / min([_LARGEST_PART, *filter(None, limits)]))


def deal(
    feed: Feed,
    step: int,
    crew: Crew,
    choice: Choice,
    context: PlacementContext,
    meter: ProgressReporter,
) -> list[Future[Part]]:
    """Give every worker an equal cut of every partition, joined `step` at a time as they come."""

    def show(finished: int) -> None:
        meter.update(min(finished * step // len(crew), feed.total))

    token, shares = uuid.uuid4().hex, len(crew)
    landed: list[Future[Part]] = []
    for first in range(0, feed.total, step):
        follow(landed, context, show, leaving=shares * math.ceil(feed.ahead() / step))
        cuts = lot = feed.take(step)
        for share, (address, (worker, _)) in enumerate(crew.items()):
            which: dict[str, Any] = {"share": share, "shares": shares}
            if shares > 1:
                indexes = range(first, first + len(lot))
                with feed.packer.entered():
                    cuts = context.client.map(cut_block, lot, indexes, pure=False, **which)
            part = context.client.submit(
                _land,
                cuts,
                key=f"land-{token}-{share}-{first}",
                gpu_of=worker.name if choice.tier is Tier.GPU else None,
                on_disk=choice.on_disk,
                workers=[address],
                allow_other_workers=True,
                **which,
            )
            landed.append(part)
        # Dask frees each packed partition once it has been dealt, unless we still hold it.
        del cuts, lot
    follow(landed, context, show)
    return landed


def cut_block(part: Part, index: int, share: int, shares: int) -> Part:
    cut = partitions.cut(part, index, share, shares)
    # A view that stays on its GPU would keep the whole partition there.
    return as_block({name: each.copy() if is_on_gpu(each) else each for name, each in cut.items()})


def _land(cuts: Sequence[Part], gpu_of: str | None, on_disk: bool, share: int, shares: int) -> Part:
    """Join the cuts. Only on the worker `gpu_of` is it known that the GPU has room for them."""
    part = None
    if gpu_of == str(get_worker().name):
        # Other work may have taken that room since.
        with suppress(MemoryError):
            part = dict(partitions.join(cuts, on_gpu=True))
    part = part or dict(partitions.join(cuts, on_gpu=False))
    if "qid" in part:
        # `xgboost.dask` would merge queries of the same number, should two parts ever meet.
        part["qid"] = part["qid"] * shares + share
        if "weight" in part:
            partitions.query_weights(part)
    return disk.stored(part) if on_disk else disk.mapped(part)


def follow(
    futures: list[Future[Any]],
    context: PlacementContext,
    show: Callable[[int], None],
    leaving: int = 0,
) -> None:
    """Wait for all but `leaving` futures, showing how many have finished. A failure is raised."""
    while True:
        pending = [future for future in futures if future.status != "finished"]
        if failed := [future for future in pending if future.status in ("error", "cancelled")]:
            context.client.gather(failed)
        if len(pending) <= leaving:
            return
        show(len(futures) - len(pending))
        with suppress(TimeoutError):
            wait(pending, 0.25, "FIRST_COMPLETED" if leaving else "ALL_COMPLETED")
