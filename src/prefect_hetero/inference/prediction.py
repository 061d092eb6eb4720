"""The `predict` task, which scores a Dask dataframe partition by partition."""

import functools
import os
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import dask.dataframe as dd
import xgboost
from prefect import task
from prefect.blocks.core import Block
from prefect.cache_policies import NO_CACHE

from prefect_hetero._compat.dataframes import meta_of
from prefect_hetero._compat.provenance import bookkeeping_columns
from prefect_hetero.clusters.gpus import usable_gpu
from prefect_hetero.data.backends import as_dask_frame
from prefect_hetero.data.columns import dtypes_of, find, listed
from prefect_hetero.data.devices import moved
from prefect_hetero.dataset.packing import pack_margins, pack_table
from prefect_hetero.dataset.partitions import Partition
from prefect_hetero.dataset.transfer import shareable
from prefect_hetero.diagnostics.progress import log_notice
from prefect_hetero.execution.cudf_frames import InPlace
from prefect_hetero.models import categories
from prefect_hetero.models.columns import check_numeric
from prefect_hetero.models.loading import as_model
from prefect_hetero.models.metadata import ModelMetadata
from prefect_hetero.models.model import Model, internals_of
from prefect_hetero.models.scoring import Output, check_output, match_features, score_rows
from prefect_hetero.placement.builtin import builtin
from prefect_hetero.placement.context import current_context
from prefect_hetero.placement.pinning import pin, unpin
from prefect_hetero.placement.pools import GPU_MARKER
from prefect_hetero.run_store.shared import Shared


@task(cache_policy=NO_CACHE, persist_result=False)
@builtin
def predict(
    model: Model | xgboost.Booster | str | os.PathLike[str],
    frame: Any,
    *,
    keep: Iterable[Hashable] = (),
    output: Output | None = None,
    storage: Block | str | None = None,
) -> dd.DataFrame:
    """Return a lazy dataframe of the `keep` columns and `prediction`, aligned with `frame`.

    Features are found by name, and a model that stopped early predicts with its best round. The
    work is done on the CPU workers, unless the task is tagged `gpu` or the frame is cuDF.

    Args:
        model: A `Model`, an `xgboost.Booster`, or the path or URL of either.
        frame: The rows to score.
        keep: Columns to copy beside each prediction, such as an id.
        output: By default, `prediction` is the class if there are several or they are text, and
            otherwise the model's own output, such as the probability of a 1. With "class" it is
            always the class, and with "margin" the raw score. "probability" gives the class and
            a column for each class, and "contributions" adds each feature's SHAP value.
        storage: The Block with the credentials for the model's URL.
    """
    model = as_model(model, storage, "predict")
    given = InPlace.of(as_dask_frame(frame, "predict"))
    frame = given.frame
    check_output(model, output)
    kept = list(dict.fromkeys(find(keep, dtypes_of(frame), "`keep`")))
    scorer = Scorer.of(model, given, kept)
    meta = score_rows(model, meta_of(frame), kept, output)
    scored = scorer.packed(frame, kept).map_partitions(
        functools.partial(_score_partition, scorer=scorer, kept=kept, output=output),
        meta=meta,
        enforce_metadata=False,
        token="predict",
    )
    result: dd.DataFrame = given.result(scored)
    return result


def _score_partition(
    packed: Partition, scorer: "Scorer", kept: list[Hashable], output: Output | None
) -> Any:
    inputs = scorer.inputs(packed) if "data" in packed else ()
    return score_rows(scorer.model.get(), packed["others"], kept, output, *inputs)


@dataclass(frozen=True)
class Scorer:
    """Applies a model to the partitions of a frame, for `predict` and `evaluate`.

    It is small enough to put in a task graph. Each worker fetches and loads the model once.

    Attributes:
        metadata: Shared separately, because workers that only pack rows do not need the model.
        features: The frame's column for each of the model's features.
        base_margin: The frame's columns of base margins.
        use_gpu: Whether to score on the GPU, if the worker has one.
    """

    model: Shared[Model]
    metadata: Shared[ModelMetadata]
    features: list[Hashable]
    base_margin: list[Hashable]
    use_gpu: bool

    @classmethod
    def of(cls, model: Model, given: InPlace, others: Collection[Hashable]) -> "Scorer":
        """Match a model to a frame. `others` are the non-feature columns that the caller uses."""
        metadata, dtypes = internals_of(model).metadata, dtypes_of(given.frame)
        features = match_features(metadata, dtypes, {*others, *bookkeeping_columns(given.frame)})
        if metadata.by_position:
            log_notice(
                f"The model has no names for its features. It takes {listed(features)}, in order."
            )
        margins = find(metadata.base_margin, dtypes, "base margin")
        pairs = zip(features, metadata.features, strict=True)
        check_numeric(
            dtypes,
            [*(column for column, name in pairs if name not in metadata.categories), *margins],
            "column that the model knows as numbers must hold numbers",
            "Prepare it as it was for training.",
        )
        context = current_context()
        use_gpu = given.is_cudf or bool(context and GPU_MARKER in context.annotation.pool)
        return cls(Shared(model), Shared(metadata), features, margins, use_gpu)

    def packed(self, frame: dd.DataFrame, others: Sequence[Hashable]) -> Any:
        """Return lazy partitions of float32 rows, with the other columns beside them.

        When scoring on the GPU pool, packing stays in the pool that produced the frame, because a
        GPU worker has only one thread.
        """
        frame, producer = unpin(frame) if self.use_gpu else (frame, None)
        columns = list(dict.fromkeys([*self.features, *self.base_margin, *others]))
        packed = frame[columns].map_partitions(
            functools.partial(self._pack, others=list(dict.fromkeys(others))),
            meta=(None, object),
            enforce_metadata=False,
            token="pack",
        )
        return pin(packed, producer) if producer else packed

    def inputs(self, packed: Partition) -> tuple[Any, Any]:
        """Return a packed partition's rows and base margins, on the device that scores them."""
        on_gpu = self.use_gpu and usable_gpu() is not None
        margins = moved(packed["base_margin"], on_gpu) if self.base_margin else None
        return moved(packed["data"], on_gpu), margins

    def _pack(self, partition: Any, others: list[Hashable]) -> Partition:
        packed = {"others": partition[others]}
        if not len(partition):
            return packed
        metadata = self.metadata.get()
        codes = {
            column: categories.encode(partition[column], column, metadata.categories[name])
            for column, name in zip(self.features, metadata.features, strict=True)
            if name in metadata.categories
        }
        packed["data"] = pack_table(partition, self.features, "feature", codes)
        if self.base_margin:
            packed["base_margin"] = pack_margins(partition, self.base_margin)
        return shareable(packed)
