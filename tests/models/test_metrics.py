"""`evaluate` beside scikit-learn and XGBoost, with no cluster."""

import functools
import itertools
import logging

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xgboost
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics as sk

from prefect_hetero import HeteroError, Model, evaluate
from prefect_hetero.inference import measuring, user_metrics
from prefect_hetero.inference.metrics import NAMES, check_metric_name, higher_is_better
from prefect_hetero.models.metadata import ModelMetadata

pytestmark = pytest.mark.filterwarnings("ignore:::sklearn")

X = np.random.default_rng(0).standard_normal(400)


@pytest.fixture(autouse=True)
def _in_this_thread():
    with dask.config.set(scheduler="sync"):
        yield


@functools.cache
def booster(objective, **params):
    """Few and shallow trees, so that many scores are tied."""
    labels = {"bin": X > 0.3, "reg": X}.get(objective[:3], np.digitize(X, [-0.5, 0.5]))
    queries = np.arange(len(X)) // 20 if objective.startswith("rank") else None
    noisy = X + np.random.default_rng(1).standard_normal(len(X))
    matrix = xgboost.DMatrix(pd.DataFrame({"x": noisy}), labels, qid=queries)
    params |= {"num_class": 3} if objective.startswith("multi") else {}
    trained = xgboost.train({"objective": objective, "max_depth": 2, **params}, matrix, 3)
    return xgboost.Booster(model_file=trained.save_raw())


def with_classes(objective, classes):
    return Model(booster(objective), None, ModelMetadata(["x"], "y", classes=classes))


def cut(frame, cuts=(0, 7, 7, 60)):
    """Partition at these rows. Some partitions are empty."""
    edges = [0, *sorted(cuts), len(frame)]
    parts = [frame.iloc[a:b] for a, b in itertools.pairwise(edges)]
    return dd.from_delayed(list(map(dask.delayed, parts)), meta=frame[:0], verify_meta=False)


