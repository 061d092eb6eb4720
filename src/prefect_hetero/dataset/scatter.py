"""Turns a frame into a `Dataset`: packs it in its own pool, and scatters it to the GPU workers."""

import math
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import dask.dataframe as dd
from distributed import Future, get_worker, wait

from prefect_hetero._compat.provenance import provenance_of
from prefect_hetero.data.columns import dtypes_of, listed
from prefect_hetero.data.devices import is_on_gpu
from prefect_hetero.dataset import capacity, checksums, disk, partitions
from prefect_hetero.dataset.capacity import Memory, Tier, TierChoice, Workload
from prefect_hetero.dataset.classes import order_classes
from prefect_hetero.dataset.dataset import Dataset, Encoding, PartitionRef
from prefect_hetero.dataset.determinism import check_same_rows
from prefect_hetero.dataset.partitions import LABEL, Partition, Statistics
from prefect_hetero.dataset.pipeline import PackingPipeline
from prefect_hetero.dataset.transfer import shareable
from prefect_hetero.diagnostics.progress import ProgressReporter, log_notice, warn
from prefect_hetero.errors import HeteroError
from prefect_hetero.execution.cache import cache
from prefect_hetero.execution.cudf_frames import unconverted
from prefect_hetero.models import categories
from prefect_hetero.models.columns import Columns
from prefect_hetero.models.metadata import ModelMetadata
from prefect_hetero.placement.annotation import PlacementAnnotation
from prefect_hetero.placement.context import PlacementContext
from prefect_hetero.placement.pinning import unpin
from prefect_hetero.run_store.plugin import RunStore

# Partitions on each worker. Many small ones slow training down, and a single large one could not
# be transferred while reading goes on.
_MIN_PARTITIONS, _MAX_PARTITIONS = 4, 16
_SMALL_PARTITION_BYTES, _MAX_PARTITION_BYTES = 2**24, 2**30
# On their way to disk, several partitions and their slices are in a worker's host memory at once.
_PARTITIONS_PER_MEMORY_LIMIT = 32


def scatter(
    frame: dd.DataFrame,
    columns: Columns,
    workers: Mapping[str, Memory],
    external_memory: bool | None,
    context: PlacementContext,
) -> Dataset:
    """Give each worker a fair sample of every partition, kept in the fastest tier with room.

    Args:
        workers: The memory of each receiving worker, by its address.
        external_memory: True asks for the external memory tier, and False rules it out.
    """
    frame, producer = unpin(frame)
    packer, client = context.on_behalf_of(producer) if producer else context, context.client
    memory, departures = list(workers.values()), context.ask(RunStore.departures)
    with (
        ProgressReporter(context, "Reading and packing", frame.npartitions) as progress,
        _explaining_out_of_memory(),
    ):
        pipeline = PackingPipeline(unconverted(frame), columns, packer, len(workers))
        nbytes = _estimate_bytes_per_worker(pipeline, memory, external_memory, progress)
        choice = _choose_tier(nbytes, columns, memory, external_memory)
        _log_tier(choice, external_memory)
        # A query's rows may be in any partition, so each worker must join all of its slices.
        count = _partition_count(nbytes, memory, choice.on_disk) if columns.group is None else 1
        token, step = uuid.uuid4().hex, math.ceil(pipeline.total / count)
        futures = _transfer(pipeline, token, step, workers, choice, context, progress)
        measured = client.gather(client.map(partitions.statistics_of, futures, pure=False))
        if pipeline.shares_steps and context.ask(RunStore.departures) > departures:
            again = pipeline.checksums_again()
            for first in range(0, pipeline.total, step):
                checksum = checksums.digest(*again[first : first + step])
                check_same_rows(context, f"{token}-{first}", checksum, "make_dmatrix")

    total = Statistics.combine(measured)
    if not total.rows:
        raise HeteroError(
            "The data has no rows, so there is nothing to train on. Check the path, and any "
            "filter before this step."
        )
    metadata = describe(frame, columns, total)
    if LABEL in total.levels:
        ordered, _ = order_classes(total.levels[LABEL], columns)
        total = replace(total, levels={**total.levels, LABEL: ordered})
    encoding = Encoding(list(range(len(columns.features))), dict(total.levels))
    holders, refs = client.who_has(futures), []
    for index, (future, statistics) in enumerate(zip(futures, measured, strict=True)):
        if statistics.rows:
            worker = min(holders[future.key], default="", key=lambda at: at not in workers)
            ref = PartitionRef(future, statistics.rows, worker, share=index % len(workers))
            refs.append(ref if statistics.levels == total.levels else encoding.apply(ref, context))
    return Dataset(refs, metadata, total, choice.tier, external_memory, positive=columns.positive)


