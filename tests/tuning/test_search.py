"""Searches on real clusters."""

from contextlib import contextmanager

import optuna
import pandas as pd
import pytest
from prefect import flow
from prefect.blocks.system import Secret
from prefect.results import ResultStore
from sklearn.metrics import log_loss, roc_auc_score

from prefect_hetero import HeteroError, make_dmatrix, tune_xgboost
from tests.failures.helpers import assert_clean, die, first_time, rows, table
from tests.support import wait_until
from tests.witness import complete_log, task_states, this_run

SPACE = {"max_depth": {"low": 1, "high": 5}, "eta": {"low": 0.01, "high": 0.5, "log": True}}
VALID = table(1, 1000)


def sets(seed=0):
    train, valid = (
        make_dmatrix.submit(each, label="y") for each in (rows.submit(seed), rows.submit(1, 1000))
    )
    return {"matrix": train, "evals": {"valid": valid}}


def search(data, **options):
    """Return a search's result, or its error."""
    future = tune_xgboost.submit(**{"space": SPACE, "rounds": 5, **data, **options})
    return future.result(raise_on_failure=False)


def score(metric, model):
    return metric(VALID.y, model.predict(VALID, output="probability").iloc[:, -1])


def gpu_workers(cluster):
    return [at for at, name in cluster.workers().items() if name.startswith("gpu")]


@contextmanager
def trainings(cluster):
    """Yield a function that lists each GPU worker's trainings as (matrix, rows, ranks)."""

    def begin():
        import uuid

        import xgboost

        def train(params, matrix, *args, **options):
            name = vars(matrix).setdefault("seen_as", uuid.uuid4().hex)
            train.calls.append((name, matrix.num_row(), xgboost.collective.get_world_size()))
            return train.original(params, matrix, *args, **options)

        train.calls, train.original, xgboost.train = [], xgboost.train, train

    def read():
        import xgboost

        calls, xgboost.train.calls = xgboost.train.calls, []
        return calls

    def end():
        import xgboost

        xgboost.train = xgboost.train.original

    cluster.client.run(begin, workers=gpu_workers(cluster))
    try:
        yield lambda: list(cluster.client.run(read, workers=gpu_workers(cluster)).values())
    finally:
        cluster.client.run(end, workers=gpu_workers(cluster))


def test_each_gpu_worker_bins_once_and_bad_trials_are_pruned_or_recorded(cluster):
    def space(trial):
        if trial.number == 2:
            raise KeyError("<third>")
        # The first trials set a median that a tiny learning rate cannot reach.
        eta = trial.suggest_float("eta", 0.2, 0.5)
        depth = -1 if trial.number == 3 else trial.suggest_int("max_depth", 3, 5)
        return {"eta": 0.001 if trial.number >= 12 else eta, "max_depth": depth}

    @flow(task_runner=cluster.runner(), persist_result=True)
    def run():
        data = sets()
        with trainings(cluster) as calls:
            alone = search(data, space=space, trials=14, rounds=20), calls()
            options = {"params": {"eval_metric": "auc"}, "early_stopping_rounds": 2, "rounds": 200}
            options |= {"space": {"eta": [0.9, 1.0]}, "trials": 2, "workers_per_trial": 2}
            return alone, (search(data, **options), calls()), this_run()

    persisted = ResultStore().read(run(return_state=True).data.metadata.storage_key)
    (result, calls), (shared, shared_calls), run_id = persisted.result
    trials = result.trials
    assert [{call[1:] for call in each} for each in calls] == [{(4000, 1)}] * 2
    assert [len({call[0] for call in each}) for each in calls] == [1, 1]
    assert sum(map(len, calls)) == 12
    assert list(trials.number) == list(range(14))
    assert list(trials.state[2:4]) == ["FAIL"] * 2
    assert "KeyError: '<third>'" in trials.error[2]
    assert "max_depth" in trials.error[3]
    assert trials[12:][["state", "rounds", "eta"]].to_numpy().tolist() == [["PRUNED", 5, 0.001]] * 2
    best = trials.loc[trials.query("state == 'COMPLETE'").value.idxmin()]
    assert (result.number, result.metric) == (best.number, "valid logloss")
    assert result.params == {"eta": best.eta, "max_depth": best.max_depth}
    assert score(log_loss, result.model) == pytest.approx(best.value, rel=1e-5)
    assert set(result.importances) == {"eta", "max_depth"}
    assert "2 FAIL" in result._repr_html_()

    assert [[call[1:] for call in each] for each in shared_calls] == [[(2000, 2)] * 2] * 2
    assert (shared.direction, shared.value) == ("maximize", shared.trials.value.max())
    assert shared.model.booster.best_iteration + 3 == shared.trials.rounds[shared.number] < 200
    # Each of several workers computes the AUC of its own rows.
    assert score(roc_auc_score, shared.model) == pytest.approx(shared.value, abs=0.005)

    log = complete_log(run_id, "tune_xgboost")
    assert log.count("No objective was given") == 1
    assert "2 of 14 trials failed" in log
    assert "Trial 13 (eta=0.001" in log
    assert "A new study created" not in cluster.log("cpu-0")
    assert_clean(cluster)


