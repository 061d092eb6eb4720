"""A study's decisions and its storage, with made-up scores in place of trainings."""

import math
import pickle
import re
import shutil
import subprocess
import sys
import traceback
from contextlib import closing

import optuna
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from optuna.distributions import CategoricalDistribution, FloatDistribution
from optuna.storages.journal import JournalFileBackend
from prefect.blocks.system import Secret
from pydantic import SecretStr

from prefect_hetero import HeteroError
from prefect_hetero.training.tuning.location import Database, locate
from prefect_hetero.training.tuning.recording import Recorder
from prefect_hetero.training.tuning.result import FinishedTrial
from prefect_hetero.training.tuning.settings import SearchSettings
from prefect_hetero.training.tuning.storage import StoredStudy
from prefect_hetero.training.tuning.study import Study, check_continues
from prefect_hetero.training.tuning.trials import RunningTrial

ORIGIN = {"training set": "1:a", "rounds": 20, "params": {"gamma": 1}}
SETTINGS = SearchSettings(rounds=20)


def finish(study, state="COMPLETE", trial=None):
    """End a trial whose score is its eta in every round. Return it, and what is to be stored."""
    trial = trial or study.ask()
    eta = trial.suggest_float("eta", 0.1, 0.9)
    trial.suggest_int("max_depth", 1, 9)
    for step in range(20 * (state != "FAIL")):
        trial.report(eta, step)
    value = math.nan if state == "FAIL" else eta
    outcome = FinishedTrial(trial.number, trial.params, value, state, 1.5, "", {}, 20)
    return outcome, study.tell(trial, outcome, trial.params)


def opened(study, folder, name=None):
    return closing(StoredStudy(locate(study, name, None, str(folder)), "minimize"))


@settings(max_examples=15)
@given(st.sets(st.integers(1, 20)))
def test_a_trial_is_pruned_at_the_same_round_however_its_scores_arrive(cuts):
    study = Study(SETTINGS, "minimize", {}, "a")
    for _ in range(5):
        finish(study)
    job = RunningTrial(study.ask(), rounds=20)
    # A round that comes again is that of a trial whose worker was lost.
    stops = [job.watch({"valid": {"rmse": [1.0] * cut}}) for cut in [*sorted(cuts), 1, 20]]
    assert stops[: len(cuts)] == [cut >= 5 for cut in sorted(cuts)]
    assert (job.is_pruned, job.history) == (True, {"valid": {"rmse": [1.0] * 5}})


@pytest.mark.parametrize(("direction", "choose"), [("minimize", min), ("maximize", max)])
def test_the_best_trial_is_a_completed_one_and_eta_matters_most(direction, choose):
    study = Study(SETTINGS, direction, {}, "a")
    assert (study.best(), study.importances()) == (None, {})
    ended = [finish(study, state)[0] for state in ["COMPLETE", "COMPLETE", "PRUNED", "FAIL"] * 10]
    assert study.best().value == choose(each.value for each in ended if each.state == "COMPLETE")
    assert list(study.importances()) == ["eta", "max_depth"]
    assert sum(study.importances().values()) == pytest.approx(1)


@pytest.mark.parametrize("place", ["studies/a", "sqlite:///studies/a.db", "memory://{}"])
def test_a_stored_study_is_continued_with_new_suggestions(tmp_path, place):
    place = place.format(tmp_path)
    with opened(place, tmp_path) as stored:
        first = Study(SETTINGS, "minimize", ORIGIN, "a", stored.trials)
        slow = first.ask()
        for state in ("PRUNED", "FAIL", "COMPLETE"):
            stored.add(finish(first, state)[1])
        stored.add(finish(first, trial=slow)[1])
        first.ask()
    with opened(place, tmp_path) as stored, opened(place, tmp_path, "b/c") as other:
        assert not other.trials
        check_continues(stored.trials, ORIGIN, {"eta": FloatDistribution(0.2, 0.3)}, "x")
        second, again = (Study(SETTINGS, "minimize", ORIGIN, run, stored.trials) for run in "ba")
    assert repr(second.trials) == repr(sorted(first.trials, key=lambda trial: trial.number))
    assert (second.done_by_this_task, again.done_by_this_task) == (0, 4)
    assert second.tuned(3) == first.tuned(3)
    new = [finish(second)[0] for _ in range(4)]
    assert [each.number for each in new] == [4, 5, 6, 7]
    assert {each.params["eta"] for each in new}.isdisjoint(t.params["eta"] for t in first.trials)
    assert (tmp_path / "studies").exists() == ("memory" not in place)


def test_two_runs_share_a_folder_whose_files_are_optunas_journal(tmp_path):
    with opened("s", tmp_path) as one, opened("s", tmp_path) as two:
        for stored in (one, two, one):
            stored.add(finish(Study(SETTINGS, "minimize", ORIGIN, "a"))[1])
    with opened("s", tmp_path) as stored:
        joint = Study(SETTINGS, "minimize", ORIGIN, "b", stored.trials)
    assert [trial.number for trial in joint.trials] == [0, 1, 2]
    files = sorted((tmp_path / "s").iterdir())
    (joined := tmp_path / "journal.log").write_bytes(b"".join(f.read_bytes() for f in files))
    journal = optuna.storages.JournalStorage(JournalFileBackend(str(joined)))
    assert len(optuna.load_study(study_name=None, storage=journal).trials) == 3
    files[-1].write_text("{")
    with pytest.raises(HeteroError, match=f"{files[-1].name} in .* is damaged"):
        opened("s", tmp_path)


