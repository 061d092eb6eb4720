"""The corners of making a matrix and training on it, on two GPU-pool workers."""

import re
from functools import partial

import numpy as np
import pytest
import xgboost
from distributed import get_client
from xgboost import collective
from xgboost import dask as stock
from xgboost.callback import EarlyStopping, LearningRateScheduler, TrainingCallback

from prefect_hetero import HeteroError, evaluate, make_dmatrix, predict, train_xgboost
from prefect_hetero.models.model import internals_of
from tests.models.cases import TRAIN, VALID, mean_miss, pseudo_huber, spread
from tests.models.running import matrix, on_gpu_pool, train

OVERFIT = {"params": {"eta": 0.9}, "rounds": 60}
RANKING = {"label": "grade", "group": "query"}


class StopsOnOneWorker(TrainingCallback):
    def after_iteration(self, model, epoch, evals_log):
        return collective.get_rank() == 1 and len(evals_log["valid"]["rmse"]) == 3


def fails_on_one_worker(scores, rows):
    if collective.get_rank() == 1:
        raise ArithmeticError("the user's own mistake")
    return pseudo_huber(scores, rows)


def with_empty_partitions(**options):
    frame = spread(TRAIN, 6)
    rows = make_dmatrix.fn(frame[frame["city"] == "Faro"], label="value", features=["a", "city"])
    one_row = matrix(VALID[-1:], 1, features=["city", "b", "a"])
    return train_xgboost.fn(rows, rounds=3, evals={"one-row": one_row}, **options)


def by_worker(rows, name):
    by_worker = {at: get_client().gather(futures) for at, futures in rows.worker_map.items()}
    return [np.concatenate([partition[name] for partition in each]) for each in by_worker.values()]


def with_stock_xgboost(params, **columns):
    rows = matrix(**columns)
    evals = [(matrix(VALID, ref=rows, **columns), "valid")]
    theirs = stock.train(get_client(), params, rows, 4, evals=evals, verbose_eval=False)
    return theirs["history"], train(columns=columns, params=params).history


def continued():
    first = train(TRAIN[TRAIN["city"] != "Cork"], params={"max_depth": 3})
    return first, train(model=first, columns={"features": ["city", "b", "a"]}, rounds=5)


def continued_from_elsewhere():
    table = TRAIN[["a", "b", "city"]].astype({"city": "category"})
    table["city"] = table["city"].cat.set_categories(["Faro", "Cork", "Bern"])
    first = xgboost.train({}, xgboost.DMatrix(table, TRAIN["value"], enable_categorical=True), 3)
    return train(model=first)


def resumed(folder, **later):
    options = {"callbacks": [LearningRateScheduler([0.5, 0.4, 0.3, 0.2, 0.1, 0.05])]}
    options |= {"objective": pseudo_huber, "model": train(rounds=2)}
    train(checkpoint=folder, rounds=3, **options)
    if later:
        return train(checkpoint=folder, rounds=5, **options | later)
    return train(checkpoint=folder, rounds=5, **options), train(rounds=5, **options)


REFUSALS = {
    "has no label column 'valu'. Did you mean 'value'": partial(matrix, label="valu"),
    "Every row needs a label": partial(matrix, label="a", features=["b"]),
    "Every row needs a group": partial(matrix, group="city"),
    "'value' must be finite, but holds an infinite": partial(matrix, TRAIN.assign(value=np.inf)),
    "The data has no rows": partial(matrix, TRAIN[:0], 1),
    "one query have different weights": partial(matrix, weight="weight", **RANKING),
    "no parameter 'max_dept'.*Did you mean 'max_depth'": partial(train, params={"max_dept": 3}),
    "'b' holds numbers in the training set, but text": partial(train, valid=VALID.assign(b="x")),
    "class 'odd' in the set 'valid'": partial(
        train, valid=VALID.assign(band="odd"), columns={"label": "band"}
    ),
    "the label 'yes' of the set 'valid' runs from 2": partial(
        train, valid=VALID.assign(yes=2), columns={"label": "yes"}
    ),
    "is 'no' in every row": partial(train, TRAIN.assign(answer="no"), columns={"label": "answer"}),
    "must return a name and a number": partial(train, metric=lambda scores, rows: 1.0),
    "needs matrices from `make_dmatrix`": partial(train_xgboost.fn, TRAIN),
}


