"""Scoring in one process: matches columns to features, and turns scores into a dataframe."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping
from importlib import import_module
from typing import Any, Literal, get_args

import numpy as np

from prefect_hetero.data.columns import find, listed
from prefect_hetero.data.devices import is_on_gpu, moved
from prefect_hetero.errors import HeteroError
from prefect_hetero.models.engines import Score
from prefect_hetero.models.metadata import ModelMetadata
from prefect_hetero.models.model import Model, internals_of

Output = Literal["class", "probability", "margin", "contributions"]

_COLUMN = "prediction"


def match_features(
    metadata: ModelMetadata, dtypes: Mapping[Hashable, Any], others: Collection[Hashable]
) -> list[Hashable]:
    """Return the frame's column for each feature: by name, or in order if there are no names."""
    if not metadata.by_position or set(metadata.features) <= set(map(str, dtypes)):
        return find(metadata.features, dtypes, "feature")
    rest = [name for name in dtypes if name not in others]
    if len(rest) != len(metadata.features):
        raise HeteroError(
            f"The model has no names for its {len(metadata.features)} features, so the data must "
            f"have just those, in order, beside the columns that are kept. It has {len(rest)}: "
            f"{listed(rest)}. Select the features first, or name them f0, f1 and so on."
        )
    return rest


def check_output(model: Model, output: Output | None) -> None:
    """Raise if this model cannot give the requested kind of output."""
    engine = internals_of(model).engine
    possible = [name for name in get_args(Output) if name in engine.scores]
    possible = ["class"] * bool(model.classes) + possible
    if output is not None and output not in possible:
        raise HeteroError(
            f"This {engine.purpose} model cannot give the output {output!r}. Leave "
            f"`output` out, or choose from {listed(possible)}."
        )


def score_rows(
    model: Model,
    partition: Any,
    keep: list[Hashable],
    output: Output | None,
    rows: Any = None,
    base_margin: Any = None,
) -> Any:
    """Return a dataframe of the kept columns and the predictions.

    Args:
        model: The model to score with.
        partition: A pandas or cuDF frame. The result has the same index and backend.
        keep: The columns of `partition` to copy to the result.
        output: As in `predict`.
        rows: The encoded features, as a float32 NumPy or CuPy array. None for an empty partition.
        base_margin: The margin that each row's prediction starts from.
    """
    internals = internals_of(model)
    engine = internals.engine

    def score(what: Score) -> Any:
        if rows is not None:
            return engine.score(rows, what, base_margin)
        terms = [len(model.features) + 1] * (what == "contributions")
        return np.empty((0, engine.width, *terms), engine.dtype)

    on_gpu = is_on_gpu(partition)
    library = import_module("cudf" if on_gpu else "pandas")
    columns = _prediction_columns(model, output, score)
    names = Counter([*map(str, keep), *(name for name, _ in columns)])
    if repeated := [name for name, count in names.items() if count > 1]:
        raise HeteroError(
            f"The result would have two columns named {listed(repeated)}. Rename the one in the "
            "data first."
        )
    predicted = {name: moved(values, on_gpu) for name, values in columns}
    if internals.metadata.classes and output != "margin":
        classes = library.Series(model.classes)
        predicted[_COLUMN] = classes.take(predicted[_COLUMN]).reset_index(drop=True)
    copied = {name: partition[name].reset_index(drop=True) for name in keep}
    result = library.DataFrame(copied | predicted)
    result.index = partition.index
    return result


def _prediction_columns(
    model: Model, output: Output | None, score: Callable[[Score], Any]
) -> list[tuple[str, Any]]:
    """Return the name and the values of each predicted column, with classes as their codes."""
    internals = internals_of(model)
    engine = internals.engine
    multiclass = engine.purpose == "multiclass"
    suffixes = [f"_{name}" for name in (model.classes if multiclass else range(engine.width))]
    suffixes = suffixes if engine.width > 1 else [""]
    values = score("margin" if output == "margin" else "value")
    wants_class = output in ("class", "probability") or multiclass or internals.metadata.classes
    if wants_class and output != "margin":
        columns = [(_COLUMN, engine.classify(values).astype("int32"))]
    else:
        columns = [(_COLUMN + suffix, values[:, index]) for index, suffix in enumerate(suffixes)]
    if output == "probability":
        scores = values if engine.values_are_probabilities else score("probability")
        by_class = list(scores.T) if multiclass else [1 - scores[:, 0], scores[:, 0]]
        columns += [(f"probability_{c}", p) for c, p in zip(model.classes, by_class, strict=True)]
    if output == "contributions":
        terms = score("contributions")
        for index, suffix in enumerate(suffixes):
            names = [*(f"contribution{suffix}_{name}" for name in model.features), f"bias{suffix}"]
            columns += zip(names, terms[:, index].T, strict=True)
    return columns
