"""Gives some of the workers a copy of a whole dataset, which they keep for many trainings."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from distributed import Future

from prefect_hetero.dataset import disk
from prefect_hetero.dataset.dataset import Dataset, PartitionRef
from prefect_hetero.dataset.partitions import Partition, to_host
from prefect_hetero.placement.context import PlacementContext

# A partition that is on its way is in memory on both workers.
_IN_FLIGHT = 2


def copy_to(
    dataset: Dataset,
    workers: Sequence[str],
    on_disk: bool,
    context: PlacementContext,
    wait: Callable[[list[Future[Partition]]], None],
) -> Dataset:
    """Return the dataset with a fair share on each of these workers, and nothing on any other.

    The shares are the same for any list of as many workers, so all find the same bin edges. Each
    copy has a key of its own, as Dask drops a second replica of one key within seconds.
    """
    if {ref.worker for ref in dataset.partitions} == set(workers):
        return dataset
    shares = dataset.assign_fairly([str(number) for number in range(len(workers))], context)
    refs: list[PartitionRef] = []
    for share, (worker, originals) in enumerate(zip(workers, shares.values(), strict=True)):
        for ref in originals:
            future = ref.future if ref.worker == worker else _copy(ref, worker, on_disk, context)
            refs.append(PartitionRef(future, ref.rows, worker, share))
            wait([each.future for each in refs[-_IN_FLIGHT - 1 : -_IN_FLIGHT]])
    wait([ref.future for ref in refs])
    return replace(dataset, partitions=refs)


def _copy(
    ref: PartitionRef, worker: str, on_disk: bool, context: PlacementContext
) -> Future[Partition]:
    submit, source = context.client.submit, {"workers": [ref.worker], "allow_other_workers": True}
    # Dask would put it straight onto the other GPU, which may lack the room.
    sent = submit(to_host, ref.future, pure=False, **source)
    kept: Future[Partition] = submit(keep_partition, sent, on_disk, pure=False, workers=[worker])
    return kept


def keep_partition(partition: Partition, on_disk: bool) -> Partition:
    if disk.is_stored(partition):
        return partition
    return disk.store(partition) if on_disk else disk.memory_map(partition)