@pytest.fixture(scope="module")
def results(cluster, tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    jobs = {
        "failing": partial(train, objective=fails_on_one_worker),
        "empty-quantile": partial(with_empty_partitions, metric=mean_miss),
        "empty-plain": partial(with_empty_partitions, params={"tree_method": "approx"}),
        "one-partition": lambda: by_worker(matrix(TRAIN[:2001], 1), "label"),
        "one-row": lambda: train(TRAIN[:1]),
        "queries": lambda: by_worker(matrix(**RANKING), "query"),
        "one-query": lambda: train(valid=VALID.assign(query="q"), columns=RANKING),
        "ranking-alone": lambda: train(columns=RANKING, workers=1),
        "blurred": lambda: repr(matrix(TRAIN.assign(b=2**24 + np.arange(3000)))),
        "stock": partial(with_stock_xgboost, {}),
        "stock-ranking": partial(with_stock_xgboost, {"objective": "rank:ndcg"}, **RANKING),
        "early": partial(train, early_stopping_rounds=3, **OVERFIT),
        "early-callback": partial(
            train, callbacks=[EarlyStopping(rounds=3, data_name="valid", save_best=True)], **OVERFIT
        ),
        "one-stops": partial(train, callbacks=[StopsOnOneWorker()], rounds=9),
        "continued": continued,
        "elsewhere": continued_from_elsewhere,
        "resumed": partial(resumed, folder / "same"),
        "other-code": partial(resumed, folder / "other", objective=None, model=None),
    }
    return on_gpu_pool(cluster, jobs | REFUSALS)


@pytest.mark.parametrize("message", REFUSALS)
def test_mistakes_are_named(results, message):
    with pytest.raises(HeteroError, match=message):
        results[message]


def test_an_error_in_the_users_code_on_one_worker_is_the_error_raised(results):
    with pytest.raises(ArithmeticError, match="the user's own mistake"):
        results["failing"]


@pytest.mark.parametrize("name", ["empty-quantile", "empty-plain"])
def test_empty_partitions_and_a_worker_with_no_validation_rows(results, name):
    model = results[name]
    assert internals_of(model).metadata.rows == (TRAIN["city"] == "Faro").sum()
    miss = evaluate.fn(model, VALID[-1:])["mae"]
    for values in model.history["one-row"].values():
        assert values[-1] == pytest.approx(miss, rel=1e-4)


def test_one_partition_is_spread_over_the_workers_and_the_counts_are_logged(results):
    assert [len(labels) for labels in results["one-partition"]] == [1001, 1000]
    assert re.search("1,001 on gpu-0, 1,000 on gpu-1", results.log())


def test_fewer_rows_than_workers(results):
    assert results["one-row"].booster.num_boosted_rounds() == 4


def test_a_query_never_splits_across_workers(results):
    first, second = (set(queries) for queries in results["queries"])
    assert first.isdisjoint(second)
    assert len(first) + len(second) == TRAIN["query"].nunique()


@pytest.mark.parametrize("name", ["one-query", "ranking-alone"])
def test_ranking_with_uneven_workers(results, name):
    [scores] = results[name].history["valid"].values()
    assert 0.7 < scores[-1] <= 1


def test_whole_numbers_that_float32_blurs_get_a_warning(results):
    assert "cannot tell some whole numbers in 'b'" in results.log()


@pytest.mark.parametrize("name", ["stock", "stock-ranking"])
def test_stock_xgboost_takes_our_matrices(results, name):
    [theirs], [ours] = (history["valid"].values() for history in results[name])
    assert theirs == pytest.approx(ours, rel=0.02)


def test_early_stopping_predicts_with_the_best_round(results):
    model, losses = results["early"], results["early"].history["valid"]["rmse"]
    assert model.booster.best_iteration == np.argmin(losses) == len(losses) - 4
    assert evaluate.fn(model, VALID)["rmse"] == pytest.approx(min(losses), rel=1e-5)
    by_callback = results["early-callback"]
    assert by_callback.history == model.history
    assert by_callback.booster.num_boosted_rounds() == model.booster.best_iteration + 1


def test_a_callback_on_one_worker_stops_all(results):
    assert results["one-stops"].booster.num_boosted_rounds() == 3


def test_a_continued_model_keeps_its_trees_codes_and_parameters(results):
    first, second = results["continued"]
    assert second.booster.num_boosted_rounds() == 9
    assert second.booster.get_dump()[:4] == first.booster.get_dump()
    assert second.features == first.features
    assert second.categories["city"] == [*first.categories["city"], "Cork"]
    assert internals_of(second).metadata.parameters["max_depth"] == 3
    rmse = evaluate.fn(second, VALID)["rmse"]
    assert rmse == pytest.approx(second.history["valid"]["rmse"][-1], rel=1e-5)
    assert rmse < evaluate.fn(first, VALID)["rmse"]


def test_a_booster_from_elsewhere_is_continued_with_its_own_codes(results):
    model = results["elsewhere"]
    assert model.categories["city"][:3] == ["Faro", "Cork", "Bern"]
    rmse = evaluate.fn(model, VALID)["rmse"]
    assert rmse == pytest.approx(model.history["valid"]["rmse"][-1], rel=1e-5)


def test_resuming_gives_the_model_of_an_unbroken_training(results):
    assert "resumes from the checkpoint at round 3" in results.log()
    broken, unbroken = (predict.fn(m, VALID).compute()["prediction"] for m in results["resumed"])
    np.testing.assert_allclose(broken, unbroken, atol=1e-4)
    assert len(results["resumed"][0].history["valid"]["rmse"]) == 5


def test_a_checkpoint_is_refused_to_other_code(results):
    with pytest.raises(HeteroError, match=r"made from other .*code and starting model"):
        results["other-code"]