def test_a_search_is_continued_and_refuses_what_it_cannot_compare(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    worse = SPACE | {"eta": {"low": 0.001, "high": 0.002, "log": True}}

    @flow(task_runner=cluster.runner())
    def run():
        data, found = sets(), {}
        found["first"] = search(data, study="studies", trials=3)
        found["second"] = search(data, study=Secret(value="studies"), trials=2, space=worse)
        with trainings(cluster) as calls:
            found["data"] = search(sets(seed=2), study="studies")
            found["metric"] = search(data, study="studies", params={"eval_metric": "error"})
            found["space"] = search(data, space={"max_dept": [1]})
            found["dropout"] = search(
                data,
                space={"rate_drop": [0, 0.1]},
                params={"booster": "dart"},
                early_stopping_rounds=2,
            )
            found["evals"] = search(data, evals={})
            found["none"] = search(data, trials=0)
            found["url"] = search(data, study="nosuchdb://ada:hunter2@127.0.0.1/optuna")
            assert calls() == [[], []]
        found["all"] = search(data, trials=2, params={"objective": "reg:gamma"})
        found["timeout"] = search(data, trials=1000, timeout_seconds=0.001)
        return found, this_run()

    found, run_id = run()
    first, second = found["first"], found["second"]
    assert (tmp_path / "studies").is_dir()
    pd.testing.assert_frame_equal(second.trials[:3], first.trials)
    assert list(second.trials.eta < 0.002) == [False] * 3 + [True] * 2
    assert (second.number, second.params) == (first.number, first.params)
    assert score(log_loss, second.model) == pytest.approx(first.value, rel=1e-5)
    assert len(found["timeout"].trials) == 1
    for name, message in {
        "data": "the training set has other rows",
        "metric": "the metric was 'logloss' and is now 'error'",
        "space": "Did you mean 'max_depth'?",
        "dropout": "with dropout",
        "evals": "needs a set to score",
        "none": "trials must be",
        "url": "nosuchdb://127.0.0.1/optuna could not be opened",
        "all": "no trial completed. 2 of 2 trials failed. 2 of them: XGBoost stopped",
    }.items():
        assert isinstance(found[name], HeteroError), name
        assert message in str(found[name])
    log = complete_log(run_id, "tune_xgboost")
    assert "is continued from 3 trials" in log
    assert "hunter2" not in log + cluster.log("cpu-0") + cluster.log("scheduler")


def test_lost_workers_cost_no_trial_and_one_gpu_repeats_a_search(start_cluster, tmp_path):
    cluster = start_cluster(cpu=2, gpu=2)
    url = f"sqlite:///{tmp_path}/study.db"

    def die_in_a_training():
        import os

        import xgboost

        xgboost.train = lambda *_, **__: os._exit(1)

    def kills_its_worker(trial):
        if trial.number == 5 and first_time(tmp_path / "killed"):
            die()
        trial.suggest_float("eta", 0.01, 0.5)

    @flow(task_runner=cluster.runner())
    def run():
        data = sets()
        cluster.client.run(die_in_a_training, workers=gpu_workers(cluster)[:1])
        lost_gpu = search(data, trials=6, prune=False)
        lost_cpu = search(data, space=kills_its_worker, trials=7, prune=False, study=url)
        return lost_gpu, lost_cpu, [search(data, trials=12, seed=3) for _ in range(2)]

    lost_gpu, lost_cpu, (one, two) = run()
    assert sorted(name[:3] for name in cluster.workers().values()) == ["cpu", "gpu"]
    assert list(lost_gpu.trials.state) == ["COMPLETE"] * 6
    assert score(log_loss, lost_gpu.model) == pytest.approx(lost_gpu.value, rel=1e-5)
    stored = optuna.load_study(study_name="tune_xgboost", storage=url).trials
    assert [(t.state.name, len(t.intermediate_values)) for t in stored] == [("COMPLETE", 5)] * 7
    assert lost_cpu.trials.eta.nunique() == 7
    assert "PRUNED" in set(one.trials.state)
    pd.testing.assert_frame_equal(*(each.trials.drop(columns="seconds") for each in (one, two)))


def test_cancelling_stops_all_trials_and_leaves_none_running(cluster, tmp_path):
    url, runs = f"sqlite:///{tmp_path}/study.db", []

    def are_training():
        from prefect_hetero.training.xgboost.rank import is_training

        return is_training()

    def busy():
        return sum(cluster.client.run(are_training).values())

    @flow(task_runner=cluster.runner())
    def run():
        runs.append(this_run())
        tune_xgboost.submit(**sets(), space=SPACE, rounds=10**6, study=url)
        wait_until(lambda: busy() == 2, "two trials to run")
        raise KeyError("stop")

    with pytest.raises(KeyError, match="stop"):
        run()
    wait_until(lambda: not busy(), "the trials to stop")
    assert_clean(cluster)
    wait_until(lambda: task_states(runs[0]).get("tune_xgboost") == ["Cancelled"], "its state")
    assert optuna.load_study(study_name="tune_xgboost", storage=url).trials == []
