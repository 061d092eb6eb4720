"""The way of a frame's rows: packed in its own pool, then dealt over the GPU workers."""

import math
import uuid
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import dask.dataframe as dd
from dask.utils import format_bytes
from distributed import Future, futures_of, wait

from prefect_hetero.clusters.cards import card
from prefect_hetero.errors import HeteroError
from prefect_hetero.models import capacity, disk, packing, parts
from prefect_hetero.models.columns import Columns
from prefect_hetero.models.crew import Crew
from prefect_hetero.models.parts import Part
from prefect_hetero.placement.scope import Scope
from prefect_hetero.placement.telling import Meter, tell, warn

# Many small parts slow XGBoost down; one large one could not arrive while reading goes on.
_PARTS_PER_WORKER = 8
_LARGEST_PART = 2**30
# In external memory several parts, and their cuts, pass through a worker's host memory at once.
_PARTS_IN_LIMIT = 32


def pack(frame: dd.DataFrame, columns: Columns, packer: Scope) -> list[Future[Part]]:
    """Pack in the frame's own pool, where it fuses with the read, which skips unused columns."""
    packed = frame[columns.all].map_partitions(
        packing.pack, columns, meta=(None, object), enforce_metadata=False, clear_divisions=True
    )
    with packer.entered():
        futures = futures_of(packer.client.persist(packed.optimize()))
    return sorted(futures, key=lambda future: future.key[1])


def foresee(
    packed: list[Future[Part]], crew: Crew, external: bool | None, scope: Scope, meter: Meter
) -> float:
    """Estimate each worker's share in bytes. If a decision hangs on it, wait and measure it."""

    def share() -> float:
        done = [future for future in packed if future.done()]
        scope.client.gather([future for future in done if future.status != "finished"])
        sizes = scope.client.nbytes([future.key for future in done], summary=False)
        return float(sum(sizes.values()) / len(done) * len(packed) / len(crew))

    wait(packed, return_when="FIRST_COMPLETED")
    size = share()
    if external or _fits(2 * size, crew) or (external is None and not _fits(size / 2, crew)):
        return size
    follow(packed, scope, meter, len(packed))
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
    return max(_PARTS_PER_WORKER, size / min([_LARGEST_PART, *filter(None, limits)]))


def _fits(size: float, crew: Crew) -> bool:
    return all(capacity.fits(size, *member) for member in crew.values())


def deal(
    packed: list[Future[Part]], step: int, crew: Crew, on_disk: bool, packer: Scope, scope: Scope
) -> list[Future[Part]]:
    """Give every worker an equal cut of every partition, joined `step` at a time as they come."""
    token, landed = uuid.uuid4().hex, []
    for share, (address, (_, its_card)) in enumerate(crew.items()):
        place: dict[str, Any] = {"share": share, "shares": len(crew)}
        cuts = packed
        if len(crew) > 1:
            with packer.entered():
                cuts = scope.client.map(parts.cut, packed, range(len(packed)), pure=False, **place)
        groups = [cuts[start : start + step] for start in range(0, len(cuts), step)]
        landed += scope.client.map(
            _land,
            groups,
            key=[f"land-{token}-{share}-{index}" for index in range(len(groups))],
            use_card=its_card is not None and not on_disk,
            on_disk=on_disk,
            workers=[address],
            allow_other_workers=True,
            **place,
        )
    return landed


def _land(cuts: Sequence[Part], use_card: bool, on_disk: bool, share: int, shares: int) -> Part:
    try:
        part = parts.join(cuts, on_card=use_card and card() is not None)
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
    return disk.stored(part) if on_disk else part


def follow(futures: list[Future[Any]], scope: Scope, meter: Meter, total: int) -> None:
    """Wait for the futures, showing progress. The first failure ends the wait."""
    while pending := [future for future in futures if future.status != "finished"]:
        scope.client.gather([future for future in pending if future.done()])
        meter.update(total - math.ceil(total * len(pending) / len(futures)))
        with suppress(TimeoutError):
            wait(pending, timeout=0.25)
