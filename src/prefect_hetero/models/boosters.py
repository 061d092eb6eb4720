"""The engine for XGBoost boosters."""

import json
import threading
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, Self

import xgboost

from prefect_hetero.data.devices import arrays_for, is_on_gpu
from prefect_hetero.errors import HeteroError
from prefect_hetero.models import booster_files
from prefect_hetero.models.booster_files import file_version, load_booster
from prefect_hetero.models.engines import Engine, Purpose, Score
from prefect_hetero.models.metadata import ModelMetadata

_PURPOSES: dict[str, Purpose] = {"binary": "binary", "multi": "multiclass", "rank": "ranking"}


class XGBoostEngine(Engine):
    """Scores with a booster's best iteration, on the device that holds the rows."""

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
            # Multi-label classification: its probabilities are treated as regression outputs.
            self.purpose = "regression"
        self.scores = frozenset[Score]({"value", "margin", "contributions"})
        if self.purpose in ("binary", "multiclass") and self.objective != "binary:hinge":
            self.scores |= {"probability"}
        self.values_are_probabilities = self.objective in ("binary:logistic", "multi:softprob")
        self._booster_type: str = learner["gradient_booster"]["name"]
        self._written_by: tuple[int, int] | None = None
        self._lock = threading.RLock()
        self._gpu_copy: xgboost.Booster | None = None

    @classmethod
    def from_bytes(cls, raw: bytes) -> Self:
        booster = load_booster(raw)
        if booster_files.stored_encoding(booster):
            # `Model.booster` takes codes, whether it was just trained or has been saved since.
            booster_files.drop_categories(booster)
        engine = cls(booster)
        engine._written_by = file_version(raw)
        return engine

    def to_bytes(self) -> bytes:
        return bytes(self.estimator.save_raw("ubj"))

    def versions(self) -> dict[str, str]:
        return {"xgboost": xgboost.__version__}

    def best(self) -> xgboost.Booster:
        """Return a copy of the booster without the rounds after its best iteration."""
        booster, rounds = self.estimator, self._rounds()
        booster = booster[:rounds] if rounds else load_booster(self.to_bytes())
        booster.set_attr(best_iteration=None, best_score=None)
        return booster

    def for_saving(self, metadata: ModelMetadata) -> tuple[Engine, ModelMetadata]:
        booster, trained = self.best(), self.estimator.num_boosted_rounds()
        booster.set_attr(**self.estimator.attributes())
        if booster_files.has_categories(self.estimator):
            if not booster_files.has_categories(booster):
                # Before XGBoost 3.4, a slice of a booster loses them.
                booster_files.copy_categories(self.estimator, booster)
        else:
            booster_files.store_categories(booster, metadata)
        if booster.num_boosted_rounds() < trained:
            metadata = replace(metadata, rounds=trained)
        return XGBoostEngine(booster), metadata

    def infer_metadata(self) -> ModelMetadata:
        booster = self.estimator
        metadata = ModelMetadata(parameters={"objective": self.objective})
        if self.purpose == "multiclass":
            metadata.parameters["num_class"] = self.width
        if self._booster_type != "gbtree":
            metadata.parameters["booster"] = self._booster_type
        if encoding := booster_files.stored_encoding(booster):
            return replace(encoding, parameters=metadata.parameters)
        names = list(
            booster.feature_names or (f"f{index}" for index in range(booster.num_features()))
        )
        coded, by_position = self._stored_categories(), not booster.feature_names
        coded_by_name = {names[index]: levels for index, levels in coded.items()}
        return replace(metadata, features=names, categories=coded_by_name, by_position=by_position)

    def _stored_categories(self) -> dict[int, list[Any]]:
        """Return the categories that XGBoost took from a dataframe, by the feature's position."""
        if "c" not in (self.estimator.feature_types or ()):
            return {}
        stored = self.estimator.get_categories(export_to_arrow=True)
        arrays = [] if stored.empty() else [array for _, array in stored.to_arrow()]
        texts = [a.cast("large_binary") for a in arrays if a is not None and "str" in str(a.type)]
        is_ascii = all(text.isascii() for array in texts for text in array.to_pylist())
        if not is_ascii and (self._written_by or file_version(self.to_bytes())) < (3, 4):
            raise HeteroError(
                "This model has categories with non-ASCII characters, which XGBoost before 3.4 "
                "cut short as it stored them, so they cannot be matched to the data. Train it "
                "with a later XGBoost, or with `train_xgboost`."
            )
        return {index: array.to_pylist() for index, array in enumerate(arrays) if array is not None}

    def score(self, rows: Any, what: Score, base_margin: Any = None) -> Any:
        xp = arrays_for(is_on_gpu(rows))
        if what == "contributions":
            terms = self._predict(rows, what, base_margin)
            return terms.reshape(len(rows), self.width, rows.shape[1] + 1)
        # These two objectives output no probabilities, and softmax outputs only the class, so the
        # scores are derived from the margins.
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
        booster = self._gpu_booster() if on_gpu else self.estimator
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
            # Prediction is thread-safe only for tree boosters.
            with self._lock if is_linear else nullcontext():
                return arrays_for(on_gpu).asarray(booster.predict(matrix, **options))
        kind = "margin" if what == "margin" else "value"
        return booster.inplace_predict(rows, predict_type=kind, base_margin=base_margin, **options)

    def _gpu_booster(self) -> xgboost.Booster:
        with self._lock:
            if self._gpu_copy is None:
                self._gpu_copy = load_booster(self.to_bytes())
                self._gpu_copy.set_param({"device": "cuda"})
            return self._gpu_copy