def test_trials_that_could_not_be_stored_are_stored_later(tmp_path, caplog):
    class Unseen:
        def update(self, done, detail, at_once=False):
            pass

    study, folder = Study(SETTINGS, "minimize", ORIGIN, "a"), tmp_path / "s"
    with opened("s", tmp_path) as stored:
        recorder = Recorder(study, stored, "rmse", Unseen(), [])
        folder.rename(tmp_path / "away")
        folder.touch()
        recorder.record(*finish(study))
        recorder.record(*finish(study))
        folder.unlink()
        shutil.move(tmp_path / "away", folder)
        recorder.finish()
    assert caplog.text.count("could not be written") == 1
    with opened("s", tmp_path) as stored:
        assert len(stored.trials) == 2


@pytest.mark.parametrize(
    ("change", "space", "message"),
    [
        ({"training set": "1:b"}, {}, "the training set has other rows"),
        ({"rounds": 30}, {}, "rounds was 20 and is now 30"),
        ({"params": {"alpha": 2}}, {}, "alpha was not set and is now 2; gamma was 1 and is now"),
        ({}, {"eta": CategoricalDistribution([0.1])}, "Only the bounds of a range may change"),
    ],
)
def test_scores_that_mean_something_else_are_not_compared(change, space, message):
    study = Study(SETTINGS, "minimize", ORIGIN, "a")
    check_continues([finish(study, "FAIL")[1]], ORIGIN | change, {}, "x")
    with pytest.raises(HeteroError, match=message):
        check_continues([finish(study)[1]], ORIGIN | change, space, "x")


def test_a_foreign_or_newer_study_is_refused():
    newer = {"prefect_hetero": {"format_version": 2}}
    for attributes, message in [({}, "did not make"), (newer, "newer release")]:
        with pytest.raises(HeteroError, match=message):
            check_continues([optuna.create_trial(value=1, user_attrs=attributes)], {}, {}, "x")


@pytest.mark.parametrize("wrap", [str, SecretStr, lambda url: Secret(value=url)])
@pytest.mark.parametrize(
    "url",
    [
        "nosuchdb://ada:hunter2@127.0.0.1/optuna",
        "nosuchdb://ada:x@y:hunter2@127.0.0.1/optuna",
        "nosuchdb://ada:x?hunter2@127.0.0.1/optuna",
        "nosuchdb://ada:hunter2/optuna",
        "nosuchdb://127.0.0.1/optuna?password=x@hunter2",
        "nosuchdb:/ada:hunter2@127.0.0.1/optuna",
        "ada:hunter2@127.0.0.1/optuna",
        "jdbc:nosuchdb://127.0.0.1/optuna?password=hunter2",
        "sqlite://ada:hunter2@127.0.0.1/optuna",
    ],
)
def test_no_error_shows_a_password(tmp_path, url, wrap):
    with pytest.raises(HeteroError) as caught:
        opened(wrap(url), tmp_path)
    assert caught.value.__context__ is None
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))
    assert b"hunter2" not in pickle.dumps(caught.value)
    assert not list(tmp_path.iterdir())


def test_a_database_is_named_without_its_login():
    database = locate("postgres://ada:p%40ss@db:5432/optuna?sslkey=abc", "fares", None, "/")
    assert str(database) == "'fares' in postgresql://db:5432/optuna"
    assert database.scrub("no p@ss, p%40ss or abc passes") == "no ***, *** or *** passes"
    assert "p%40ss" not in repr(database)
    assert isinstance(database, Database)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((None, "fares", None), "`study_name` needs `study`"),
        (("", None, None), "`study` is empty"),
        ((7, None, None), "but is a int"),
        (("s", "..", None), "`study_name` must be a name"),
        (("sqlite:///:memory:", None, None), "must name a file"),
        (("sqlite:////a.db", None, "hetero-hdfs/lake"), "`storage` is for a `study` in a folder"),
        (("studies", None, None), "which does not exist"),
    ],
)
def test_a_study_that_would_be_lost_is_refused(tmp_path, arguments, message):
    with pytest.raises(HeteroError, match=re.escape(message)):
        locate(*arguments, str(tmp_path / "only-on-the-flows-machine"))


@pytest.mark.slow
def test_without_optuna_the_task_is_imported_and_says_what_to_install():
    script = """
import sys
sys.modules["optuna"] = None
from prefect_hetero import tune_xgboost
from prefect_hetero.placement.context import PlacementContext
with PlacementContext(None, "").entered():
    tune_xgboost.fn(None, evals={}, space={})
"""
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "Run `pip install 'prefect-hetero[tune]'`" in ended.stderr.splitlines()[-1]
