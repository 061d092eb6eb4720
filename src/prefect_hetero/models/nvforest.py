"""Faster scoring on a card, where nvForest is installed."""

import logging
import tempfile
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import xgboost

from prefect_hetero.models.devices import arrays_for, is_on_card

Predictor = Callable[[Any], Any]

_TRIAL_ROWS = 1024
_logger = logging.getLogger("prefect_hetero")


def load(booster: Callable[[], xgboost.Booster], rows: Any, own: Predictor) -> Predictor | None:
    """Return nvForest's predictor for a booster, if it agrees with the booster's own on some rows.

    nvForest reads the model through Treelite, which follows XGBoost's format at a distance and
    lacks some of its objectives.
    """
    if not find_spec("nvforest"):
        return None
    on_card, trial = is_on_card(rows), rows[:_TRIAL_ROWS]
    expected = own(trial).reshape(len(trial), -1)
    try:
        with tempfile.TemporaryDirectory() as folder:
            booster().save_model(path := Path(folder, "model.ubj"))
            forest = import_module("nvforest").load_model(path, device="gpu" if on_card else "cpu")
        method = getattr(forest, "predict_proba", forest.predict)

        def predict(rows: Any) -> Any:
            scores = method(rows).reshape(len(rows), -1)[:, -expected.shape[1] :]
            return scores.astype("float32", copy=False)

        if arrays_for(on_card).allclose(predict(trial), expected, rtol=1e-4, atol=1e-5):
            return predict
        reason = "its scores differ from XGBoost's"
    except Exception as error:
        reason = f"{type(error).__name__}: {error}"
    _logger.warning("nvForest cannot score this model (%s), so XGBoost does.", reason)
    return None
