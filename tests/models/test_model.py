"""Saved models, models trained elsewhere, and parameters, with no cluster."""

import json
import pickle
from functools import partial

import numpy as np
import pytest
import xgboost

from prefect_hetero import HeteroError, Model, evaluate, predict
from prefect_hetero.dataset.partitions import Statistics
from prefect_hetero.models.metadata import ModelMetadata
from prefect_hetero.training.xgboost.config import Hooks
from prefect_hetero.training.xgboost.parameters import check_fit, check_parameters, with_objective
from tests.models.cases import TRAIN, VALID, spread


def booster_of(table, label="value", **params):
    rows = xgboost.DMatrix(table, TRAIN[label], enable_categorical=True)
    return xgboost.train({"nthread": 1, **params}, rows, 3)


def scored(model, frame, **options):
    return predict.fn(model, spread(frame), **options).compute(scheduler="sync")


@pytest.fixture
def saved(tmp_path):
    model = Model(booster_of(TRAIN[["a", "b"]]), {"valid": {"rmse": [1.0, float("inf")]}})
    model.notes["prepare"] = "tasks.taxi:prepare"
    model.save(tmp_path / "runs" / "1")
    return model, tmp_path / "runs" / "1"


def test_a_model_survives_saving_pickling_and_a_pointer(saved, tmp_path):
    model, folder = saved
    (tmp_path / "latest").write_text('{"format_version": 1, "folder": "runs/1"}')
    for copy in (
        *map(Model.load, [folder, tmp_path / "latest"]),
        pickle.loads(pickle.dumps(model)),
    ):
        assert copy.booster.save_raw() == model.booster.save_raw()
        assert (copy.features, copy.history, copy.notes) == (["a", "b"], model.history, model.notes)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 99}, "format version 99"),
        ({"kind": "oracle"}, "of the kind 'oracle'"),
        ({"sha256": "0"}, "damaged or was replaced"),
        ({"categories": []}, "not a model's manifest"),
        ({"features": []}, "not a model's manifest"),
    ],
)
def test_a_damaged_manifest_is_refused(saved, change, message):
    manifest = saved[1] / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    with pytest.raises(HeteroError, match=message):
        Model.load(saved[1])


def test_other_files_are_refused(saved, tmp_path):
    model, folder = saved
    whole = (folder / "model.ubj").read_bytes()
    for content in (b"", b"{}", whole[:900], pickle.dumps(model.booster)):
        (tmp_path / "file").write_bytes(content)
        with pytest.raises(HeteroError, match="not a whole XGBoost model"):
            Model.load(tmp_path / "file")
    for path in (tmp_path / "absent", tmp_path):
        with pytest.raises(HeteroError, match="There is no model at"):
            Model.load(path)
    (folder / "model.ubj").unlink()
    with pytest.raises(HeteroError, match=r"but no model\.ubj"):
        Model.load(folder)


@pytest.mark.parametrize("file", ["model.json", "model.ubj"])
@pytest.mark.parametrize(
    ("name", "levels"),
    [("city", ["Faro", "Cork", "Bern"]), ("city", ["Århus", "Évora"]), ("grade", [4, 0, 2])],
)
def test_an_external_model_file_keeps_its_categories(tmp_path, name, levels, file):
    def table(frame):
        return frame[["a"]].assign(
            **{name: frame[name].astype("category").cat.set_categories(levels)}
        )

    booster = booster_of(table(TRAIN))
    booster.save_model(tmp_path / file)
    version = tuple(map(int, xgboost.__version__.split(".")[:2]))
    if "Århus" in levels and version < (3, 4):
        with pytest.raises(HeteroError, match="cut short"):
            Model.load(tmp_path / file)
    else:
        result = scored(tmp_path / file, VALID)
        assert result["prediction"].tolist() == booster.inplace_predict(table(VALID)).tolist()


def test_a_model_with_no_names_takes_the_columns_in_order():
    booster = booster_of(TRAIN[["b", "a"]].to_numpy())
    result = scored(booster, VALID[["b", "city", "a"]], keep="city")
    assert (
        result["prediction"].tolist() == booster.inplace_predict(VALID[["b", "a"]].values).tolist()
    )
    with pytest.raises(HeteroError, match="no names for its 2 features"):
        scored(booster, VALID[["value", "b", "a"]])


def test_a_model_of_several_values_gives_a_column_for_each():
    quantiles = {"objective": "reg:quantileerror", "quantile_alpha": np.array([0.1, 0.9])}
    booster = booster_of(TRAIN[["a"]], **quantiles)
    result = scored(booster, VALID)
    assert list(result) == ["prediction_0", "prediction_1"]
    np.testing.assert_array_equal(result, booster.inplace_predict(VALID[["a"]]))


