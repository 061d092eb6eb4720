"""`make_dmatrix`'s `positive` and `missing`, on two GPU-pool workers."""

from functools import partial

import numpy as np
import pandas as pd
import pytest

from prefect_hetero import HeteroError, make_dmatrix, read_data, train_xgboost
from prefect_hetero.dataset.classes import check_same_positive, order_classes
from prefect_hetero.models.columns import Columns
from tests.models.cases import TRAIN, VALID
from tests.models.running import matrix, on_gpu_pool, train

WEIGHTED = {"scale_pos_weight": 5}


def labelled(frame):
    """Every label but `yes` marks the same rows, those with no "yes", by its first value."""
    no = frame["yes"] == 0
    return frame.assign(
        no=no.astype(int), fate=np.where(no, "churned", "stayed"), sign=np.where(no, -1, 1)
    )


def with_sentinel(frame, value=-999):
    return frame.fillna({"a": value, "city": str(value)})


def train_on(label, positive=None, **options):
    columns = {"label": label, "positive": positive}
    return train(labelled(TRAIN), labelled(VALID), columns, **{"params": WEIGHTED, **options})


def only_the_training_set_has(frame, **columns):
    valid = matrix(frame, label=columns["label"])
    return train_xgboost.fn(matrix(frame, **columns), evals={"v": valid}, params=WEIGHTED, rounds=4)


def with_ref():
    rows = matrix(with_sentinel(TRAIN), missing=-999)
    return train_xgboost.fn(
        rows, evals={"valid": matrix(with_sentinel(VALID), 2, ref=rows)}, rounds=4
    )


@pytest.fixture(scope="module")
def results(cluster, tmp_path_factory):
    folder = tmp_path_factory.mktemp("days")
    TRAIN[["a", "value", "grade"]].to_parquet(folder, partition_cols=["grade"], index=False)
    sentinels = with_sentinel(TRAIN), with_sentinel(VALID)
    stayed = labelled(VALID).query("fate == 'stayed'")
    jobs = {
        "no": partial(train_on, "no"),
        "one": partial(train_on, "no", 1),
        "text": partial(train_on, "fate", "churned"),
        "zero": partial(train_on, "yes", 0),
        "sign": partial(train_on, "sign", "-1"),
        "default": partial(train_on, "fate"),
        "inherited": partial(only_the_training_set_has, labelled(TRAIN), label="yes", positive=0),
        "one class": partial(
            train, labelled(TRAIN), stayed, {"label": "fate", "positive": "churned"}
        ),
        "typo": partial(train_on, "fate", "Churned"),
        "three": partial(train_on, "band", "low"),
        "regression": partial(train_on, "value", 1),
        "changed": lambda: train_on("fate", "churned", model=train_on("fate")),
        "nan": train,
        "sentinel": partial(train, *sentinels, {"missing": -999}),
        "text sentinel": partial(train, TRAIN.fillna({"city": "?"}), VALID, {"missing": "?"}),
        "ref": with_ref,
        "forgotten": partial(only_the_training_set_has, TRAIN, label="yes", missing=-999),
        "continued": lambda: train(model=train(columns={"missing": -999})),
        "added": lambda: train(model=train(), columns={"missing": -999}),
        "key": lambda: make_dmatrix.fn(read_data.fn(folder), label="value").num_col(),
    }
    return on_gpu_pool(cluster, jobs)


@pytest.mark.parametrize(
    ("name", "classes"),
    [("one", [0, 1]), ("text", ["stayed", "churned"]), ("zero", [1, 0]), ("sign", [1, -1])],
)
def test_the_positive_class_is_the_one_that_xgboost_sees_as_1(results, name, classes):
    model, reference = results[name], results["no"]
    assert model.classes == classes
    scores = model.predict(VALID, output="probability")
    expected = reference.predict(VALID)["prediction"]
    np.testing.assert_allclose(scores[f"probability_{classes[1]}"], expected, atol=0.05)
    np.testing.assert_array_equal(
        scores["prediction"] == classes[1], scores[f"probability_{classes[1]}"] > 0.5
    )
    loss = model.history["valid"]["logloss"]
    assert loss == pytest.approx(reference.history["valid"]["logloss"], rel=0.02)


def test_a_validation_set_follows_the_training_sets_classes(results):
    model = results["inherited"]
    p = model.predict(TRAIN, output="probability")["probability_0"].to_numpy()
    loss = -np.log(np.where(TRAIN["yes"] == 0, p, 1 - p)).mean()
    assert model.history["v"]["logloss"][-1] == pytest.approx(loss, rel=1e-4)
    assert results["one class"].classes == ["stayed", "churned"]


def test_the_log_names_the_positive_class_and_a_key_that_is_left_out(results):
    assert results["default"].classes == ["churned", "stayed"]
    assert results["key"] == 1
    log = str(results.log())
    assert "is 'stayed', so scale_pos_weight applies to those rows" in log
    assert "The positive class of 'fate' is 'churned'." in log
    assert "The features leave out 'grade'" in log


@pytest.mark.parametrize("name", ["sentinel", "text sentinel", "ref"])
def test_the_missing_value_trains_and_scores_as_nan_does(results, name):
    model, reference = results[name], results["nan"]
    assert model.categories == reference.categories
    assert model.history == reference.history
    rows = VALID.fillna({"city": "?"}) if name == "text sentinel" else with_sentinel(VALID)
    pd.testing.assert_frame_equal(model.predict(rows), reference.predict(VALID))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("typo", "`positive` is 'Churned', but .* has the classes 'churned', 'stayed'"),
        ("three", "two classes, but 'band' has at least 3"),
        ("regression", "two classes, but 'value' has at least"),
        ("changed", "positive class is 'stayed' in the model, but `positive` is 'churned'"),
        ("forgotten", "`missing` is -999.0 for the training set, but None for the set 'v'"),
        ("added", "`missing` is None for the model, but -999.0 for the training set"),
        ("continued", "`missing` is -999.0 for the model, but None for the training set"),
    ],
)
def test_a_contradiction_is_refused(results, name, message):
    with pytest.raises(HeteroError, match=message):
        results[name]


@pytest.mark.parametrize(
    ("found", "positive", "classes"),
    [
        ((False, True), "true", []),
        ((False, True), "False", [True, False]),
        ((0.0, 1.0), True, []),
        ((1, 2), 1, [2, 1]),
        ((1, 2), "2", [1, 2]),
        ((-1,), 1, [-1]),
    ],
)
def test_the_positive_class_is_matched_across_types(found, positive, classes):
    assert order_classes(found, Columns((), "y", positive=positive))[1] == classes
    if len(found) == 2:
        check_same_positive(positive, classes, "these rows", "the model")
