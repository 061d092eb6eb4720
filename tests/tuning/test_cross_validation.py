"""`cross_validate` on a cluster, against scikit-learn's metrics of plain XGBoost models."""

import functools
import os
import signal
import zlib
from importlib import import_module

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xgboost
from distributed import WorkerPlugin, get_client, get_worker
from prefect import flow
from sklearn import metrics as sk

from prefect_hetero import HeteroError, connect, cross_validate, read_data
from tests.failures.helpers import assert_clean
from tests.models.cases import rows, spread
from tests.support import wait_until
from tests.witness import complete_log, pools_of, steps_run, this_run

FEATURES, ROUNDS, TREES = ["a", "b", "city"], 4, {"max_depth": 2}


def make_rows():
    """With so few distinct values, the bin edges do not depend on the order of the rows."""
    frame = rows(600, seed=2).reset_index(drop=True)
    order = np.random.default_rng(0).permutation(len(frame))
    return frame.assign(
        a=frame.a.round(1),
        b=frame.b.round(1),
        at=pd.Timestamp("2026-03-01") + pd.to_timedelta(order // 3, "ns"),
        # Each row's own weight tells a metric which rows are held out.
        weight=1 + frame.index / 1000,
        city=frame.city.mask(order >= 560, "Gent"),
    )


ROWS = make_rows()


def held_out(y_true, y_pred, sample_weight=None, *, folder):
    """Record a fold's weights, or else its labels, in a file. Return the file's number."""
    values = y_true if sample_weight is None else sample_weight
    number = zlib.crc32(values.tobytes())
    np.save(f"{folder}/{number}.npy", values)
    return number


def validate(frame, folder, metrics, **options):
    """Return the scores, and the rows that each fold held out."""
    spy = functools.partial(held_out, folder=str(folder))
    options = {"folds": 3, "rounds": ROUNDS, "params": TREES, "features": FEATURES} | options
    scores = cross_validate(frame, metrics=[*metrics, spy], **options)
    column = ROWS[options.get("weight", options["label"])]
    found = [column.isin(np.load(folder / f"{int(n)}.npy")) for n in scores.pop("held_out")]
    return scores, [ROWS[mask] for mask in found]


def plain_scores(train, test, labels, params, weight=None):
    """Train on `train` alone: a category that is not there is missing in `test`."""
    cities = sorted(train.city.dropna().unique())

    def table(frame):
        known = frame.city.where(frame.city.isin(cities))
        return frame[FEATURES].assign(city=pd.Categorical(known, cities))

    weights = train[weight] if weight else None
    matrix = xgboost.DMatrix(table(train), labels, weight=weights, enable_categorical=True)
    return xgboost.train(TREES | params, matrix, ROUNDS).inplace_predict(table(test))


@pytest.fixture
def connected(cluster):
    with connect(cluster.block()):
        yield


def read_counted(number, folder):
    with open(f"{folder}/reads", "a") as log:
        print(number, get_worker().name, file=log)
    return ROWS[[*FEATURES, "answer", "query"]].iloc[number::3]


def test_the_rows_are_read_once_and_the_folds_run_on_both_gpu_workers(cluster, tmp_path):
    meta = ROWS[[*FEATURES, "answer", "query"]][:0]
    frame = dd.from_map(read_counted, range(3), args=[str(tmp_path)], meta=meta)

    @flow(task_runner=cluster.runner())
    def run():
        future = cross_validate.submit(frame, label="answer", group="query", rounds=ROUNDS)
        return future.result(), this_run()

    with steps_run(cluster) as steps:
        scores, flow_run = run()
    assert sorted((tmp_path / "reads").read_text().splitlines()) == [f"{n} cpu-0" for n in range(3)]
    trainers = [worker for name, worker in steps if name.startswith("train_xgboost_rank")]
    assert len(trainers) == 5
    assert set(trainers) == {"gpu-0", "gpu-1"}
    assert pools_of(steps, "training_rows", "score_fold", "with_folds") == {"gpu"}
    assert list(scores.index) == list(range(5))
    assert list(scores.mean().index) == ["auc", "logloss", "accuracy"]
    assert scores.auc.min() > 0.75
    log = complete_log(flow_run, "cross_validate")
    assert "600 rows by 3 features" in log
    assert "Using binary:logistic" in log
    assert all(f"Fold {number}, trained on" in log for number in range(5))
    assert_clean(cluster)


def test_weighted_stratified_scores_are_scikit_learns(connected, tmp_path):
    frame = ROWS.assign(a=ROWS.a.fillna(-999))
    scores, folds = validate(
        spread(frame),
        tmp_path,
        ["auc", "aucpr", "logloss", "f1", sk.brier_score_loss],
        label="answer",
        positive="no",
        missing=-999,
        weight="weight",
        stratify=True,
    )
    assert sorted(pd.concat(folds).index) == list(ROWS.index)
    assert np.ptp([(fold.answer == "no").sum() for fold in folds]) <= 1
    for number, test in enumerate(folds):
        train, truth = ROWS.drop(test.index), test.answer == "no"
        params = {"objective": "binary:logistic"}
        chance = plain_scores(train, test, train.answer == "no", params, "weight")
        functions = [sk.roc_auc_score, sk.average_precision_score, sk.log_loss]
        expected = [f(truth, chance, sample_weight=test.weight) for f in functions]
        expected.append(sk.f1_score(truth, chance > 0.5, sample_weight=test.weight))
        expected.append(sk.brier_score_loss(truth, chance, sample_weight=test.weight))
        assert list(scores.loc[number]) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("external_memory", [None, True])
def test_each_period_is_scored_by_a_model_of_earlier_rows(connected, tmp_path, external_memory):
    frame = spread(ROWS.set_index("at")) if external_memory else spread(ROWS)
    options = {"label": "value", "time": "at", "external_memory": external_memory}
    scores, folds = validate(frame, tmp_path, ["rmse", "r2"], **options)
    assert [len(fold) for fold in folds] == [150] * 3
    # Only the last fold holds this city, so no model may know it.
    assert ["Gent" in set(fold.city) for fold in folds] == [False, False, True]
    for number, test in enumerate(folds):
        train = ROWS[ROWS["at"] < test["at"].min()]
        assert len(train) == 150 * (number + 1)
        values = plain_scores(train, test, train.value, {})
        expected = [f(test.value, values) for f in (sk.root_mean_squared_error, sk.r2_score)]
        assert list(scores.loc[number]) == pytest.approx(expected, rel=1e-5)


def test_classes_in_groups_score_the_same_from_other_files(connected, tmp_path):
    shuffled = ROWS.sample(frac=1, random_state=0)
    for number in range(4):
        shuffled[number::4].to_parquet(tmp_path / f"{number}.parquet", index=False)
    (spied := tmp_path / "spied").mkdir()
    options = {"label": "band", "group": "query", "weight": "weight", "seed": 3}
    scores, folds = validate(spread(ROWS, 2), spied, ["logloss", "accuracy"], **options)
    assert sum(fold["query"].nunique() for fold in folds) == ROWS["query"].nunique()
    for number, test in enumerate(folds):
        train, params = ROWS.drop(test.index), {"objective": "multi:softprob", "num_class": 3}
        chances = plain_scores(train, test, pd.Categorical(train.band).codes, params, "weight")
        truth, weights = pd.Categorical(test.band).codes, {"sample_weight": test.weight}
        expected = [sk.log_loss(truth, chances, **weights)]
        expected.append(sk.accuracy_score(truth, chances.argmax(axis=1), **weights))
        assert list(scores.loc[number]) == pytest.approx(expected, rel=1e-5)
    files = read_data(str(tmp_path / "*.parquet"))
    again, _ = validate(files, spied, ["logloss", "accuracy"], **options)
    pd.testing.assert_frame_equal(again, scores, rtol=1e-5)


@pytest.mark.parametrize("objective", ["rank:pairwise", "reg:squarederror"])
def test_ndcg_is_that_of_xgboost(connected, tmp_path, objective):
    def names(y_true, y_pred, sample_weight):
        return float(sum(2 ** int(each) for each in set(sample_weight)))

    frame = ROWS.assign(query=ROWS["query"].str[1:].astype(int) + 1)
    params = TREES | {"objective": objective}
    scores = cross_validate(
        spread(frame),
        label="grade",
        group="query",
        weight="query",
        features=["a", "b"],
        folds=2,
        rounds=ROUNDS,
        params=params,
        metrics=["ndcg@5-", names],
    )
    frame = frame.sort_values("query", kind="stable")

    def matrix(part, is_ranked):
        table, queries = part[["a", "b"]], part["query"]
        if is_ranked:
            return xgboost.DMatrix(table, part.grade, qid=queries, weight=queries.unique())
        return xgboost.DMatrix(table, part.grade, weight=queries)

    for score, bits in scores.itertuples(index=False):
        is_test = frame["query"].map(lambda n, bits=bits: bool(int(bits) >> n & 1))
        train = matrix(frame[~is_test], objective.startswith("rank"))
        booster = xgboost.train(params | {"eval_metric": "ndcg@5-"}, train, ROUNDS)
        expected = float(booster.eval(matrix(frame[is_test], True)).rpartition(":")[2])
        assert score == pytest.approx(expected, rel=1e-5)


def never_read(number):
    raise AssertionError("The data was read.")


REFUSED_AT_ONCE = [
    ({"folds": 1}, "`folds` must be a whole number of at least 2, not 1"),
    ({"folds": 2.5}, "`folds` must be a whole number"),
    ({"rounds": 0}, "`rounds` must be a whole number of at least 1"),
    ({"seed": None}, "`seed` must be a whole number"),
    ({"stratify": "band"}, "`stratify` must be True or False"),
    ({"group": "query", "stratify": True}, "was given `group` and `stratify`"),
    ({"group": "query", "time": "at"}, "was given `group` and `time`"),
    ({"group": "querry"}, "no group column 'querry'. Did you mean 'query'"),
    ({"group": ["query", "city"]}, "`group` must be the name of one column"),
    ({"time": "value"}, "both the label and the time"),
    ({"params": [1]}, "`params` must be a dict"),
    ({"params": {"max_dept": 3}}, "no parameter 'max_dept'"),
    ({"params": {"early_stopping_rounds": 3}}, "has no early stopping"),
    ({"params": {"monotone_constraints": {"z": 1}}}, "'z'"),
    ({"params": {"objective": "rank:ndcg"}}, "Give its column as `group`"),
    ({"metrics": "rsme"}, "no metric 'rsme'"),
    ({"metrics": []}, "`metrics` is empty"),
    ({"metrics": "ndcg"}, "NDCG needs to know each row's query"),
    ({"metrics": [len]}, "is called as `f"),
    ({"metrics": "f1", "params": {"objective": "reg:gamma"}}, "cannot be measured by 'f1'"),
]
REFUSED_BEFORE_TRAINING = [
    ({"stratify": True}, "`stratify` needs a label of text"),
    ({"metrics": "auc"}, "need a label from 0 to 1"),
    ({"label": "rare", "metrics": "logloss"}, "training rows of fold . are all of the class 0"),
    ({"group": "answer"}, "5 folds need at least as many groups, but 'answer' has 2"),
]


def test_mistakes_are_refused_before_the_data_is_read_or_trained_on(cluster):
    unread = dd.from_map(never_read, range(2), meta=ROWS[:0])
    rare = spread(ROWS.assign(rare=(ROWS.index == 5).astype(int)), 2)
    cases = [(unread, *case) for case in REFUSED_AT_ONCE]
    cases += [(rare, *case) for case in REFUSED_BEFORE_TRAINING]
    with steps_run(cluster) as steps, connect(cluster.block()):
        for frame, options, message in cases:
            with pytest.raises(HeteroError, match=message):
                cross_validate(frame, **{"label": "value", "features": FEATURES} | options)
    assert not pools_of(steps, "train_xgboost_rank")


def test_a_folds_copy_and_bins_are_freed_before_the_next_fold(start_cluster, tmp_path):
    cluster = start_cluster(cpu=1, gpu=1)

    def held_bytes(y_true, y_pred):
        def look(dask_worker):
            copies = [key for key in dask_worker.data if "training_rows" in str(key)]
            return len(copies) + import_module("prefect_hetero.execution.cache").cache.nbytes(False)

        wait_until(lambda: not any(get_client().run(look).values()), "the fold to be freed", 10)
        return 0

    with connect(cluster.block()):
        options = {"features": FEATURES, "folds": 2, "rounds": 1, "metrics": held_bytes}
        assert len(cross_validate(spread(ROWS), label="value", **options)) == 2


@pytest.mark.parametrize("step", ["train_xgboost_rank", "_summarize"])
def test_a_fold_runs_again_when_its_worker_is_lost(start_cluster, tmp_path, step):
    cluster = start_cluster(cpu=1, gpu=2)

    def arm(dask_worker):
        class Saboteur(WorkerPlugin):
            def transition(self, key, start, finish, **_):
                if finish == "executing" and str(key).startswith(step):
                    os.kill(os.getpid(), signal.SIGKILL)

        dask_worker.plugins["saboteur"] = Saboteur()

    @flow(task_runner=cluster.runner())
    def run():
        options = {"label": "band", "features": FEATURES, "folds": 3, "rounds": ROUNDS}
        return cross_validate.submit(spread(ROWS), **options).result(), this_run()

    victims = [at for at, name in cluster.workers().items() if name == "gpu-1"]
    cluster.client.run(arm, workers=victims)
    scores, flow_run = run()
    assert "gpu-1 was lost" in complete_log(flow_run, "cross_validate")
    pd.testing.assert_frame_equal(scores, run()[0], rtol=1e-5)
    assert_clean(cluster)
