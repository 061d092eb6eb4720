"""Every kind of XGBoost task, on two GPU-pool workers, beside XGBoost in one process."""

import json
from functools import partial

import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn import metrics

from prefect_hetero import HeteroError, Model, evaluate, predict
from tests.models.cases import CASES, CITIES, ROUNDS, VALID, spread
from tests.models.running import on_gpu_pool, train

# The workers' quantile sketches differ a little from that of one process, and so do the splits.
TOLERANCE = 0.06


@pytest.fixture(scope="module")
def models(cluster):
    jobs = {
        name: partial(train, columns=case.matrix_options(), **case.train_options())
        for name, case in CASES.items()
    }
    return on_gpu_pool(cluster, jobs)


def scored(model, frame=VALID, **options):
    lazy = predict.fn(model, spread(frame), **options)
    result = lazy.compute(scheduler="sync")
    assert result.dtypes.to_dict() == lazy.dtypes.to_dict()
    if isinstance(model, Model) and "keep" not in options:
        pd.testing.assert_frame_equal(model.predict(frame, **options), result, check_exact=True)
    return result


@pytest.mark.parametrize("name", CASES)
def test_the_metric_matches_that_of_one_process(models, name):
    history = models[name].history["valid"][CASES[name].metric]
    assert len(history) == ROUNDS
    tolerance = 0.005 if name == "ranking" else TOLERANCE
    assert history[-1] == pytest.approx(CASES[name].plain_score(), rel=tolerance)


@pytest.mark.parametrize("name", CASES)
def test_predictions_are_the_boosters_own_in_the_rows_order(models, name, tmp_path):
    models[name].save(tmp_path)
    own = xgboost.Booster(model_file=tmp_path / "model.ubj").predict(
        CASES[name].plain_matrix(VALID)
    )
    if name == "binary-text":
        own = np.where(own > 0.5, "yes", "no")
    if name == "multiclass-text":
        own = np.array(["high", "low", "mid"])[own.argmax(axis=1)]
    for source in (tmp_path, tmp_path / "model.ubj"):
        result = scored(source, VALID[VALID.columns[::-1]], keep=["b"])
        assert list(result) == ["b", "prediction"]
        pd.testing.assert_series_equal(result["b"], VALID["b"])
        assert result["prediction"].tolist() == own.tolist()


@pytest.mark.parametrize("name", CASES)
def test_each_output_is_the_same_in_one_process_and_row_by_row(models, name):
    model, rows = models[name], VALID.iloc[::200]
    for output in (
        None,
        "margin",
        "contributions",
        *["class", "probability"] * bool(model.classes),
    ):
        whole = scored(model, rows, output=output).reset_index(drop=True)
        alone = [model.predict(row, output=output) for row in rows.to_dict("records")]
        pd.testing.assert_frame_equal(pd.concat(alone, ignore_index=True), whole, atol=1e-6)


@pytest.mark.parametrize(
    "name",
    [
        "categories",
        "weights",
        "base-margin",
        "binary-text",
        "multiclass-text",
        "softmax",
        "ranking",
    ],
)
def test_validation_during_training_agrees_with_evaluate(models, name):
    case, metric = CASES[name], CASES[name].metric.removeprefix("m")
    measured = evaluate.fn(models[name], spread(VALID), weight=case.columns.get("weight"))
    assert measured[metric] == pytest.approx(models[name].history["valid"][case.metric][-1], 1e-5)


def test_a_custom_metric_is_averaged_by_rows(models):
    mae = evaluate.fn(models["custom"], VALID)["mae"]
    assert models["custom"].history["valid"]["miss"][-1] == pytest.approx(mae, 1e-5)


def test_inferred_objectives_are_logged(models):
    assert "Using multi:softprob, as the label has the classes 'high', 'low'" in models.log()
    assert "Using binary:logistic, as the label holds only 0 and 1" in models.log()
    assert "Using rank:ndcg" in models.log()


def test_the_manifest_holds_the_encoding(models, tmp_path):
    models["multiclass-text"].save(tmp_path)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    assert manifest["features"] == ["a", "b", "size[m]", "city"]
    assert manifest["categories"] == Model.load(tmp_path).categories == {"city": sorted(CITIES)}
    assert manifest["classes"] == ["high", "low", "mid"]
    assert (manifest["rows"], manifest["device"]) == (3000, "cpu")


