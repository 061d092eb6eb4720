"""Scores encoded rows, and turns the scores into a dataframe."""

from collections import Counter
from collections.abc import Callable, Hashable
from importlib import import_module
from typing import Any, Literal, get_args

import numpy as np

from prefect_hetero.data.columns import listed
from prefect_hetero.data.devices import is_on_gpu, moved
from prefect_hetero.errors import HeteroError
from prefect_hetero.models.engines import Score
from prefect_hetero.models.internals import ModelInternals

Output = Literal["class", "probability", "margin", "contributions"]

_COLUMN = "prediction"


def check_output(model: ModelInternals, output: Output | None) -> None:
    """Raise if this model cannot give the requested kind of output."""
    engine = model.engine
    possible = [name for name in get_args(Output) if name in engine.scores]
    possible = ["class"] * bool(model.classes) + possible
    if output is not None and output not in possible:
        raise HeteroError(
            f"This {engine.purpose} model cannot give the output {output!r}. Leave "
            f"`output` out, or choose from {listed(possible)}."
        )


def score_rows(
    model: ModelInternals,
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
    engine, features = model.engine, model.metadata.features

    def score(what: Score) -> Any:
        if rows is not None:
            return engine.score(rows, what, base_margin)
        terms = [len(features) + 1] * (what == "contributions")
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
    if model.metadata.classes and output != "margin":
        classes = library.Series(model.classes) if on_gpu else model.class_array
        taken = classes.take(predicted[_COLUMN])
        predicted[_COLUMN] = taken.reset_index(drop=True) if on_gpu else taken
    copied = {name: partition[name].reset_index(drop=True) for name in keep}
    result = library.DataFrame(copied | predicted)
    result.index = partition.index
    return result


def _prediction_columns(
    model: ModelInternals, output: Output | None, score: Callable[[Score], Any]
) -> list[tuple[str, Any]]:
    """Return the name and the values of each predicted column, with classes as their codes."""
    engine, features = model.engine, model.metadata.features
    multiclass = engine.purpose == "multiclass"
    suffixes = [f"_{name}" for name in (model.classes if multiclass else range(engine.width))]
    suffixes = suffixes if engine.width > 1 else [""]
    values = score("margin" if output == "margin" else "value")
    wants_class = output in ("class", "probability") or multiclass or model.metadata.classes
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
            names = [*(f"contribution{suffix}_{name}" for name in features), f"bias{suffix}"]
            columns += zip(names, terms[:, index].T, strict=True)
    return columns
