"""The figures and charts of a model's predictions on its model card."""

import json
from functools import partial
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import xgboost
from hypothesis import given, settings
from hypothesis import strategies as st
from prefect import flow
from sklearn.metrics import average_precision_score, precision_recall_curve

from prefect_hetero import (
    HeteroError,
    Model,
    predict,
    publish_model_card,
    to_cpu,
    train_xgboost,
    write_report,
)
from prefect_hetero.models.diagnostics import Summary, to_json
from prefect_hetero.models.model import internals_of
from prefect_hetero.report.diagnostic_charts import diagnostic_svgs
from prefect_hetero.report.model_card import model_figures, prediction_svgs, summary
from prefect_hetero.training.xgboost.summary import sample_rows
from tests.models.cases import CASES, TRAIN, VALID, pseudo_huber, spread
from tests.models.running import matrix, on_gpu_pool, train
from tests.project.helpers import artifacts_of
from tests.witness import this_run


def summarized(score, labels, predicted, weights, batches=1):
    """Summarize batches that hold different ranges of predictions."""
    rows = np.array_split(np.argsort(predicted), batches)
    parts = [Summary.of(score, labels[r], predicted[r], weights[r]) for r in rows]
    figures = to_json(Summary.merged([None, *parts]), "<valid>")
    assert len(json.dumps(figures, allow_nan=False)) < 4000
    for svg in diagnostic_svgs(figures, "<b>").values():
        assert "nan" not in svg
        ElementTree.fromstring(svg)
    return figures


@settings(max_examples=12)
@given(st.sampled_from([(0, 2), (0, 0.001), (-9, 2), (8, 2)]), st.integers(1, 9))
def test_the_curves_are_accurate_wherever_the_scores_lie(logits, batches):
    random = np.random.default_rng(batches)
    scores = (1 / (1 + np.exp(-random.normal(*logits, 100_000)))).astype("float32")
    labels, weights = random.random(len(scores)) < scores, random.random(len(scores))
    figures = summarized("probability", labels, scores, weights, batches)
    curve, bins = figures["precision_recall"], pd.DataFrame(figures["calibration"])
    expected = average_precision_score(labels, scores, sample_weight=weights)
    assert curve["average_precision"] == pytest.approx(expected, rel=0.01)
    precision, recall, _ = precision_recall_curve(labels, scores, sample_weight=weights)
    reached = np.searchsorted(recall[::-1], np.array(curve["recall"]) - 1e-8)
    # A bin may hold one more of the few dozen highest rows.
    np.testing.assert_allclose(curve["precision"], precision[::-1][reached], rtol=0.03)
    assert len(bins) == 10
    assert bins.share @ bins.observed == pytest.approx(np.average(labels, weights=weights))
    assert bins.share @ bins.predicted == pytest.approx(np.average(scores, weights=weights), 1e-3)


@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (1e9, 1000), (0, 1e-9)])
def test_residuals_are_accurate_at_any_scale(offset, scale):
    random = np.random.default_rng(0)
    x, noise = random.uniform(1, 2, 50_000), random.standard_normal(50_000)
    predicted, residuals = offset + scale * x, scale * (3 + noise * x)
    figures = summarized("value", predicted + residuals, predicted, np.ones(len(x)), 4)
    bars, bins = figures["residuals"], pd.DataFrame(figures["residuals_by_prediction"])
    expected = np.histogram(residuals, bars["edges"])[0] / len(x)
    np.testing.assert_allclose(bars["share"], expected, atol=0.002)
    assert len(bins) == 20
    np.testing.assert_allclose(bins["mean"], 3 * scale, rtol=0.05)
    np.testing.assert_allclose(bins["std"], bins.predicted - offset, rtol=0.05)


@pytest.mark.parametrize("score", ["probability", "value"])
@pytest.mark.parametrize(
    ("labels", "predicted"), [([0], [0]), ([1, 1], [1, 1]), ([0, 1], [1, 0]), ([0, 1], [0.5, 0.5])]
)
def test_the_smallest_data_can_be_drawn(score, labels, predicted):
    labels, predicted = np.array(labels), np.array(predicted)
    assert summarized(score, labels, predicted, np.ones(len(labels)), 3)["rows"] == len(labels)
    assert summarized(score, labels, predicted, np.zeros(len(labels))) == {}


