"""XGBoost as a kind of model."""

import json
import re
import threading
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, Self

import xgboost

from prefect_hetero.data.devices import arrays_for, is_on_gpu
from prefect_hetero.errors import HeteroError
from prefect_hetero.models.engines import Engine, Purpose, Score
from prefect_hetero.models.metadata import ENCODING, ModelMetadata

_ATTRIBUTE = "prefect_hetero"
_FORMAT_VERSION = 1
_PURPOSES: dict[str, Purpose] = {"binary": "binary", "multi": "multiclass", "rank": "ranking"}


class XGBoostEngine(Engine):
    """Scores with a booster's best round, on the device where the rows are."""

    kind = "xgboost"
    file = "model.ubj"
    estimator: xgboost.Booster

    def __init__(self, booster: xgboost.Booster) -> None:
        learner = json.loads(booster.save_config())["learner"]
        sizes = learner["learner_model_param"]
        self.estimator = booster
        self.objective: str = learner["objective"]["name"]
        self.purpose = _PURPOSES.get(self.objective.partition(":")[0], "regression")
        self.width = max(int(sizes["num_class"]), int(sizes["num_target"]), 1)
        if self.purpose == "binary" and self.width > 1:
            # Several yes-or-no labels at once: their probabilities are plain values to us.
            self.purpose = "regression"
        self.scores = frozenset[Score]({"value", "margin", "contributions"})
        if self.purpose in ("binary", "multiclass") and self.objective != "binary:hinge":
            self.scores |= {"probability"}
        self.values_are_probabilities = self.objective in ("binary:logistic", "multi:softprob")
        self._booster_type: str = learner["gradient_booster"]["name"]
        self._writer: tuple[int, int] | None = None
        self._lock = threading.RLock()
        self._for_gpu: xgboost.Booster | None = None

    @classmethod
    def from_bytes(cls, raw: bytes) -> Self:
        engine = cls(load_booster(raw))
        engine._writer = _writer_of(raw)
        return engine

    def to_bytes(self) -> bytes:
        return bytes(self.estimator.save_raw("ubj"))

    def versions(self) -> dict[str, str]:
        return {"xgboost": xgboost.__version__}

    def best(self) -> xgboost.Booster:
        """Return a copy with no round after the best one."""
        booster, rounds = self.estimator, self._rounds()
        booster = booster[:rounds] if rounds else load_booster(self.to_bytes())
        booster.set_attr(best_iteration=None, best_score=None)
        return booster

    def infer_metadata(self) -> ModelMetadata:
        booster = self.estimator
        recipe = ModelMetadata(parameters={"objective": self.objective})
        if self.purpose == "multiclass":
            recipe.parameters["num_class"] = self.width
        if self._booster_type != "gbtree":
            recipe.parameters["booster"] = self._booster_type
        if ours := json.loads(booster.attr(_ATTRIBUTE) or "{}"):
            if ours["format_version"] > _FORMAT_VERSION:
                raise HeteroError("A later prefect-hetero trained this booster. Upgrade this one.")
            return replace(ModelMetadata.from_json(ours), parameters=recipe.parameters)
        names = list(booster.feature_names or (f"f{at}" for at in range(booster.num_features())))
        coded, by_position = self._own_categories(), not booster.feature_names
        coded_by_name = {names[at]: levels for at, levels in coded.items()}
        return replace(recipe, features=names, categories=coded_by_name, by_position=by_position)

    def _own_categories(self) -> dict[int, list[Any]]:
        """Return the categories that XGBoost took from a dataframe, by the feature's position."""
        if "c" not in (self.estimator.feature_types or ()):
            return {}
        stored = self.estimator.get_categories(export_to_arrow=True)
        arrays = [] if stored.empty() else [array for _, array in stored.to_arrow()]
        texts = [a.cast("large_binary") for a in arrays if a is not None and "str" in str(a.type)]
        is_ascii = all(text.isascii() for array in texts for text in array.to_pylist())
        if not is_ascii and (self._writer or _writer_of(self.to_bytes())) < (3, 4):
            raise HeteroError(
                "This model has categories with letters beyond ASCII, which XGBoost before 3.4 "
                "cut short as it stored them, so they cannot be matched to the data. Train it "
                "with a later XGBoost, or with `train_xgboost`."
            )
        return {at: array.to_pylist() for at, array in enumerate(arrays) if array is not None}

    def score(self, rows: Any, what: Score, base_margin: Any = None) -> Any:
        xp = arrays_for(is_on_gpu(rows))
        if what == "contributions":
            terms = self._predict(rows, what, base_margin)
            return terms.reshape(len(rows), self.width, rows.shape[1] + 1)
        # These two give no probabilities themselves, and the first not even a value for each class.
        is_softmax = self.objective == "multi:softmax" and what != "margin"
        is_raw = self.objective == "binary:logitraw" and what == "probability"
        asked: Score = "margin" if what == "margin" or is_softmax else "value"
        scores = self._predict(rows, asked, base_margin).reshape(len(rows), self.width)
        if is_softmax and what == "probability":
            scores = xp.exp(scores - scores.max(axis=1, keepdims=True))
            return scores / scores.sum(axis=1, keepdims=True)
        return xp.exp(-xp.logaddexp(0, -scores)) if is_raw else scores

    def classify(self, values: Any) -> Any:
        return values[:, 0] > 0 if self.objective == "binary:logitraw" else super().classify(values)

    def _rounds(self) -> int:
        """Return how many rounds to predict with, or 0 for all."""
        best = self.estimator.attr("best_iteration")
        return 0 if best is None or self._booster_type == "gblinear" else int(best) + 1

    def _predict(self, rows: Any, what: Score, base_margin: Any) -> Any:
        on_gpu = is_on_gpu(rows)
        booster = self._on_card() if on_gpu else self.estimator
        options: dict[str, Any] = {
            "iteration_range": (0, self._rounds()),
            "validate_features": False,
        }
        is_linear = self._booster_type == "gblinear"
        if what == "contributions" or is_linear:
            types = booster.feature_types
            matrix = xgboost.DMatrix(
                rows, base_margin=base_margin, feature_types=types, enable_categorical=True
            )
            options |= {"output_margin": what == "margin", "pred_contribs": what == "contributions"}
            # Only trees are safe to use from several threads.
            with self._lock if is_linear else nullcontext():
                return arrays_for(on_gpu).asarray(booster.predict(matrix, **options))
        kind = "margin" if what == "margin" else "value"
        return booster.inplace_predict(rows, predict_type=kind, base_margin=base_margin, **options)

    def _on_card(self) -> xgboost.Booster:
        with self._lock:
            if self._for_gpu is None:
                self._for_gpu = load_booster(self.to_bytes())
                self._for_gpu.set_param({"device": "cuda"})
            return self._for_gpu