def warn_if_imprecise(statistics: Statistics) -> None:
    if names := sorted(statistics.imprecise):
        warn(
            f"float32 cannot tell some whole numbers in {listed(names)} from their neighbours, "
            "as they exceed 16,777,216. Subtract an offset, or leave out a column of ids."
        )


def describe(frame: dd.DataFrame, columns: Columns, statistics: Statistics) -> ModelMetadata:
    names, dtypes = [str(name) for name in columns.features], dtypes_of(frame)
    coded = {names[key]: list(levels) for key, levels in statistics.levels.items() if key != LABEL}
    for name, levels in coded.items():
        if categories.is_mostly_dates(levels):
            warn(
                f"The feature {name!r} holds dates as text, such as {levels[0]!r}, so each is a "
                "category, and no later date will match one. Make numbers of it, such as the "
                f"weekday, after reading it with dtypes={{{name!r}: 'datetime'}}, or leave it out "
                "with `exclude`.",
                once=True,
            )
        categories.check_count(len(levels), name)
    _, classes = order_classes(statistics.levels.get(LABEL, ()), columns)
    return ModelMetadata(
        features=names,
        label="" if columns.label is None else str(columns.label),
        types={str(name): str(dtypes[name]) for name in columns.features},
        categories=coded,
        classes=classes,
        group="" if columns.group is None else str(columns.group),
        base_margin=[str(name) for name in columns.base_margin],
        missing=columns.missing,
        rows=statistics.rows,
        sources=[
            {name: value for name, value in origin._asdict().items() if value is not None}
            for origin in provenance_of(frame).origins
        ],
    )


@contextmanager
def _explaining_out_of_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, HeteroError) or not capacity.is_out_of_memory(error):
            raise
        raise HeteroError(
            f"Out of memory while the rows were packed and sent to the GPU workers: {error}. Use "
            "smaller partitions or more workers. For a cuDF frame, RMM's maximum_pool_size must "
            "leave room for a few partitions."
        ) from error


def _estimate_bytes_per_worker(
    pipeline: PackingPipeline,
    memory: Sequence[Memory],
    external: bool | None,
    progress: ProgressReporter,
) -> float:
    """Extrapolate from the first partitions. If the tier is a close call, pack all and measure."""
    if pipeline.nbytes is not None:
        return pipeline.nbytes / len(memory)
    client = pipeline.context.client

    def extrapolate() -> float:
        done = [future for future in pipeline.started if future.done()]
        client.gather([future for future in done if future.status != "finished"])
        sizes = client.nbytes([future.key for future in done], summary=False)
        return float(sum(sizes.values()) / len(done) * pipeline.total / len(memory))

    def fits(nbytes: float) -> bool:
        with suppress(HeteroError):
            return not _choose_tier(nbytes, pipeline.columns, memory, False).on_disk
        return False

    wait(pipeline.started, return_when="FIRST_COMPLETED")
    estimate = extrapolate()
    if external or fits(2 * estimate) or (external is None and not fits(estimate / 2)):
        return estimate
    pipeline.start(pipeline.total)
    _wait_for(pipeline.started, pipeline.context, progress.update)
    return extrapolate()


def _choose_tier(
    nbytes: float, columns: Columns, memory: Sequence[Memory], external: bool | None
) -> TierChoice:
    rows = nbytes / 4 / len(columns.all)
    workload = Workload(rows, len(columns.features), other_rows=rows * columns.is_folded)
    return capacity.choose_for_all([(workload, each) for each in memory], external)


def _log_tier(choice: TierChoice, external: bool | None) -> None:
    if external:
        log_notice("The matrix goes to external memory, as was asked for.")
    elif choice.tier is Tier.EXTERNAL:
        warn(
            f"The matrix goes to external memory, which is slower: {choice.reason}. More GPU "
            "workers would avoid that."
        )
    elif choice.tier is Tier.STREAMED:
        where = "on the GPU workers' disks" if choice.on_disk else "in host memory"
        log_notice(f"The matrix's rows are kept {where}, and not on the GPUs: {choice.reason}.")


