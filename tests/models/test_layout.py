"""A model does not depend on the order of its rows, their partitions or the number of workers."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import xgboost

from prefect_hetero import HeteroError, make_dmatrix, train_xgboost
from tests.models.cases import CASES, NUMBERS, Case, rows, spread
from tests.models.running import matrix, on_gpu_pool, train

# With two workers, the sketch finds slightly other bin edges than in one process.
TOLERANCE = 0.02
# It finds the same ones for features with fewer distinct values than there are bins.
TOLERANCE_WITH_EQUAL_BINS = 0.001
# These average a result of each worker, or start from such an average, so equal bins change little.
AVERAGED = ("absolute", "quantile", "ranking", "pairwise")
SHALLOW, ROUNDS = {"max_depth": 4}, 50


def noisy(count, seed):
    frame = rows(count, seed)
    random = np.random.default_rng(seed + 100)
    value = frame["value"] + random.standard_normal(count)
    amount = random.gamma(2, np.exp(value / 5))
    return frame.assign(
        value=value,
        yes=(value > 0).astype("int8"),
        grade=np.digitize(value, [-1, 0, 1, 2]),
        amount=amount,
        visits=random.poisson(amount),
        lifetime=np.where(random.random(count) < 0.2, -amount, amount),
    )


TRAIN, VALID = noisy(8000, seed=0), noisy(8000, seed=1)
TRAINING_SETS = {"continuous": TRAIN, "rounded": TRAIN.round(dict.fromkeys(NUMBERS, 1))}
QUERIES = {"group": "query", "weight": "query_weight"}


def case(label, metric, objective, columns=None, **params):
    params = {"objective": objective, "eval_metric": metric, **SHALLOW, **params}
    return Case(label, metric, params, columns=columns or {})


KINDS = {
    "squared": case("value", "rmse", "reg:squarederror", {"weight": "weight"}),
    "absolute": case("value", "mae", "reg:absoluteerror"),
    "huber": case("value", "mphe", "reg:pseudohubererror"),
    "quantile": case("value", "quantile", "reg:quantileerror", quantile_alpha=0.9),
    "poisson": case("visits", "poisson-nloglik", "count:poisson"),
    "gamma": case("amount", "gamma-deviance", "reg:gamma"),
    "tweedie": case("visits", "rmse", "reg:tweedie"),
    "binary": case("yes", "logloss", "binary:logistic"),
    "multiclass": case("grade", "mlogloss", "multi:softprob", num_class=5),
    "ranking": case("grade", "ndcg", "rank:ndcg", QUERIES),
    "pairwise": case("grade", "ndcg", "rank:pairwise", QUERIES),
    "survival": case("lifetime", "cox-nloglik", "survival:cox"),
    "custom": replace(CASES["custom"], params=SHALLOW),
}


def layouts(name, frame):
    """Yield the most unfair layout, and one whose row order, partitions and workers are drawn."""
    random, label = np.random.default_rng([*name.encode(), frame is TRAIN]), KINDS[name].label
    yield frame.sort_values(label), 2, 2
    frame = frame.sample(frac=1, random_state=random)
    if by := random.choice([label, "a", "city", ""]):
        frame = frame.sort_values(by, ascending=random.random() < 0.5)
    yield frame, int(random.integers(1, 12)), int(random.integers(1, 3))


def scores_of(name):
    kind, found = KINDS[name], {features: [] for features in TRAINING_SETS}
    options = kind.train_options() | {"rounds": ROUNDS}
    evals = {"valid": make_dmatrix.fn(spread(VALID, 1), **kind.matrix_options())}
    for features, whole in TRAINING_SETS.items():
        for frame, partitions, workers in layouts(name, whole):
            made = make_dmatrix.fn(spread(frame, partitions), **kind.matrix_options())
            model = train_xgboost.fn(made, evals=evals, workers=workers, **options)
            found[features].append(model.history["valid"][kind.metric][-1])
    return found


def score_of_one_process(kind, frame):
    history = {}
    xgboost.train(
        {"nthread": 1, **kind.params},
        kind.plain_matrix(frame, for_training=True),
        ROUNDS,
        evals=[(kind.plain_matrix(VALID, for_training=True), "valid")],
        obj=kind.hooks.get("objective"),
        custom_metric=kind.hooks.get("metric"),
        evals_result=history,
        verbose_eval=False,
    )
    return history["valid"][kind.metric][-1]


@pytest.fixture(scope="module")
def scores(cluster):
    return on_gpu_pool(cluster, {name: partial(scores_of, name) for name in KINDS})


@pytest.mark.parametrize("features", TRAINING_SETS)
@pytest.mark.parametrize("name", KINDS)
def test_the_metric_is_that_of_one_process_in_any_layout(scores, name, features):
    expected = score_of_one_process(KINDS[name], TRAINING_SETS[features])
    is_exact = features == "rounded" and name not in AVERAGED
    tolerance = TOLERANCE_WITH_EQUAL_BINS if is_exact else TOLERANCE
    assert scores[name][features] == pytest.approx([expected] * 2, rel=tolerance)


def test_the_log_says_why_one_worker_trains(scores):
    assert "Training uses one worker, as XGBoost cannot distribute survival:cox" in scores.log()


def sorted_quantile(partitions):
    frame = TRAIN[:4000].sort_values("value")
    params = {"objective": "reg:quantileerror", "quantile_alpha": 0.9, **SHALLOW}
    made = matrix(frame, partitions, features=["a", "b"])
    booster = train_xgboost.fn(made, params=params, rounds=30).booster
    return (frame["value"] < booster.inplace_predict(frame[["a", "b"]])).mean()


def resumed(folder, **options):
    """Return the curve of one training, and that of one that stops halfway and loses a worker."""
    evals, whole = {"valid": matrix(VALID)}, matrix(TRAIN, **options)
    first = {"evals": evals, "checkpoint": folder, "rounds": 10}
    train_xgboost.fn(whole, **first)
    unbroken = train_xgboost.fn(whole, evals=evals, rounds=20)
    other_layout = matrix(TRAIN.sort_values("a"), 5, **options)
    continued = train_xgboost.fn(other_layout, **first | {"rounds": 20, "workers": 1})
    return unbroken.history["valid"]["rmse"], continued.history["valid"]["rmse"]


def one_matrix_twice():
    made = matrix(TRAIN)
    return [train_xgboost.fn(made, rounds=8, workers=n).history["train"]["rmse"] for n in (2, 1)]


def constrained(**params):
    frame = TRAIN.rename(columns={"size[m]": "b[0]"})
    booster = train(
        frame, frame, {"features": ["a", "b", "b[0]"]}, params=params, rounds=15
    ).booster
    grid = np.linspace(-2, 2, 21)
    return booster.inplace_predict(pd.DataFrame({"a": 0, "b": -1, "b_0_": grid})), booster


def trained_twice(folder, *objectives):
    for objective in objectives:
        train(objective=objective, checkpoint=folder)


def tilted(config):
    def objective(scores, rows):
        return (scores > rows.get_label()) - config.alpha, np.ones(len(scores))

    return objective


def evaluating(scores, rows):
    return eval("scores - rows.get_label()"), np.ones(len(scores))


def cut_dropout(folder):
    for rounds in (4, 3):
        train(params={"booster": "dart", "rate_drop": 0.5}, checkpoint=folder, rounds=rounds)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("checkpoints")


@pytest.fixture(scope="module")
def results(cluster, folder):
    dart = {"booster": "dart", "rate_drop": 0.3}
    jobs = {
        "quantile": lambda: [sorted_quantile(partitions) for partitions in (1, 4)],
        "resumed": partial(resumed, folder / "memory"),
        "resumed in external memory": partial(resumed, folder / "disk", external_memory=True),
        "twice": one_matrix_twice,
        "free": constrained,
        "list": partial(constrained, monotone_constraints=[0, 0, 1]),
        "dict": partial(constrained, monotone_constraints={"b[0]": 1}),
        "interactions": partial(constrained, interaction_constraints=[["a"], ["b", "b[0]"]]),
        "typo": partial(constrained, monotone_constraints={"b[1]": 1}),
        "too many": partial(constrained, monotone_constraints=[0, 0, 1, 1]),
        "not a sign": partial(constrained, monotone_constraints=[2]),
        "aft": partial(train, params={"objective": "survival:aft"}),
        "dart": partial(train, params=dart, early_stopping_rounds=2),
        "dart callback": partial(
            train, params=dart, callbacks=[xgboost.callback.EarlyStopping(rounds=2)]
        ),
        "other config": lambda: trained_twice(
            folder / "config", *(tilted(SimpleNamespace(alpha=alpha)) for alpha in (0.1, 0.9))
        ),
        "unknown code": partial(train, objective=evaluating, checkpoint=folder / "unknown"),
        "dart cut": partial(cut_dropout, folder / "dart"),
    }
    return on_gpu_pool(cluster, jobs)


def test_a_quantile_covers_its_share_of_rows_that_are_sorted_by_the_label(results):
    assert results["quantile"] == pytest.approx([0.9, 0.9], abs=0.01)


@pytest.mark.parametrize("name", ["resumed", "resumed in external memory", "twice"])
def test_the_curve_is_the_same_on_another_number_of_workers(results, name):
    on_two, on_one = results[name]
    assert on_one == pytest.approx(on_two, rel=1e-5)


def test_a_monotone_constraint_holds_in_each_form(results):
    steps = {name: np.diff(results[name][0]).min() for name in ("free", "list", "dict")}
    assert steps["free"] < 0 <= min(steps["list"], steps["dict"])


def test_an_interaction_constraint_takes_the_columns_own_names(results):
    trees = results["interactions"][1].trees_to_dataframe().query("Feature != 'Leaf'")
    used = set(trees.groupby("Tree")["Feature"].agg(frozenset))
    assert used == {frozenset({"a"}), frozenset({"b", "b_0_"})}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("typo", r"names 'b\[1\]'.* Did you mean 'b\[0\]'"),
        ("too many", "has 4 values, but there are 3 features"),
        ("not a sign", r"must be a list of -1, 0 and 1, .* but is \[2\]"),
        ("aft", "survival:aft needs a lower and an upper bound of each label"),
        ("dart", "with dropout .* each later round changes the weights"),
        ("dart callback", "with dropout .* each later round changes the weights"),
        ("other config", "was made from other code"),
        ("dart cut", "has 4 rounds, and cannot be cut to 3"),
    ],
)
def test_what_would_give_a_wrong_model_is_refused(results, name, message):
    with pytest.raises(HeteroError, match=message):
        results[name]


def test_code_that_cannot_be_followed_trains_but_is_not_resumed(results, cluster, folder):
    assert results["unknown code"].booster.num_boosted_rounds() == 4
    assert "No later run can resume from the checkpoints" in results.log()
    again = partial(train, objective=evaluating, checkpoint=folder / "unknown")
    with pytest.raises(HeteroError, match="code that cannot be shown to be the same"):
        on_gpu_pool(cluster, {"again": again})["again"]
