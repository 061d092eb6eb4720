"""What a search accepts as its space and its settings."""

import json
import re

import numpy as np
import optuna
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefect_hetero import HeteroError
from prefect_hetero.training.tuning.sampling import checked_space
from prefect_hetero.training.tuning.settings import SearchSettings, last_metric
from prefect_hetero.training.tuning.space import doubts_about, parse_space

DEPTH = {"low": 3, "high": 9}


def suggestions(space, params=None, count=20):
    checked = checked_space(space, params or {}, dict)
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed=1))
    return [checked.suggest(study.ask()) for _ in range(count)]


@pytest.mark.parametrize(
    ("space", "params", "message"),
    [
        ({}, {}, "but is empty"),
        ([DEPTH], {}, "but is a list"),
        ({3: DEPTH}, {}, "names, not 3"),
        ({"max_dept": DEPTH}, {}, "Did you mean 'max_depth'?"),
        ({"n_estimators": DEPTH}, {}, "Give it as `rounds`"),
        ({"max_depth": 3}, {}, "A fixed value goes in `params`"),
        ({"max_depth": (3, 9)}, {}, "must be a range such as"),
        ({"max_depth": []}, {}, "is an empty list"),
        ({"max_depth": [[3]]}, {}, "has the choice [3]"),
        ({"max_depth": {"low": 9, "high": 3}}, {}, "low (9) above high (3)"),
        ({"max_depth": {"low": 3}}, {}, "as 'high', but has none"),
        ({"max_depth": {"low": "3", "high": 9}}, {}, "as 'low', but it is '3'"),
        ({"max_depth": {"low": 3, "hihg": 9}}, {}, "Did you mean 'high'?"),
        ({"max_depth": {"low": 2.5, "high": 9}}, {}, "takes whole numbers, but has 2.5"),
        ({"max_depth": DEPTH | {"log": "false"}}, {}, "true or false"),
        ({"max_depth": DEPTH | {"step": 0}}, {}, "a step only if"),
        ({"max_depth": DEPTH | {"step": 2, "log": True}}, {}, "a step only if"),
        ({"eta": {"low": 0, "high": 0.3, "log": True}}, {}, "low must be above 0"),
        ({"eta": {"low": 0, "high": float("inf")}}, {}, "a finite number"),
        ({"subsample": {"low": 0.5, "high": 1.5}}, {}, "1.5 for Parameter subsample"),
        ({"grow_policy": ["depthwise", "leafwise"]}, {}, "'leafwise'"),
        ({"max_depth": DEPTH}, {"max_depth": 3}, "also in `params`"),
        ({"eta": [0.1]}, {"learning_rate": 0.2}, "also in `params`, as 'learning_rate'"),
        ({"alpha": [1], "reg_alpha": [2]}, {}, "also in `space`, as 'alpha'"),
        ({"eval_metric": ["mae", "rmse"]}, {}, "cannot be tuned"),
        ({"objective": ["reg:squarederror", "reg:absoluteerror"]}, {}, "changes the metric"),
        ({"huber_slope": [1, 2]}, {"eval_metric": "mphe"}, "changes the metric"),
        (lambda trial: 1 / 0, {}, "raised ZeroDivisionError"),
        (lambda trial: 0.5, {}, "but returned a float"),
        (lambda trial: None, {}, "no parameters to tune"),
        (lambda trial: {"eta": print}, {}, "one is a builtin_function"),
        (lambda t: {"dept": t.suggest_int("depth", 1, 3)}, {}, "no parameter 'dept'"),
        (lambda t: {"eta": 1 / t.suggest_int("rounds", 1, 3)}, {}, "suggests 'rounds'"),
        (lambda t: {"eta": t.suggest_float("eta", 0, 1)}, {"eta": 1}, "also in `params`"),
        (lambda t: {"subsample": t.suggest_float("subsample", 0, 1.01)}, {}, "value 1.01"),
        (lambda t: {"eval_metric": t.suggest_categorical("eval_metric", ["mae"])}, {}, "cannot be"),
    ],
)
def test_a_mistake_is_refused(space, params, message):
    with pytest.raises(HeteroError, match=re.escape(message)):
        checked_space(space, params, dict)