def _writer_of(raw: bytes) -> tuple[int, int]:
    """Return the version of XGBoost that a file ends with, which a loaded booster forgets."""
    if found := re.search(rb'"version":\s*\[\s*(\d+),\s*(\d+)', raw[-128:]):
        return int(found[1]), int(found[2])
    found = re.search(rb"version\[(?:#L.{8})?i(.)i(.)", raw[-128:], re.DOTALL)
    return (ord(found[1]), ord(found[2])) if found else (0, 0)


def store_encoding(booster: xgboost.Booster, recipe: ModelMetadata) -> None:
    """Put the encoding into the booster, so that its file is read rightly even if it is alone."""
    ours = {"format_version": _FORMAT_VERSION, **{name: getattr(recipe, name) for name in ENCODING}}
    booster.set_attr(**{_ATTRIBUTE: json.dumps(ours)})


def without_categories(booster: xgboost.Booster) -> xgboost.Booster:
    """Drop the categories that XGBoost took from a dataframe: it would refuse our codes."""
    if "c" not in (booster.feature_types or ()) or booster.get_categories().empty():
        return booster
    stored = json.loads(booster.save_raw("json"))
    trees = stored["learner"]["gradient_booster"]
    trees = trees.get("gbtree", trees)["model"]
    trees["cats"] = {name: [] for name in trees["cats"]}
    return load_booster(json.dumps(stored).encode())


def load_booster(raw: bytes) -> xgboost.Booster:
    """Open JSON or UBJSON. Raise ValueError for anything else."""
    # XGBoost's reader may crash the process on a file that is empty or cut short.
    if not (raw.startswith(b"{") and raw[-16:].rstrip().endswith(b"}")):
        raise ValueError("it is not a whole JSON or UBJSON file")
    return xgboost.Booster(model_file=bytearray(raw))
