"""The examples on the page about `tune_xgboost`."""

import optuna

from prefect_hetero import Model
from prefect_hetero.training.tuning.sampling import checked_space
from tests.examples.pages import runs
from tests.examples.trips import PAID, mean_error, write_trips


@runs("tuning", 1)
def test_fares_are_tuned(example, cluster):
    write_trips(example.folder / "trips", PAID)
    trials = example.run()["tune_fares"].with_options(task_runner=cluster.runner())(trials=2)
    assert list(trials.state) == ["COMPLETE"] * 2
    assert {"max_depth", "eta", "grow_policy"} < set(trials)
    assert mean_error(Model.load("models/fares")) < 0.5
    assert list((example.folder / "studies/fares").glob("*.jsonl"))


@runs("tuning", 2)
def test_a_space_with_branches(example):
    space = checked_space(example.run()["space"], {}, dict)
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed=0))
    drawn = [space.suggest(study.ask()) for _ in range(10)]
    assert {(each["grow_policy"], "max_leaves" in each) for each in drawn} == {
        ("depthwise", False),
        ("lossguide", True),
    }