def test_a_dict_from_json_gives_values_of_the_right_kind():
    text = """{"max_depth": {"low": 2.0, "high": 8, "step": 3}, "gamma": {"low": 0, "high": 4},
        "eta": {"low": 0.001, "high": 1, "log": true}, "max_leaves": [null, 8]}"""
    drawn = suggestions(json.loads(text))
    assert {repr(each["max_depth"]) for each in drawn} == {"2", "5", "8"}
    assert {type(each["gamma"]) for each in drawn} == {int}
    assert 0.001 < np.median([each["eta"] for each in drawn]) < 0.15
    assert {each["max_leaves"] for each in drawn} == {None, 8}


@given(low=st.integers(0, 50), width=st.integers(0, 50), kind=st.sampled_from([int, float]))
def test_suggestions_stay_within_their_bounds(low, width, kind):
    [range_] = parse_space({"gamma": {"low": kind(low), "high": low + width}}).values()
    value = range_.suggest(optuna.create_study().ask(), "gamma")
    assert type(value) is kind
    assert low <= value <= low + width


def test_whole_bounds_around_a_fraction_get_a_warning():
    space = {"subsample": {"low": 0, "high": 1}, "max_depth": {"low": 3, "high": 4}}
    [doubt] = doubts_about(parse_space(space | {"colsample_bytree": {"low": 0.5, "high": 1}}))
    assert "'subsample' in `space` are whole numbers, so only 0 and 1" in doubt


def test_the_objective_may_be_tuned_under_one_metric():
    space = {"objective": ["reg:squarederror", "reg:absoluteerror"]}
    assert len({each["objective"] for each in suggestions(space, {"eval_metric": "mae"})}) == 2

    def derived(trial):
        return {"objective": space["objective"][trial.suggest_int("n", 0, 1)], "eval_metric": "mae"}

    assert len({each["objective"] for each in suggestions(derived)}) == 2


def test_a_function_may_only_suggest_or_return_constants_too():
    def only_suggests(trial):
        trial.suggest_int("max_depth", 4, 4)

    def in_optunas_style(trial):
        metric = "mae" if trial.number < 1 else "rmse"
        return {"eval_metric": metric, "gamma": 1, "max_leaves": 2 ** trial.suggest_int("n", 3, 3)}

    assert suggestions(only_suggests, count=1) == [{"max_depth": 4}]
    assert checked_space(in_optunas_style, {}, dict).fixed == {"eval_metric": "mae"}
    assert suggestions(in_optunas_style, {"gamma": 1}, count=1) == [{"max_leaves": 8}]
    with pytest.raises(HeteroError, match="'eval_metric' cannot be tuned"):
        suggestions(in_optunas_style, count=2)


@pytest.mark.parametrize(
    ("params", "maximize", "expected"),
    [
        ({"objective": "reg:squarederror"}, None, ("rmse", "minimize")),
        ({"objective": "multi:softprob", "num_class": 3}, None, ("mlogloss", "minimize")),
        ({"objective": "rank:ndcg"}, None, ("ndcg@32", "maximize")),
        ({"objective": "reg:tweedie"}, None, ("tweedie-nloglik@1.5", "minimize")),
        ({"eval_metric": ["logloss", "auc", "logloss"]}, None, ("auc", "maximize")),
        ({"eval_metric": "mape"}, None, ("mape", "minimize")),
        ({"eval_metric": "mape"}, True, ("mape", "maximize")),
    ],
)
def test_the_direction_follows_the_last_metric(params, maximize, expected):
    metric = last_metric(params)
    assert (metric, SearchSettings(maximize=maximize).direction(metric)) == expected


@pytest.mark.parametrize(
    "setting",
    [
        {"trials": -1},
        {"trials": True},
        {"rounds": 2.5},
        {"early_stopping_rounds": 0},
        {"workers_per_trial": 0},
        {"timeout_seconds": float("nan")},
        {"seed": None},
        {"prune": "no"},
        {"maximize": "auc"},
    ],
    ids=str,
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(HeteroError, match=f"^{next(iter(setting))} must be"):
        SearchSettings(**setting)