@given(st.integers(0, 500), st.sampled_from([0, 0.01, 0.5, 1]), st.floats(0.001, 2), st.booleans())
def test_a_sample_stands_for_all_rows(rows, positives, share, is_binary):
    labels = np.random.default_rng(rows).random(rows) < positives
    chosen, scales = sample_rows(labels, share, is_binary)
    assert (np.diff(chosen) > 0).all()
    wanted, rare = max(round(rows * share), 2), labels if 2 * labels.sum() < rows else ~labels
    assert len(chosen) <= 1.5 * wanted
    if is_binary and 0 < rare.sum() <= rows / 10:
        assert scales @ rare[chosen] == rare.sum()
        assert rare[chosen].sum() >= min(rare.sum(), wanted // 2)
    else:
        assert scales.sum() == rows


def test_a_sample_keeps_the_share_of_a_rare_class():
    labels = np.arange(100_000) % 50 == 0
    chosen, scales = sample_rows(labels, 0.02, is_binary=True)
    assert np.average(labels[chosen], weights=scales) == pytest.approx(0.02, rel=0.01)


@pytest.fixture(scope="module")
def models(cluster, tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    binary = {"label": "answer", "weight": "weight"}
    stopping = {"params": {"eta": 1}, "rounds": 30, "early_stopping_rounds": 3}

    def sampled():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("prefect_hetero.training.xgboost.summary.MAX_ROWS", 600)
            return train(columns={"external_memory": True, "base_margin": "offset"})

    jobs = {
        "binary": partial(train, columns=binary, checkpoint=folder, **stopping),
        "resumed": partial(train, columns=binary, checkpoint=folder, **stopping),
        "one worker": partial(train, columns={"base_margin": "offset"}, workers=1),
        "external": partial(train, columns={"external_memory": True}),
        "one row": partial(train, valid=VALID[:1]),
        "no evals": lambda: train_xgboost.fn(matrix(), rounds=2),
        "sampled": sampled,
        "custom": partial(train, objective=pseudo_huber),
        "multiclass": partial(train, columns=CASES["multiclass-text"].matrix_options()),
        "diverged": partial(
            train,
            params={"objective": "count:poisson", "base_score": 1e30, "eta": 0},
            columns={"label": "yes", "base_margin": "offset"},
            valid=VALID.assign(offset=1e3),
        ),
    }
    return on_gpu_pool(cluster, jobs)


def diagnostics_of(model):
    return internals_of(model).metadata.diagnostics


def predictions(model, frame, **options):
    return predict.fn(model, frame, **options).compute(scheduler="sync").iloc[:, -1].to_numpy()


@pytest.mark.parametrize("name", ["binary", "resumed"])
def test_training_summarizes_the_validation_set_at_the_best_round(models, name, tmp_path):
    assert models[name].booster.best_iteration + 1 < len(models[name].history["valid"]["logloss"])
    models[name].save(tmp_path)
    figures = model_figures(model := Model.load(tmp_path))
    scores = predictions(model, VALID, output="probability")
    expected = average_precision_score(VALID.yes, scores, sample_weight=VALID.weight)
    curve = figures["diagnostics"]["precision_recall"]
    assert curve["average_precision"] == pytest.approx(expected, abs=1e-4)
    assert f"valid: {len(VALID):,} rows" in prediction_svgs(figures)["Calibration"]
    assert "of class yes" in prediction_svgs(figures)["Precision-recall curve"]
    assert summary(figures).endswith("The positive class is 'yes'.")
    assert figures == model_figures(models[name])
    assert "Training resumes from the checkpoint" in models.log()


@pytest.mark.parametrize(
    ("name", "data", "frame"),
    [
        ("one worker", "valid", VALID),
        ("external", "valid", VALID),
        ("one row", "valid", VALID[:1]),
        ("no evals", "train", TRAIN),
    ],
)
def test_training_summarizes_all_residuals(models, name, data, frame):
    figures = diagnostics_of(models[name])
    assert (figures["data"], figures["scored_rows"]) == (data, len(frame))
    expected = np.mean(frame["value"] - predictions(models[name], frame))
    assert figures["residuals"]["mean"] == pytest.approx(expected, abs=1e-6)


def test_a_large_set_is_sampled(models):
    figures = diagnostics_of(model := models["sampled"])
    assert (figures["rows"], figures["scored_rows"]) == (len(VALID), pytest.approx(600, abs=4))
    bins = pd.DataFrame(figures["residuals_by_prediction"])
    spread_of_all = np.std(VALID["value"] - predictions(model, VALID))
    assert np.hypot(bins["std"], bins["mean"]).mean() == pytest.approx(spread_of_all, rel=0.15)
    assert "a sample of" in prediction_svgs(model_figures(model))["Residuals"]


@pytest.mark.parametrize("name", ["custom", "multiclass", "diverged"])
def test_other_models_have_no_such_charts(models, name):
    assert diagnostics_of(models[name]) == {}
    assert prediction_svgs(model_figures(models[name])) == {}


def test_a_summary_that_fails_is_a_warning(models):
    assert models.log().count("will have no charts") == 1
    assert "no charts of the set 'valid': some of the model's predictions" in models.log()


def test_the_charts_of_a_model_from_elsewhere(models, cluster, tmp_path):
    rows = xgboost.DMatrix(TRAIN[["a", "b"]], TRAIN.yes)
    model = Model(xgboost.train({"objective": "binary:logistic"}, rows, 3))

    @flow(task_runner=cluster.runner())
    def report():
        frame = spread(VALID, 20)
        publish_model_card(models["custom"], frame=to_cpu.submit(frame))
        with pytest.raises(HeteroError, match="multiclass model has neither"):
            publish_model_card(models["multiclass"], frame=frame)
        return write_report(tmp_path, model, frame=frame, label="yes", weight="weight"), this_run()

    figures, run = report()
    scores = model.booster.inplace_predict(VALID[["a", "b"]])
    expected = average_precision_score(VALID.yes, scores, sample_weight=VALID.weight)
    curve = figures["diagnostics"]["precision_recall"]
    assert curve["average_precision"] == pytest.approx(expected, abs=1e-3)
    assert "Precision-recall curve of class 1" in (tmp_path / "report.html").read_text()
    assert "![Residuals]" in artifacts_of(run)["model-card"].data
