"""The way of a frame's rows: packed in its own pool, then dealt over the GPU workers."""

import math
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from dask.utils import format_bytes
from distributed import Future, wait

from prefect_hetero.clusters.cards import card
from prefect_hetero.errors import HeteroError
from prefect_hetero.models import capacity, disk, parts
from prefect_hetero.models.blocks import as_block
from prefect_hetero.models.crew import Crew
from prefect_hetero.models.feed import Feed
from prefect_hetero.models.parts import Part
from prefect_hetero.placement.scope import Scope
from prefect_hetero.placement.telling import Meter, tell, warn

# Many small parts slow XGBoost down; one large one could not arrive while reading goes on.
_FEWEST_PARTS, _MOST_PARTS = 4, 16
_SMALL_PART, _LARGEST_PART = 2**24, 2**30
# In external memory several parts, and their cuts, pass through a worker's host memory at once.
_PARTS_IN_LIMIT = 32


def foresee(feed: Feed, crew: Crew, external: bool | None, scope: Scope, meter: Meter) -> float:
    """Estimate each worker's share in bytes. If a decision hangs on it, wait and measure it."""
    if feed.size is not None:
        return feed.size / len(crew)

    def share() -> float:
        done = [future for future in feed.started if future.done()]
        scope.client.gather([future for future in done if future.status != "finished"])
        sizes = scope.client.nbytes([future.key for future in done], summary=False)
        return float(sum(sizes.values()) / len(done) * feed.total / len(crew))

    wait(feed.started, return_when="FIRST_COMPLETED")
    size = share()
    if external or _fits(2 * size, crew) or (external is None and not _fits(size / 2, crew)):
        return size
    feed.start(feed.total)
    follow(feed.started, scope, meter.update)
    return share()


def goes_to_disk(size: float, crew: Crew, external: bool | None) -> bool:
    """Decide where each worker's share is to lie, and say so. Raise if it can lie nowhere."""
    share = f"about {format_bytes(int(size))} for each GPU worker"
    if external:
        tell(f"The matrix goes to external memory: {share}.")
    elif external is not None:
        capacity.check_room(dict.fromkeys(crew, size), crew)
    elif external := not _fits(size, crew):
        room = min(filter(None, (capacity.room(*member) for member in crew.values())))
        warn(
            f"The matrix has {share}, too much to train on in {format_bytes(int(room))}. It goes "
            "to external memory, which is slower. More GPU workers would avoid that."
        )
    return bool(external)


def part_count(size: float, crew: Crew, on_disk: bool) -> float:
    limits = [worker.memory_limit / _PARTS_IN_LIMIT for worker, _ in crew.values() if on_disk]
    usual = min(max(size / _SMALL_PART, _FEWEST_PARTS), _MOST_PARTS)
    return max(usual, size / min([_LARGEST_PART, *filter(None, limits)]))


def _fits(size: float, crew: Crew) -> bool:
    return all(capacity.fits(size, *member) for member in crew.values())


def deal(
    feed: Feed, step: int, crew: Crew, on_disk: bool, scope: Scope, meter: Meter
) -> list[Future[Part]]:
    """Give every worker an equal cut of every partition, joined `step` at a time as they come."""

    def show(finished: int) -> None:
        meter.update(min(finished * step // len(crew), feed.total))

    token, shares = uuid.uuid4().hex, len(crew)
    landed: list[Future[Part]] = []
    for first in range(0, feed.total, step):
        follow(landed, scope, show, leaving=shares * math.ceil(feed.ahead() / step))
        cuts = lot = feed.take(step)
        for share, (address, (_, its_card)) in enumerate(crew.items()):
            place: dict[str, Any] = {"share": share, "shares": shares}
            if shares > 1:
                indexes = range(first, first + len(lot))
                with feed.packer.entered():
                    cuts = scope.client.map(cut_block, lot, indexes, pure=False, **place)
            part = scope.client.submit(
                _land,
                cuts,
                key=f"land-{token}-{share}-{first}",
                use_card=its_card is not None and not on_disk,
                on_disk=on_disk,
                workers=[address],
                allow_other_workers=True,
                **place,
            )
            landed.append(part)
        # Dask frees each packed partition once it has been dealt, unless we still hold it.
        del cuts, lot
    follow(landed, scope, show)
    return landed


def cut_block(part: Part, index: int, share: int, shares: int) -> Part:
    return as_block(parts.cut(part, index, share, shares))


def _land(cuts: Sequence[Part], use_card: bool, on_disk: bool, share: int, shares: int) -> Part:
    try:
        part = dict(parts.join(cuts, on_card=use_card and card() is not None))
    except MemoryError as error:
        raise HeteroError(
            f"Out of memory while a matrix was copied to its GPU worker: {error}. Add GPU "
            "workers, use fewer rows or features, or shrink the RMM pool."
        ) from None
    if "qid" in part:
        # `xgboost.dask` would merge queries of the same number, should two parts ever meet.
        part["qid"] = part["qid"] * shares + share
        if "weight" in part:
            parts.query_weights(part)
    return disk.stored(part) if on_disk else disk.mapped(part)


def follow(
    futures: list[Future[Any]], scope: Scope, show: Callable[[int], None], leaving: int = 0
) -> None:
    """Wait for all but `leaving` futures, showing how many have finished. A failure is raised."""
    while True:
        pending = [future for future in futures if future.status != "finished"]
        if failed := [future for future in pending if future.status in ("error", "cancelled")]:
            scope.client.gather(failed)
        if len(pending) <= leaving:
            return
        show(len(futures) - len(pending))
        with suppress(TimeoutError):
            wait(pending, 0.25, "FIRST_COMPLETED" if leaving else "ALL_COMPLETED")