def measure(model, frame, metrics, cuts=(0, 7, 7, 60), max_sorted=10**6, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(measuring, "MAX_SORTED", max_sorted)
        return evaluate.fn(model, cut(frame, cuts), label="y", metrics=metrics, **options)


@st.composite
def layouts(draw):
    """Rows with weights or without, and how they are partitioned and banded."""
    random, count = np.random.default_rng(draw(st.integers(0, 999))), draw(st.integers(2, 200))
    weights = random.random(count) * (random.random(count) > 0.2)
    frame = pd.DataFrame({"x": random.standard_normal(count), "w": [1, *weights[1:]]})
    options = {
        "cuts": random.integers(count + 1, size=draw(st.integers(0, 4))).tolist(),
        "max_sorted": draw(st.sampled_from([5, 10**6])),
        "weight": draw(st.sampled_from([None, "w"])),
    }
    return frame, random, options, {"sample_weight": frame.w if options["weight"] else None}


@settings(max_examples=25)
@given(layouts(), st.sampled_from([0, 0.05, 0.5, 1]))
def test_binary_metrics_are_scikit_learns(layout, share):
    frame, random, options, weights = layout
    y, model = (random.random(len(frame)) < share).astype(int), booster("binary:logistic")
    p = model.inplace_predict(frame[["x"]])
    expected = {
        "auc": sk.roc_auc_score(y, p, **weights),
        "aucpr": sk.average_precision_score(y, p, **weights),
        "precision": sk.precision_score(y, p > 0.5, **weights),
        "recall": sk.recall_score(y, p > 0.5, **weights),
        "f1": sk.f1_score(y, p > 0.5, **weights),
    }
    found = measure(model, frame.assign(y=y), list(expected), **options)
    assert found == pytest.approx(expected, rel=1e-12, nan_ok=True)
    assert list(found) == list(expected)
    assert {type(value) for value in found.values()} == {float}


@settings(max_examples=15)
@given(layouts(), st.integers(1, 3))
def test_multiclass_metrics_are_scikit_learns_macro_averages(layout, classes):
    frame, random, options, weights = layout
    y, model = random.integers(classes, size=len(frame)), booster("multi:softprob")
    p = model.inplace_predict(frame[["x"]])
    present = np.unique(y[frame.w > 0] if options["weight"] else y)
    expected = {
        name: getattr(sk, f"{name}_score")(y, p.argmax(1), average="macro", **weights)
        for name in ("precision", "recall", "f1")
    }
    expected["aucpr"] = np.mean(
        [sk.average_precision_score(y == c, p[:, c], **weights) for c in present]
    )
    found = measure(model, frame.assign(y=y), list(expected), **options)
    assert found == pytest.approx(expected, rel=1e-12)


@settings(max_examples=25)
@given(layouts(), st.sampled_from([0, 1e12]))
def test_regression_metrics_are_scikit_learns(layout, offset):
    frame, random, options, weights = layout
    y, model = (frame.x + random.random(len(frame))).round() + offset, booster("reg:squarederror")
    p = model.inplace_predict(frame[["x"]]).astype("float64")
    expected = {
        # Without the offset, as scikit-learn's own mean would lose digits.
        "r2": sk.r2_score(y - offset, p - offset, **weights),
        "mape": sk.mean_absolute_percentage_error(y, p, **weights),
    }
    found = measure(model, frame.assign(y=y), list(expected), **options)
    assert found == pytest.approx(expected, rel=1e-9)


def test_r2_of_equal_labels_or_one_row():
    model, frame = booster("reg:squarederror"), pd.DataFrame({"x": np.zeros(99), "w": X[:99] ** 2})
    exact = float(model.inplace_predict(frame[["x"]])[0])
    assert measure(model, frame.assign(y=0.1), "r2", weight="w") == {"r2": 0}
    assert measure(model, frame.assign(y=exact), "r2", weight="w") == {"r2": 1}
    assert np.isnan(measure(model, frame[:1].assign(y=1), "r2")["r2"])


@settings(max_examples=20)
@given(layouts(), st.booleans(), st.sampled_from([1, 3, 40]))
def test_ndcg_is_xgboosts(layout, exponential, queries):
    frame, random, options, _ = layout
    number = random.integers(queries, size=len(frame))
    labels = random.integers(4, size=len(frame)) * (number % 3 != 1) * (1 if exponential else 0.7)
    frame = frame.assign(y=labels, n=number, q=[f"q{n}" for n in number], w=1.0 + number % 4)
    names, model = (
        ["ndcg", "ndcg-", "ndcg@3", "ndcg@500-"],
        booster("rank:ndcg", ndcg_exp_gain=exponential),
    )
    ordered = frame.sort_values("n", kind="stable")
    weights = ordered.groupby("n").w.first() if options["weight"] else None
    matrix = xgboost.DMatrix(ordered[["x"]], ordered.y, qid=ordered.n, weight=weights)
    plain = model.copy()
    plain.set_param({"ndcg_exp_gain": exponential})
    plain.set_param([("eval_metric", name) for name in names])
    scores = dict(each.removeprefix("eval-").split(":") for each in plain.eval(matrix).split()[1:])
    options["max_sorted"] *= 10
    found = measure(model, frame, names, group="q", **options)
    assert found == pytest.approx({name: float(scores[name]) for name in names}, rel=1e-6)


ROWS = pd.DataFrame({"x": X, "w": X**2, "q": np.arange(len(X)) % 9, "y": (X > 0) * 1})


@pytest.mark.parametrize("classes", [[], ["no", "yes"], ["stayed", "churned"], [1, 0]])
def test_scikit_learns_functions_get_what_they_need(classes):
    model = with_classes("binary:logistic", classes)
    p, y, weights = model.booster.inplace_predict(ROWS[["x"]]), ROWS.y, {"sample_weight": ROWS.w}
    on_scores = [sk.roc_auc_score, sk.average_precision_score, sk.brier_score_loss, sk.log_loss]
    on_classes = [sk.matthews_corrcoef, sk.f1_score, sk.cohen_kappa_score, sk.accuracy_score]
    expected = {f.__name__: f(y, p, **weights) for f in on_scores}
    expected |= {f.__name__: f(y, p > 0.5, **weights) for f in on_classes}
    expected["fbeta_score"] = sk.fbeta_score(y, p > 0.5, beta=2, **weights)
    functions = [*on_scores, *on_classes, functools.partial(sk.fbeta_score, beta=2)]
    frame = ROWS.assign(y=np.array(model.classes)[y])
    assert measure(model, frame, functions, weight="w") == pytest.approx(expected, rel=1e-6)


def test_functions_of_a_multiclass_model():
    model, y = with_classes("multi:softmax", ["c", "a", "b"]), np.digitize(X, [-1, 1])
    functions = {
        "loss": sk.log_loss,
        "auc": functools.partial(sk.roc_auc_score, multi_class="ovr", average="weighted"),
        "right": lambda y_true, y_pred: np.mean(y_true == y_pred),
        "share": lambda y_true, y_pred: np.mean(y_true == "c"),
    }
    frame = ROWS.assign(y=np.array(model.classes)[y])
    built_in = measure(model, frame, {"loss": "logloss", "auc": "auc", "right": "accuracy"})
    assert measure(model, frame, functions) == pytest.approx(built_in | {"share": np.mean(y == 0)})


@pytest.mark.parametrize("objective", ["binary:logistic", "reg:squarederror", "rank:ndcg"])
def test_a_function_gets_all_predictions_once_and_in_order(objective, tmp_path):
    def record(y_true, y_pred):
        with (tmp_path / "seen").open("xb") as file:
            np.save(file, [y_true, y_pred])
        return len(y_true)

    assert measure(booster(objective), ROWS, ["mae", record])["record"] == len(ROWS)
    expected = [ROWS.y, booster(objective).inplace_predict(ROWS[["x"]])]
    np.testing.assert_array_equal(np.load(tmp_path / "seen"), expected)


def test_a_function_asks_by_the_name_of_its_parameter():
    model = with_classes("binary:logistic", ["no", "yes"])
    p = model.booster.inplace_predict(ROWS[["x"]])
    functions = {
        "mean": lambda y, y_proba: y_proba[y == 1].mean(),
        "yes": lambda y, y_class: np.mean(y_class == "yes"),
    }
    found = measure(model, ROWS.assign(y=np.where(ROWS.y, "yes", "no")), functions)
    assert found == pytest.approx({"mean": p[ROWS.y == 1].mean(), "yes": np.mean(p > 0.5)})


def test_a_function_gets_a_limited_number_of_rows(monkeypatch):
    monkeypatch.setattr(user_metrics, "MAX_PREDICTIONS", 900)
    assert measure(booster("multi:softprob"), ROWS, sk.accuracy_score)
    with pytest.raises(HeteroError, match="limited to 300 rows, but the data has 400"):
        measure(booster("multi:softprob"), ROWS, sk.log_loss)


@pytest.mark.parametrize(
    ("objective", "metrics", "options", "message"),
    [
        ("binary:logistic", "aucrp", {}, "no metric 'aucrp'. Did you mean 'aucpr'"),
        ("binary:logistic", [3], {}, "no metric 3"),
        ("binary:logistic", [lambda a, b: 0, lambda a, b: 1], {}, "Two of the metrics are named"),
        ("binary:logistic", lambda a: 0, {}, r"called as `f\(y_true, y_pred\)`"),
        ("binary:logistic", lambda a, b: 0, {"weight": "w"}, "or leave `weight` out"),
        ("binary:logistic", lambda a, b: b, {}, "one number, but returned a ndarray"),
        ("binary:logistic", lambda a, b: sk.f1_score(a, b), {}, "probability of a 1. Name its"),
        ("binary:logistic", functools.partial(sk.brier_score_loss, pos_label=0), {}, "pos_label"),
        ("binary:hinge", sk.log_loss, {}, "probability, which this binary model does not"),
        ("reg:squarederror", sk.f1_score, {}, "class, which this regression model does not"),
        ("reg:squarederror", "f1", {}, "cannot be measured by 'f1'"),
        ("multi:softprob", "ndcg@3", {"group": "q"}, "cannot be measured by 'ndcg@3'"),
        ("rank:ndcg", None, {}, "Give its column as `group`"),
        ("rank:ndcg", None, {"group": "q", "weight": "w"}, "a weight belongs to a whole query"),
        ("rank:ndcg", None, {"group": "q", "label": "w"}, "whole labels from 0 to 31"),
    ],
)
def test_a_metric_that_cannot_be_computed_is_refused(objective, metrics, options, message):
    with pytest.raises(HeteroError, match=message):
        evaluate.fn(booster(objective), ROWS, metrics=metrics, **{"label": "y", **options})


@pytest.mark.parametrize(
    ("objective", "metric", "message"),
    [
        ("reg:squarederror", "mape", "which is 0 in 400 of the rows"),
        ("reg:squarederror", "r2", "all labels are equal"),
        ("binary:logistic", "recall", "No row belongs to the positive class"),
        ("binary:logistic", "aucpr", "No row belongs to the positive class"),
        ("rank:ndcg", "ndcg@2", "or use 'ndcg@2-'"),
    ],
)
def test_a_value_that_means_little_comes_with_a_warning(objective, metric, message, caplog):
    with caplog.at_level(logging.WARNING):
        measure(booster(objective), ROWS.assign(y=0, w=2), metric, weight="w", group="q")
    assert message in caplog.text


def test_each_metric_has_a_direction():
    lower = {name for name in (*NAMES, "ndcg@10", "ndcg@10-") if not higher_is_better(name)}
    assert lower == {"rmse", "mae", "mape", "logloss"}
    for name in ("ndcg@0", "ndcg@", "ndcg@k", "auc-", "", None):
        with pytest.raises(HeteroError, match="has no metric"):
            check_metric_name(name)
