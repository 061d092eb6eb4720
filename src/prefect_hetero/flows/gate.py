"""The quality gate: scores a new model against a floor, and against the current model."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, TypeAlias

import xgboost
from prefect import get_run_logger
from pydantic import Field

from prefect_hetero.dataset.dataset import Dataset
from prefect_hetero.errors import HeteroError
from prefect_hetero.flows.days import TRAINING_DAYS_NOTE, Days, show_days
from prefect_hetero.flows.preparing import PREPARE_NOTE, mismatch_warning
from prefect_hetero.inference.evaluation import choose_metrics, evaluate
from prefect_hetero.inference.metrics import AREAS, NAMES, check_metric_name, higher_is_better
from prefect_hetero.models.files import Folder, Latest
from prefect_hetero.models.loading import load_model
from prefect_hetero.models.model import Model
from prefect_hetero.report.current import reach
from prefect_hetero.training.xgboost.parameters import with_objective

if TYPE_CHECKING:
    Metric: TypeAlias = str
else:
    # The UI's form offers a list, and a text field for what a list cannot hold.
    _Listed = Annotated[Literal[NAMES], Field(title="From the list")]
    Metric = _Listed | Annotated[str, Field(title="By name, such as ndcg@10")]

# The parameters that decide what a model's scores are.
_KIND = ("objective", "num_class", "quantile_alpha", "expectile_alpha")
# These are the same whichever of two classes is the positive one.
_SYMMETRIC = ("auc", "logloss", "accuracy", "rmse", "mae", "r2")


@dataclass(frozen=True)
class Verdict:
    """The gate's result.

    Attributes:
        figures: The entries `gate` and `comparison` of `report.json`.
        reason: Why the model has failed, or "" if it has passed.
    """

    figures: Mapping[str, Any]
    reason: str = ""


UNCHECKED = Verdict({"gate": None, "comparison": None})


@dataclass(frozen=True)
class Gate:
    """What a new model must reach on the validation rows.

    Attributes:
        tolerance: By what fraction of the current model's score the new one may be worse.
        floor: The worst score that passes. For a loss it is a ceiling.
    """

    metric: str
    tolerance: float = 0
    floor: float | None = None

    @classmethod
    def of(
        cls, metric: str | None, tolerance: float, floor: float | None, group: str | None
    ) -> Self | None:
        """Return the gate that a flow's parameters ask for, unless no model could pass it."""
        if not metric:
            if floor is not None:
                raise HeteroError("`floor` is a score by some metric. Name that one as `compare`.")
            return None
        check_metric_name(metric)
        if metric.startswith("ndcg") and not group:
            raise HeteroError(f"{metric} needs each row's query. Name that column as `group`.")
        perfect = 1 if higher_is_better(metric) else 0
        if floor is not None and not (math.isfinite(floor) and reaches(metric, perfect, floor)):
            raise HeteroError(
                f"`floor` must be a score that a model can reach, but is {floor:g}, and the best "
                f"possible {metric} is {perfect}."
            )
        return cls(metric, tolerance, floor)

    def check_fit(self, params: Mapping[str, Any] | None, dataset: Dataset) -> None:
        """Raise if the metric cannot measure the kind of model that is about to be trained."""
        params, _ = with_objective(params or {}, dataset.metadata, dataset.statistics)
        kind = {k: v for k, v in params.items() if k in _KIND}
        untrained = xgboost.Booster({**kind, "num_feature": len(dataset.metadata.features)})
        model, unfit = Model(untrained, None, dataset.metadata), "`compare` does not fit the model."
        try:
            choose_metrics(model, [self.metric])
        except HeteroError as error:
            raise HeteroError(f"{unfit} {error}") from None
        low, high = dataset.statistics.min_label, dataset.statistics.max_label
        if self.metric in AREAS and not model.classes and (low < 0 or high > 1):
            raise HeteroError(
                f"{unfit} {self.metric} needs classes, or a label from 0 to 1, but the label runs "
                f"from {low:g} to {high:g}. Choose a metric such as rmse."
            )

    def judge(
        self,
        model: Model,
        root: Folder,
        current: Latest | None,
        scoring: Mapping[str, Any],
        validation_days: Days,
    ) -> Verdict:
        """Score a model, and the current one if given, on the same rows.

        Args:
            model: The new model.
            root: The folder that holds `latest`.
            current: The run to compare with.
            scoring: The arguments of `evaluate` that give the rows and their columns.
            validation_days: The days of those rows, if they come from the window.
        """
        if current is None and self.floor is None:
            return UNCHECKED
        new, comparison = self._score(model, scoring), None
        get_run_logger().info("The new model's %s is %.5g.", self.metric, new)
        reasons = [self.floor_failure(new)]
        if current and math.isfinite(new):
            folder = root.child(current.folder)
            try:
                other = reach(folder, load_model)
                old = self._score_current(other, model, scoring)
            except HeteroError as error:
                reasons.append(
                    f"The current model, in {folder}, cannot be scored on these validation rows: "
                    f"{error} To replace it without a comparison, run once with `compare` empty."
                )
            else:
                if caveat := overlap_warning(other.notes, current, validation_days):
                    get_run_logger().warning("%s", caveat)
                reasons.append(worse := self.comparison_failure(new, old, caveat))
                comparison = {"metric": self.metric, "new": new, "current": old}
                comparison |= {"against": str(folder), "passed": not worse}
                comparison |= {"warning": caveat} if caveat else {}
        reason = " ".join(filter(None, reasons))
        gate = {"metric": self.metric, "score": new, "floor": self.floor}
        gate |= {"passed": not reason, "reason": reason}
        return Verdict({"gate": gate, "comparison": comparison}, reason)

    def floor_failure(self, score: float) -> str:
        """Return why a score fails whatever the current model's is, or "" if it does not."""
        found = f"The new model's {self.metric} is {score:.5g}"
        if not math.isfinite(score):
            return f"{found}, which never passes. Check the labels of the validation rows."
        if self.floor is None or reaches(self.metric, score, self.floor):
            return ""
        bound = "at least" if higher_is_better(self.metric) else "at most"
        return f"{found}, but `floor` asks for {bound} {self.floor:g}."

    def comparison_failure(self, new: float, current: float, caveat: str = "") -> str:
        """Return why a score is too much worse than the current one, or "" if it is not."""
        if is_good_enough(self.metric, new, current, self.tolerance):
            return ""
        found = (
            f"The new model's {self.metric} is {new:.5g}, but the current one's is {current:.5g}."
        )
        remedy = "To accept that, run again with a higher `tolerance`."
        return " ".join(filter(None, [found, caveat, remedy]))

    def _score(self, model: Model, scoring: Mapping[str, Any]) -> float:
        return float(evaluate.submit(model, metrics=[self.metric], **scoring).result()[self.metric])

    def _score_current(self, current: Model, new: Model, scoring: Mapping[str, Any]) -> float:
        check_same_positive(self.metric, current.classes, new.classes)
        steps = (model.notes.get(PREPARE_NOTE, "") for model in (current, new))
        if warning := mismatch_warning(*steps):
            get_run_logger().warning("Scoring the current model: %s", warning)
        score = self._score(current, scoring)
        get_run_logger().info("The current model's %s is %.5g.", self.metric, score)
        return score