def test_a_rows_prediction_does_not_depend_on_its_neighbours(models):
    whole = scored(models["categories"])["prediction"].to_numpy()
    in_cork = (VALID["city"] == "Cork").to_numpy()
    for dtype in ("str", "category", pd.CategoricalDtype(["Oslo", "Cork"])):
        alone = scored(models["categories"], VALID[in_cork].astype({"city": dtype}))
        assert alone["prediction"].tolist() == whole[in_cork].tolist()


def test_an_unseen_category_is_missing(models):
    unseen, missing, known = (
        scored(models["categories"], VALID.assign(city=city))["prediction"].tolist()
        for city in ("Oslo", np.nan, "Århus")
    )
    assert unseen == missing != known


@pytest.mark.parametrize("name", ["binary-text", "multiclass-text", "softmax"])
def test_probabilities_come_by_class(models, name):
    model, truth = models[name], VALID[CASES[name].label]
    result = scored(model, output="probability")
    chances = result[[f"probability_{each}" for each in model.classes]].to_numpy()
    assert result["prediction"].tolist() == np.array(model.classes)[chances.argmax(1)].tolist()
    measured = evaluate.fn(model, spread(VALID), metrics=["auc", "logloss", "accuracy"])
    ranked = chances[:, 1] if len(model.classes) == 2 else chances
    assert measured == pytest.approx(
        {
            "auc": metrics.roc_auc_score(truth, ranked, multi_class="ovr", average="weighted"),
            "logloss": metrics.log_loss(truth, chances),
            "accuracy": metrics.accuracy_score(truth, result["prediction"]),
        },
        rel=1e-5,
    )


def test_a_binary_model_gives_classes_on_request(models):
    classes, chances = (scored(models["binary"], output=o)["prediction"] for o in ("class", None))
    assert classes.tolist() == (chances > 0.5).astype(int).tolist()


@pytest.mark.parametrize(
    ("name", "tail"), [("base-margin", ""), ("linear", ""), ("multiclass-text", "_low")]
)
def test_contributions_add_up_to_the_margin(models, name, tail):
    terms = scored(models[name], output="contributions")
    names = [*(f"contribution{tail}_{f}" for f in models[name].features), f"bias{tail}"]
    margin = scored(models[name], output="margin")[f"prediction{tail}"]
    np.testing.assert_allclose(terms[names].sum(axis=1), margin, atol=1e-4)


def test_empty_partitions_are_scored_too(models):
    frame = spread(VALID)
    lazy = predict.fn(models["multiclass-text"], frame[frame["city"] == "Faro"], keep="city")
    assert lazy.compute(scheduler="sync").shape == ((VALID["city"] == "Faro").sum(), 2)


@pytest.mark.parametrize(
    ("name", "change", "options", "message"),
    [
        ("regression", {"a": 1e300}, {}, "'a' must be finite, but holds 1e\\+300, too large"),
        ("regression", {"a": "x"}, {}, "knows as numbers must hold numbers, but 'a' is text"),
        ("regression", {}, {"keep": ["cty"]}, "Did you mean 'city'"),
        ("regression", {"prediction": 1}, {"keep": ["prediction"]}, "two columns named"),
        ("regression", {}, {"output": "class"}, "choose from 'margin', 'contributions'"),
        ("base-margin", {"offset": np.nan}, {}, "Every row needs a base margin"),
    ],
)
def test_rows_that_cannot_be_scored_are_refused(models, name, change, options, message):
    with pytest.raises(HeteroError, match=message):
        scored(models[name], VALID.assign(**change), **options)


@pytest.mark.parametrize(
    ("name", "frame", "options", "message"),
    [
        ("binary-text", VALID.assign(answer="maybe"), {}, "holds 'maybe', but the model knows"),
        ("binary", VALID.assign(yes=2), {}, "from 0 to 1, but 'yes' holds 2"),
        ("regression", VALID.assign(value=np.nan), {}, "Every row needs a label"),
        ("regression", VALID[:0], {}, "no rows"),
        ("regression", VALID, {"metrics": ["accuracy"]}, "cannot be measured by 'accuracy'"),
        ("ranking", VALID, {"metrics": []}, "needs `metrics` to be named"),
    ],
)
def test_rows_that_cannot_be_measured_are_refused(models, name, frame, options, message):
    with pytest.raises(HeteroError, match=message):
        evaluate.fn(models[name], frame, **options)
