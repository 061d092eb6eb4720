"""`Dataset`: the float32 partitions of a frame in the cluster, which every trainer starts from."""

from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Self

from dask.base import tokenize
from dask.typing import Key
from distributed import Future

from prefect_hetero.data.columns import listed
from prefect_hetero.dataset import checksums, disk, partitions
from prefect_hetero.dataset.capacity import Tier
from prefect_hetero.dataset.classes import check_same_positive
from prefect_hetero.dataset.partitions import LABEL, Partition, Statistics
from prefect_hetero.errors import HeteroError
from prefect_hetero.models import categories
from prefect_hetero.models.categories import Level, Levels
from prefect_hetero.models.metadata import ModelMetadata
from prefect_hetero.placement.annotation import PlacementAnnotation
from prefect_hetero.placement.context import PlacementContext


@dataclass(frozen=True)
class PartitionRef:
    """A partition in the cluster.

    Attributes:
        worker: The address of the worker that it belongs to, if any.
        share: The partitions with one number are together a fair sample of the dataset. One alone
            is not, as it comes from a few consecutive partitions of the source.
    """

    future: Future[Partition]
    rows: int
    worker: str = ""
    share: int = 0


@dataclass(frozen=True)
class Dataset:
    """Packed rows in the cluster, made by `scatter.scatter` or by `ordered.pack_in_order`.

    Attributes:
        partitions: Where the rows are.
        metadata: The columns and their encoding, as a model trained on them will record it.
        tier: Where the workers keep the rows.
        external_memory: Whether the user asked for external memory or ruled it out.
        producer: The task that made the frame, if the partitions are still in that task's pool.
        positive: The class that the user named as the positive one.
        aliases: For the key of a re-encoded partition, a name that is the same each time.
    """

    partitions: list[PartitionRef]
    metadata: ModelMetadata
    statistics: Statistics
    tier: Tier = Tier.HOST
    external_memory: bool | None = None
    producer: PlacementAnnotation | None = None
    positive: Level | None = None
    aliases: Mapping[Key, str] = field(default_factory=dict)

    @property
    def futures(self) -> list[Future[Partition]]:
        return [ref.future for ref in self.partitions]

    def local_context(self, context: PlacementContext) -> PlacementContext:
        """Return the context whose tasks run in the pool that holds the partitions."""
        return context.on_behalf_of(self.producer) if self.producer else context

    def assign(self, workers: Sequence[str]) -> dict[str, list[PartitionRef]]:
        """Leave each partition with its worker, if that is listed, and balance out the others."""
        assigned = {w: [ref for ref in self.partitions if ref.worker == w] for w in workers}
        others = [ref for ref in self.partitions if ref.worker not in assigned]
        for other in sorted(others, key=lambda ref: -ref.rows):
            min(assigned.values(), key=count_rows).append(other)
        return assigned

    def assign_fairly(
        self, workers: Sequence[str], context: PlacementContext
    ) -> dict[str, list[PartitionRef]]:
        """Give each worker a fair sample of the rows, or none of them, and move as few as it takes.

        Shares that cannot be handed out evenly are sliced among all the workers.
        """
        shares: dict[int, list[PartitionRef]] = defaultdict(list)
        for ref in self.partitions:
            shares[ref.share].append(ref)
        holders = {share: {ref.worker for ref in refs} for share, refs in shares.items()}
        assigned: dict[str, list[PartitionRef]] = {worker: [] for worker in workers}
        # A query cannot be sliced.
        for share, worker in place_shares(holders, workers, not self.metadata.group).items():
            if worker:
                assigned[worker] += shares[share]
                continue
            for index, ref in enumerate(shares[share]):
                for number, refs in enumerate(assigned.values()):
                    start = (number + index) % len(workers)
                    if start < ref.rows:
                        refs.append(_every_nth(ref, start, len(workers), context))
        return assigned

    def split_in_order(
        self, workers: Sequence[str], context: PlacementContext, min_rows: int = 1
    ) -> Self:
        """Assign equally long runs of consecutive rows to the workers, `min_rows` or more to each.

        The partitions are sliced where they are, and move when a task on their worker needs them.
        """
        total, futures, refs = self.statistics.rows, self.futures, []
        sizes = partitions.even_sizes(total, min(len(workers), total // min_rows))
        layout = partitions.repartition_spans([ref.rows for ref in self.partitions], sizes)
        with self.local_context(context).entered():
            for worker, spans in zip(workers, layout, strict=False):
                for index, start, stop in spans:
                    rows = context.client.submit(_slice, futures[index], start, stop, pure=False)
                    refs.append(PartitionRef(rows, stop - start, worker))
        return replace(self, partitions=refs)

    def encoded_as(
        self, target: ModelMetadata, context: PlacementContext, name: str, target_name: str
    ) -> Self:
        """Return the dataset with the target's features, matched by name, and its category codes.

        `name` and `target_name` say what the two are in error messages.
        """
        own = self.metadata
        if self.positive is not None:
            check_same_positive(self.positive, target.classes, name, target_name)
        _check_compatible(own, target, name, target_name)
        if imprecise := self.statistics.imprecise & target.categories.keys():
            raise HeteroError(
                f"{listed(sorted(imprecise))} has categories in {target_name}, but in {name} it "
                "holds numbers too large to match to them. Read it as text or as a category in "
                "both."
            )
        metadata = replace(
            own, features=target.features, categories=target.categories, classes=target.classes
        )
        if metadata == own:
            return self
        order = [own.features.index(feature) for feature in target.features]
        encoding = Encoding(order, _levels_of(target))
        refs = [encoding.apply(ref, context) for ref in self.partitions]
        token = tokenize(repr((order, encoding.levels)))
        aliases = {
            new.future.key: self.name_of([old.future]) + token
            for old, new in zip(self.partitions, refs, strict=True)
        }
        return replace(self, partitions=refs, metadata=metadata, aliases=aliases)

    def name_of(self, futures: Sequence[Future[Partition]]) -> str:
        """Return a name for some partitions, which only the very same rows and codes share."""
        return tokenize([self.aliases.get(future.key, future.key) for future in futures])

    def fingerprint(self, context: PlacementContext) -> str:
        """Return a checksum of the rows that does not depend on their order or their workers."""
        sums = context.client.gather(context.client.map(_fingerprint, self.futures, pure=False))
        return f"{self.statistics.rows}:{sum(sums) % 2**64:016x}"


class Encoding:
    """An order of features and their category codes.

    This is a plain class, so that Dask does not search every category for task keys.
    """

    def __init__(self, order: Sequence[int], levels: Mapping[int, Levels]) -> None:
        self.order, self.levels = order, levels

    def apply(self, ref: PartitionRef, context: PlacementContext) -> PartitionRef:
        """Re-encode a partition on the worker that holds it."""
        future = context.client.submit(
            _reencode, ref.future, self, pure=False, workers=[ref.worker], allow_other_workers=True
        )
        return replace(ref, future=future)


def count_rows(refs: Sequence[PartitionRef]) -> int:
    return sum(ref.rows for ref in refs)


def place_shares(
    holders: Mapping[int, Set[str]], workers: Sequence[str], may_slice: bool
) -> dict[int, str | None]:
    """Return the worker for each share, given those that hold it. None means that it is sliced.

    >>> place_shares({0: {"a"}, 1: {"lost"}}, ["a", "new"], may_slice=True)
    {0: 'a', 1: 'new'}
    >>> place_shares({0: {"a"}, 1: {"b"}, 2: {"lost"}}, ["a", "b"], may_slice=True)
    {0: 'a', 1: 'b', 2: None}
    """
    most = max(len(holders) // len(workers), 1)
    placed: dict[int, str | None] = {}
    counts = dict.fromkeys(workers, 0)
    for share, (worker, *others) in holders.items():
        if not others and counts.get(worker, most) < most:
            placed[share] = worker
            counts[worker] += 1
    for share in sorted(holders.keys() - placed.keys()):
        worker = min(workers, key=lambda each: (counts[each], each not in holders[share]))
        placed[share] = None if may_slice and counts[worker] >= most else worker
        counts[worker] += 1
    return placed


def _every_nth(ref: PartitionRef, start: int, step: int, context: PlacementContext) -> PartitionRef:
    """Slice a partition where it is. `arrange_for_slicing` has fixed the order of its rows."""
    where = {"workers": [ref.worker], "allow_other_workers": True}
    future = context.client.submit(_stride, ref.future, start, step, pure=False, **where)
    return replace(ref, future=future, rows=len(range(start, ref.rows, step)))


def _check_compatible(
    own: ModelMetadata, target: ModelMetadata, name: str, target_name: str
) -> None:
    if missing := [feature for feature in target.features if feature not in own.features]:
        raise HeteroError(
            f"The feature {listed(missing)} is in {target_name}, but not in {name}. Give both the "
            "same `features`."
        )
    if own.missing != target.missing:
        raise HeteroError(
            f"`missing` is {target.missing!r} for {target_name}, but {own.missing!r} for {name}. "
            "Give `make_dmatrix` the same value for both."
        )
    texts = [f for f in target.features if f in own.categories and f not in target.categories]
    if texts := texts + [own.label] * bool(own.classes and not target.classes):
        raise HeteroError(
            f"{listed(texts)} holds numbers in {target_name}, but text or categories in {name}. "
            "Give it the same type in both."
        )
    if unknown := categories.absent(own.classes, target.classes):
        raise HeteroError(
            f"The label has the class {listed(unknown)} in {name}, but only "
            f"{listed(target.classes)} in {target_name}. Drop those rows, or train on that class "
            "too."
        )


def _levels_of(metadata: ModelMetadata) -> dict[int, Levels]:
    found = {key: metadata.categories.get(name) for key, name in enumerate(metadata.features)}
    found[LABEL] = metadata.classes or None
    return {key: tuple(levels) for key, levels in found.items() if levels is not None}


def _slice(partition: Partition, start: int, stop: int) -> Partition:
    return {"data": partition["data"][start:stop]}


def _stride(partition: Partition, start: int, step: int) -> Partition:
    rows = partitions.select_rows(disk.load(partition), slice(start, None, step))
    rows = {name: x if name == "statistics" else x.copy() for name, x in rows.items()}
    disk.release_pages(partition)
    rows = partitions.to_host(rows)
    return disk.store(rows) if disk.is_stored(partition) else rows


def _reencode(partition: Partition, encoding: Encoding) -> Partition:
    new = partitions.reencode(disk.load(partition), encoding.order, encoding.levels)
    return disk.store(new) if disk.is_stored(partition) else new


def _fingerprint(partition: Partition) -> int:
    checksum = checksums.fingerprint(disk.load(partition))
    disk.release_pages(partition)
    return checksum