def test_raw_logits_become_probabilities_and_classes():
    booster = booster_of(TRAIN[["a"]], "yes", objective="binary:logitraw")
    logits = booster.inplace_predict(VALID[["a"]])
    result = scored(booster, VALID, output="probability")
    np.testing.assert_allclose(result["probability_1"], 1 / (1 + np.exp(-logits)), rtol=1e-5)
    assert result["prediction"].tolist() == (logits > 0).tolist()
    assert np.isnan(evaluate.fn(booster, VALID.assign(yes=1), label="yes")["auc"])


def statistics(*labels):
    whole = all(label == int(label) for label in labels)
    seen = frozenset(labels) if whole and min(labels) >= 0 else None
    return Statistics(len(labels), seen, min(labels), max(labels), whole)


@pytest.mark.parametrize(
    ("params", "metadata", "seen", "expected"),
    [
        ({}, ModelMetadata(), statistics(0, 1), ("binary:logistic", None)),
        ({}, ModelMetadata(), statistics(0, 1, 2), ("multi:softprob", 3)),
        ({}, ModelMetadata(), statistics(1, 2, 3), ("reg:squarederror", None)),
        ({}, ModelMetadata(), statistics(*range(50)), ("reg:squarederror", None)),
        ({}, ModelMetadata(), statistics(0, 0.5), ("reg:squarederror", None)),
        ({}, ModelMetadata(classes=["a", "b"]), statistics(0, 1), ("binary:logistic", None)),
        ({}, ModelMetadata(group="q"), statistics(0, 1), ("rank:ndcg", None)),
        (
            {"objective": "multi:softmax"},
            ModelMetadata(),
            statistics(*range(50)),
            ("multi:softmax", 50),
        ),
    ],
)
def test_the_objective_follows_from_the_label(params, metadata, seen, expected):
    chosen, _ = with_objective(params, metadata, seen)
    assert (chosen["objective"], chosen.get("num_class")) == expected
    check_fit(chosen, metadata, seen, "the set")


@pytest.mark.parametrize(
    ("objective", "metadata", "seen", "message"),
    [
        ("rank:ndcg", ModelMetadata(), statistics(0, 1), "each row's query"),
        ("reg:squarederror", ModelMetadata(classes=[10, 20]), statistics(0, 1), "has 2 classes"),
        (
            "binary:logistic",
            ModelMetadata(classes=["a", "b", "c"]),
            statistics(0, 2),
            "Use multi:softprob",
        ),
        ("binary:logistic", ModelMetadata(), statistics(-1, 1), "runs from -1 to 1"),
        ("multi:softprob", ModelMetadata(), statistics(0, 1.5), "whole labels"),
        (
            "multi:softprob",
            ModelMetadata(base_margin=["m"]),
            statistics(0, 2),
            "each of its 3 classes",
        ),
    ],
)
def test_a_label_that_does_not_suit_the_objective_is_refused(objective, metadata, seen, message):
    with pytest.raises(HeteroError, match=message):
        check_fit({"objective": objective, "num_class": 3}, metadata, seen, "the set")


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"n_estimators": 5}, "Give it as `rounds`"),
        ({"max_depth": "deep"}, "refuses.*max_depth"),
        ({"objective": "binary:logistc"}, "refuses.*binary:logistc"),
        ({"eval_metric": "auroc"}, "refuses.*auroc"),
        ({"objective": len}, "Give a function as `objective`"),
    ],
)
def test_invalid_parameters_are_refused(params, message):
    with pytest.raises(HeteroError, match=message):
        check_parameters(params)


def test_usual_parameters_are_accepted():
    usual = {"learning_rate": 0.1, "reg_lambda": 2, "random_state": 1, "n_jobs": 1}
    usual |= {"max_cat_to_onehot": 8, "device": "cuda", "monotone_constraints": {"a": 1}}
    check_parameters(usual | {"eval_metric": ["auc", "ndcg@5"], "tree_method": "hist"})
    check_parameters({"objective": "rank:ndcg", "lambdarank_pair_method": "mean"})
    check_parameters({"booster": "dart", "rate_drop": 0.1})


def test_the_fingerprint_of_code_follows_what_it_computes():
    def scaled(factor):
        return lambda scores, rows: scores * factor

    def schedule(*rates):
        return Hooks(callbacks=[xgboost.callback.LearningRateScheduler(rates)])

    def each():
        functions = [scaled(1), scaled(2), lambda s, r: s + 1, lambda s, r: s + 2]
        functions += [partial(scaled, 1), partial(scaled, 2)]
        hooks = [Hooks(), *map(Hooks, functions), schedule(0.1), schedule(0.2)]
        return [pickle.loads(one.pickled()).fingerprint() for one in hooks]

    assert each() == each()
    assert len(set(each())) == 9
