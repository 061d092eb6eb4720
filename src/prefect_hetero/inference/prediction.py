"""Scores a dataframe, partition by partition."""

import functools
import os
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from importlib import import_module
from typing import Any, Literal, get_args

import dask.dataframe as dd
import numpy as np
import xgboost
from prefect import task
from prefect.cache_policies import NO_CACHE

from prefect_hetero.data.backends import as_dask_frame
from prefect_hetero.data.columns import dtypes_of, find, listed
from prefect_hetero.data.devices import is_on_gpu, moved
from prefect_hetero.dataset.partitions import Part
from prefect_hetero.errors import HeteroError
from prefect_hetero.execution.cudf_frames import InPlace
from prefect_hetero.inference.scoring import Scorer
from prefect_hetero.models.engines import Score
from prefect_hetero.models.model import Model, as_model, internals_of

Output = Literal["class", "probability", "margin", "contributions"]

_COLUMN = "prediction"


@task(cache_policy=NO_CACHE, persist_result=False)
def predict(
    model: Model | xgboost.Booster | str | os.PathLike[str],
    frame: Any,
    *,
    keep: Iterable[Hashable] = (),
    output: Output | None = None,
    storage: Any = None,
) -> dd.DataFrame:
    """Return a lazy dataframe of the `keep` columns and `prediction`, row for row with `frame`.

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
    _check_output(model, output)
    kept = list(dict.fromkeys(find(keep, dtypes_of(frame), "`keep`")))
    scorer = Scorer.of(model, given, kept)
    meta = _result(model, frame._meta, kept, output, functools.partial(_no_scores, model))
    scored = scorer.packed(frame, kept).map_partitions(
        functools.partial(_score, scorer=scorer, kept=kept, output=output),
        meta=meta,
        enforce_metadata=False,
        token="predict",
    )
    result: dd.DataFrame = given.result(scored)
    return result


def _check_output(model: Model, output: Output | None) -> None:
    possible = [name for name in get_args(Output) if name in internals_of(model).engine.scores]
    possible = ["class"] * bool(model.classes) + possible
    if output is not None and output not in possible:
        raise HeteroError(
            f"This {internals_of(model).engine.purpose} model cannot give the output {output!r}. Leave "
            f"`output` out, or choose from {listed(possible)}."
        )


def _score(packed: Part, scorer: Scorer, kept: list[Hashable], output: Output | None) -> Any:
    model, partition = scorer.model.get(), packed["others"]
    if "data" not in packed:
        return _result(model, partition, kept, output, functools.partial(_no_scores, model))
    rows, margins = scorer.inputs(packed)
    return _result(
        model,
        partition,
        kept,
        output,
        lambda what: internals_of(model).engine.score(rows, what, margins),
    )


def _no_scores(model: Model, what: Score) -> Any:
    terms = [len(model.features) + 1] * (what == "contributions")
    return np.empty((0, internals_of(model).engine.width, *terms), internals_of(model).engine.dtype)


def _result(
    model: Model,
    partition: Any,
    kept: list[Hashable],
    output: Output | None,
    score: Callable[[Score], Any],
) -> Any:
    on_gpu = is_on_gpu(partition)
    library = import_module("cudf" if on_gpu else "pandas")
    columns = _columns(model, output, score)
    names = Counter([*map(str, kept), *(name for name, _ in columns)])
    if repeated := [name for name, count in names.items() if count > 1]:
        raise HeteroError(
            f"The result would have two columns named {listed(repeated)}. Rename the one in the "
            "data first."
        )
    made = {name: moved(values, on_gpu) for name, values in columns}
    if internals_of(model).metadata.classes and output != "margin":
        made[_COLUMN] = library.Series(model.classes).take(made[_COLUMN]).reset_index(drop=True)
    copied = {name: partition[name].reset_index(drop=True) for name in kept}
    result = library.DataFrame(copied | made)
    result.index = partition.index
    return result


def _columns(
    model: Model, output: Output | None, score: Callable[[Score], Any]
) -> list[tuple[str, Any]]:
    """Return the result's own columns by name, with classes as their codes."""
    engine = internals_of(model).engine
    by_class = engine.purpose == "multiclass"
    tails = [f"_{name}" for name in (model.classes if by_class else range(engine.width))]
    tails = tails if engine.width > 1 else [""]
    values = score("margin" if output == "margin" else "value")
    wants_class = (
        output in ("class", "probability") or by_class or internals_of(model).metadata.classes
    )
    if wants_class and output != "margin":
        columns = [(_COLUMN, engine.classify(values).astype("int32"))]
    else:
        columns = [(_COLUMN + tail, values[:, at]) for at, tail in enumerate(tails)]
    if output == "probability":
        chances = values if engine.values_are_probabilities else score("probability")
        each = list(chances.T) if by_class else [1 - chances[:, 0], chances[:, 0]]
        columns += [(f"probability_{c}", p) for c, p in zip(model.classes, each, strict=True)]
    if output == "contributions":
        terms = score("contributions")
        for at, tail in enumerate(tails):
            names = [*(f"contribution{tail}_{name}" for name in model.features), f"bias{tail}"]
            columns += zip(names, terms[:, at].T, strict=True)
    return columns
