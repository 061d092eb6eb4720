"""Turns a frame into a `Dataset` that keeps its rows' order, for estimators with no label."""

import hashlib
import uuid
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import dask.dataframe as dd

from prefect_hetero.dataset import checksums, packing, partitions
from prefect_hetero.dataset.dataset import Dataset, PartitionRef
from prefect_hetero.dataset.determinism import check_same_rows, not_deterministic
from prefect_hetero.dataset.partitions import Partition, Statistics
from prefect_hetero.dataset.pipeline import compute_each, persist_partitions
from prefect_hetero.dataset.scatter import describe, warn_if_imprecise
from prefect_hetero.execution.cudf_frames import unconverted
from prefect_hetero.models.columns import Columns
from prefect_hetero.placement.annotation import PlacementAnnotation
from prefect_hetero.placement.context import PlacementContext
from prefect_hetero.placement.pinning import unpin
from prefect_hetero.run_store.plugin import RunStore

_STEP = "this estimator"


def pack_in_order(
    frame: dd.DataFrame,
    features: Sequence[Hashable],
    context: PlacementContext,
    keep: Sequence[Hashable] = (),
) -> Dataset:
    """Pack numeric features with no label, into one partition for each of the frame's.

    The partitions stay in the frame's own pool, for `Dataset.split_in_order` to assign to workers.
    Each also holds the `keep` columns, as a pandas frame under "kept".
    """
    frame, producer = unpin(frame)
    columns, client = Columns(tuple(features), label=None), context.client
    packer = context.on_behalf_of(producer) if producer else context
    departures = context.ask(RunStore.departures)
    source = unconverted(frame)[list(dict.fromkeys([*features, *keep]))]
    pack = _Pack(list(features), list(keep), context.annotation)
    packed = source.map_partitions(pack, meta=(None, object), enforce_metadata=False, token="pack")
    with packer.entered():
        futures = persist_partitions(packed.optimize(), client)
        measured = client.gather(
            client.map(partitions.statistics_of, futures, key="frame_statistics", pure=False)
        )
    if context.ask(RunStore.departures) > departures:
        again = compute_each(source, packer, _checksum, list(features))
        if again != [each.checksum for each in measured]:
            raise not_deterministic(_STEP)
    total = Statistics.combine(measured)
    warn_if_imprecise(total)
    refs = [PartitionRef(future, each.rows) for future, each in zip(futures, measured, strict=True)]
    return Dataset(refs, describe(frame, columns, total), total, producer=producer)


@dataclass
class _Pack:
    features: list[Hashable]
    keep: list[Hashable]
    annotation: PlacementAnnotation
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    def __call__(self, rows: Any, partition_info: Any = None) -> Partition:
        partition = packing.pack_unlabelled(rows, self.features, self.keep)
        hashes, name = checksums.row_hashes(partition), f"{self.token}-{partition_info['number']}"
        # These rows are sliced and named by their position, so their order counts too.
        context = PlacementContext(self.annotation, folder="")
        check_same_rows(context, name, hashlib.sha256(hashes.data).hexdigest(), _STEP)
        checksum = checksums.of_rows(partition, hashes)
        return partition | {"statistics": replace(partition["statistics"], checksum=checksum)}


def _checksum(rows: Any, features: list[Hashable]) -> str:
    partition = packing.pack_unlabelled(rows, features, [])
    return checksums.of_rows(partition, checksums.row_hashes(partition))
