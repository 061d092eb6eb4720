"""A metric that is the user's own function: what it is given, and how it is called. No I/O."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal, Self

import numpy as np

from prefect_hetero.data.columns import listed
from prefect_hetero.errors import HeteroError
from prefect_hetero.models.model import Model, internals_of

# One worker holds them all, and scikit-learn's metrics need up to about 100 bytes for each.
MAX_PREDICTIONS = 20_000_000

Response = Literal["value", "probability", "margin", "class"]

# What a classifier gives to a function, by the name of the function's second parameter.
_BY_PARAMETER: dict[str, Response] = {
    **dict.fromkeys(("y_score", "y_proba", "y_prob"), "probability"),
    **dict.fromkeys(("y_class", "labels_pred"), "class"),
    "pred_decision": "margin",
}
# In these metrics of scikit-learn's, that name does not tell.
_BY_SKLEARN_NAME: dict[str, Response] = {
    **dict.fromkeys(("log_loss", "d2_log_loss_score"), "probability"),
    **dict.fromkeys(("accuracy_score", "balanced_accuracy_score", "cohen_kappa_score"), "class"),
    **dict.fromkeys(("f1_score", "fbeta_score", "precision_score", "recall_score"), "class"),
    **dict.fromkeys(("hamming_loss", "jaccard_score", "zero_one_loss"), "class"),
    "matthews_corrcoef": "class",
}


def name_of(function: Callable[..., Any]) -> str:
    inner = _without_partial(function)
    return str(getattr(inner, "__name__", type(inner).__name__))


@dataclass(frozen=True)
class UserMetric:
    """A function of the labels and the predictions of all rows.

    Attributes:
        response: The kind of prediction that it is given.
        classes: The model's classes, if it has any.
    """

    name: str
    function: Callable[..., Any]
    response: Response
    classes: list[Any]

    @classmethod
    def of(cls, name: str, function: Callable[..., Any], model: Model, weighted: bool) -> Self:
        """Decide what the function is given. Raise if it cannot be called with that."""
        signature = checked_signature(name, function, weighted)
        response, classes = _choose_response(name, function, signature, model), model.classes
        if len(classes) == 2 and "pos_label" in signature.parameters:
            chosen = getattr(function, "keywords", {}).get("pos_label", classes[1])
            if response != "class" and chosen != classes[1]:
                raise HeteroError(
                    f"The metric {name!r} gets the scores of the class {classes[1]!r}, but its "
                    f"`pos_label` is {chosen!r}. Leave `pos_label` out."
                )
            function = functools.partial(function, pos_label=chosen if response == "class" else 1)
        return cls(name, function, response, classes)

    def arguments(self) -> str:
        """Say what the function is given."""
        if not self.classes:
            return "the labels and the predicted values"
        if self.response == "class":
            return "the true and the predicted classes"
        score = "probability" if self.response == "probability" else "score"
        if len(self.classes) == 2:
            return f"the label as 1 for {self.classes[1]!r} and 0 otherwise, and the {score} of a 1"
        return f"the label's position among {listed(self.classes)}, and the {score} of each"

    def __call__(self, partitions: Sequence[Mapping[str, Any]]) -> float:
        """Call the function on the "label", "weight" and predictions of all partitions."""
        rows = {key: np.concatenate([each[key] for each in partitions]) for key in partitions[0]}
        labels, predicted = rows["label"], rows[self.response]
        if self.response == "class":
            classes = np.array(self.classes, object if isinstance(self.classes[0], str) else None)
            labels, predicted = (classes[x.round().astype(int)] for x in (labels, predicted * 1))
        else:
            labels = labels.astype(int) if self.classes and not (labels % 1).any() else labels
            predicted = predicted[:, 0] if predicted.shape[1] == 1 else predicted
        options = {"sample_weight": rows["weight"]} if "weight" in rows else {}
        try:
            value = self.function(labels, predicted, **options)
        except Exception as error:
            hint = (
                " Name its second parameter `y_class` for classes, or `y_proba` for probabilities."
            )
            raise HeteroError(
                f"The metric {self.name!r} failed with {type(error).__name__}: "
                f"{str(error).rstrip('.')}. It was given {self.arguments()}."
                + hint
                * bool(self.classes)
            ) from error
        if not isinstance(value.item() if getattr(value, "shape", None) == () else value, Real):
            raise HeteroError(
                f"The metric {self.name!r} must return one number, but returned a "
                f"{type(value).__name__}. Give a function for each number."
            )
        return float(value)


def check_size(metric: UserMetric, rows: int, width: int) -> None:
    """Raise if there are more predictions than one worker should hold."""
    limit = MAX_PREDICTIONS // (1 if metric.response == "class" else width)
    if rows > limit:
        raise HeteroError(
            f"The metric {metric.name!r} is a function, which gets all rows on one worker. That "
            f"is limited to {limit:,} rows, but the data has {rows:,}. Evaluate it on a sample, "
            "or use a built-in metric, which has no limit."
        )


def _without_partial(function: Callable[..., Any]) -> Callable[..., Any]:
    return function.func if isinstance(function, functools.partial) else function


def checked_signature(name: str, function: Callable[..., Any], weighted: bool) -> inspect.Signature:
    try:
        signature = inspect.signature(function)
        signature.bind(None, None, **({"sample_weight": None} if weighted else {}))
    except (TypeError, ValueError) as error:
        weights = ", sample_weight=weights" * weighted
        raise HeteroError(
            f"The metric {name!r} is called as `f(y_true, y_pred{weights})`, but cannot be: "
            f"{error}. Change its parameters{', or leave `weight` out' * weighted}."
        ) from None
    return signature


def _choose_response(
    name: str, function: Callable[..., Any], signature: inspect.Signature, model: Model
) -> Response:
    """Return what the function asks for, or else what `predict` gives by default."""
    engine, metadata = internals_of(model).engine, internals_of(model).metadata
    parameter = [*signature.parameters, ""][1]
    asked = _BY_PARAMETER.get(parameter)
    if str(getattr(_without_partial(function), "__module__", "")).startswith("sklearn."):
        asked = _BY_SKLEARN_NAME.get(name_of(function), asked)
    if asked is None:
        if engine.purpose == "multiclass" or metadata.classes:
            return "class"
        return "probability" if engine.values_are_probabilities else "value"
    if asked in engine.scores or (asked == "class" and model.classes):
        return asked
    # Any score can rank rows, and a regression such as reg:logistic may predict probabilities.
    if asked == "probability" and (parameter == "y_score" or not model.classes):
        return "value"
    raise HeteroError(
        f"The metric {name!r} takes each row's {asked}, which this {engine.purpose} model does "
        "not predict. Choose another metric."
    )