def reaches(metric: str, score: float, floor: float) -> bool:
    """Return whether a score is as good as a floor, or better."""
    return score >= floor if higher_is_better(metric) else score <= floor


def is_good_enough(metric: str, new: float, current: float, tolerance: float) -> bool:
    """Return whether a score is no worse than the current one, within a relative tolerance."""
    if not math.isfinite(new) or not math.isfinite(current):
        return math.isfinite(new)
    loss = current - new if higher_is_better(metric) else new - current
    return loss <= tolerance * abs(current)


def check_same_positive(metric: str, current: list[Any], new: list[Any]) -> None:
    """Raise if a metric means different things for two binary models with these classes."""
    if len(current) == len(new) == 2 and current[1] != new[1] and metric not in _SYMMETRIC:
        raise HeteroError(
            f"Its positive class is {current[1]!r}, but the new model's is {new[1]!r}, so their "
            f"{metric} cannot be compared. Give the same `positive`, or compare by auc."
        )


def overlap_warning(notes: Mapping[str, str], run: Latest, validation_days: Days) -> str:
    """Return a warning if the model of a run was trained on days that now validate, or else ""."""
    # A model that was trained with no window has seen its own day.
    first, _, last = notes.get(TRAINING_DAYS_NOTE, str(run.day)).partition(" to ")
    if not (seen := [day for day in validation_days if first <= str(day) <= (last or first)]):
        return ""
    return (
        f"The current model was trained on {show_days(seen)}, which this run validates on, so its "
        "score is better than it would be on new rows."
    )
