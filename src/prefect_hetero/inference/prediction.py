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
from prefect_hetero.dataset.partitions import Partition
from prefect_hetero.dataset.transfer import shareable
from prefect_hetero.diagnostics.progress import log_notice, warn
from prefect_hetero.execution.cudf_frames import InPlace
from prefect_hetero.models.columns import is_numeric
from prefect_hetero.models.encoding import Encoder, Inputs
from prefect_hetero.models.loading import as_model
from prefect_hetero.models.model import Model, internals_of
from prefect_hetero.models.scoring import Output, check_output, score_rows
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
    missing: float | str | None = None,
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
        missing: The value that means "missing" in the features, for a model from elsewhere that
            was trained with one. Our own models keep theirs.
    """
    model = as_model(model, storage, "predict")
    given = InPlace.of(as_dask_frame(frame, "predict"))
    frame = given.frame
    check_output(internals_of(model), output)
    kept = list(dict.fromkeys(find(keep, dtypes_of(frame), "`keep`")))
    scorer = Scorer.of(model, given, kept, missing)
    meta = score_rows(internals_of(model), meta_of(frame), kept, output)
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
    return score_rows(internals_of(scorer.model.get()), packed["others"], kept, output, *inputs)


@dataclass(frozen=True)
class Scorer:
    """Applies a model to the partitions of a frame, for `predict` and `evaluate`.

    It is small enough to put in a task graph. Each worker fetches and loads the model once.

    Attributes:
        encoder: Shared separately, because workers that only pack rows do not need the model.
        columns: The frame's columns that the model takes.
        use_gpu: Whether to score on the GPU, if the worker has one.
    """

    model: Shared[Model]
    encoder: Shared[Encoder]
    columns: Inputs
    use_gpu: bool

    @classmethod
    def of(
        cls, model: Model, given: InPlace, others: Collection[Hashable], missing: object = None
    ) -> "Scorer":
        """Match a model to a frame. `others` are the non-feature columns that the caller uses."""
        metadata, dtypes = internals_of(model).metadata, dtypes_of(given.frame)
        encoder = Encoder(metadata, missing)
        columns = encoder.match(dtypes, {*others, *bookkeeping_columns(given.frame)})
        columns.check_types(dtypes)
        if metadata.by_position:
            taken = listed(columns.features)
            log_notice(f"The model has no names for its features. It takes {taken}, in order.")
        if unmatchable := [name for name in encoder.only_text(columns) if is_numeric(dtypes[name])]:
            warn(
                f"The model knows {listed(unmatchable)} as text, but the data has numbers there, "
                "so each counts as missing. Prepare it as it was for training."
            )
        context = current_context()
        use_gpu = given.is_cudf or bool(context and GPU_MARKER in context.annotation.pool)
        return cls(Shared(model), Shared(encoder), columns, use_gpu)

    def packed(self, frame: dd.DataFrame, others: Sequence[Hashable]) -> Any:
        """Return lazy partitions of float32 rows, with the other columns beside them.

        When scoring on the GPU pool, packing stays in the pool that produced the frame, because a
        GPU worker has only one thread.
        """
        frame, producer = unpin(frame) if self.use_gpu else (frame, None)
        columns = list(dict.fromkeys([*self.columns.all, *others]))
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
        margins = moved(packed["base_margin"], on_gpu) if "base_margin" in packed else None
        return moved(packed["data"], on_gpu), margins

    def _pack(self, partition: Any, others: list[Hashable]) -> Partition:
        packed = {"others": partition[others]}
        if not len(partition):
            return packed
        return shareable(packed | self.encoder.get().encode(partition, self.columns))