def _partition_count(nbytes: float, memory: Sequence[Memory], on_disk: bool) -> float:
    """Return how many partitions each worker's `nbytes` should be kept in."""
    limits = [each.host_limit / _PARTITIONS_PER_MEMORY_LIMIT for each in memory if on_disk]
    usual = min(max(nbytes / _SMALL_PARTITION_BYTES, _MIN_PARTITIONS), _MAX_PARTITIONS)
    return max(usual, nbytes / min([_MAX_PARTITION_BYTES, *filter(None, limits)]))


def _transfer(
    pipeline: PackingPipeline,
    token: str,
    step: int,
    workers: Mapping[str, Memory],
    choice: TierChoice,
    context: PlacementContext,
    progress: ProgressReporter,
) -> list[Future[Partition]]:
    """Slice the partitions as they are packed, and join the slices of each `step` on each worker.

    The futures alternate between the workers.
    """

    def report(finished: int) -> None:
        progress.update(min(finished * step // len(workers), pipeline.total))

    futures: list[Future[Partition]] = []
    for first in range(0, pipeline.total, step):
        in_flight = len(workers) * math.ceil(pipeline.prefetch_count() / step)
        _wait_for(futures, context, report, max_pending=in_flight)
        slices = batch = pipeline.take(step)
        for number, (address, memory) in enumerate(workers.items()):
            position: dict[str, Any] = {"number": number, "count": len(workers)}
            if len(workers) > 1:
                indexes = range(first, first + len(batch))
                with pipeline.context.entered():
                    slices = context.client.map(
                        slice_partition, batch, indexes, pure=False, **position
                    )
            future = context.client.submit(
                _join_slices,
                slices,
                key=f"scatter-{token}-{number}-{first}",
                annotation=context.annotation,
                sources=f"{token}-{first}",
                gpu_worker=memory.worker if choice.tier is Tier.GPU else None,
                on_disk=choice.on_disk,
                workers=[address],
                allow_other_workers=True,
                **position,
            )
            futures.append(future)
        # Dask frees a packed partition once it has been transferred, unless its future is held.
        del slices, batch
    _wait_for(futures, context, report)
    return futures


def slice_partition(partition: Partition, index: int, number: int, count: int) -> Partition:
    rows = partitions.slice_for_worker(partition, index, number, count)
    # A view that stays on its GPU would keep the whole partition there.
    return shareable({name: x.copy() if is_on_gpu(x) else x for name, x in rows.items()})


def _join_slices(
    slices: Sequence[Partition],
    annotation: PlacementAnnotation,
    sources: str,
    gpu_worker: str | None,
    on_disk: bool,
    number: int,
    count: int,
) -> Partition:
    """Join one worker's slices of some partitions.

    Args:
        sources: A name for those partitions, which is the same for every worker.
        gpu_worker: The worker that is known to have room for the result on its GPU.
    """
    checksum = checksums.digest(*(each["statistics"].checksum for each in slices))
    check_same_rows(PlacementContext(annotation, folder=""), sources, checksum, "make_dmatrix")
    partition = None
    if gpu_worker == str(get_worker().name):
        cache.make_room(2 * sum(each["data"].nbytes for each in slices), True, get_worker())
        # Other work may have taken that room since it was measured.
        with suppress(MemoryError):
            partition = dict(partitions.join(slices, on_gpu=True))
    partition = partition or dict(partitions.join(slices, on_gpu=False))
    if "qid" in partition:
        # `xgboost.dask` would merge queries with the same id if two partitions met on one worker.
        partition["qid"] = partition["qid"] * count + number
        if "weight" in partition:
            # This raises if the rows of a query have different weights.
            partitions.query_weights(partition)
    return disk.store(partition) if on_disk else disk.memory_map(partition)


def _wait_for(
    futures: list[Future[Partition]],
    context: PlacementContext,
    report: Callable[[int], None],
    max_pending: int = 0,
) -> None:
    """Wait for all but `max_pending` futures, reporting how many have finished. Raise a failure."""
    while True:
        pending = [future for future in futures if future.status != "finished"]
        if failed := [future for future in pending if future.status in ("error", "cancelled")]:
            context.client.gather(failed)
        if len(pending) <= max_pending:
            return
        report(len(futures) - len(pending))
        with suppress(TimeoutError):
            wait(pending, 0.25, "FIRST_COMPLETED" if max_pending else "ALL_COMPLETED")
