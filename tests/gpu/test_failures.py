"""Trainings on several GPUs that lose a worker, stall, fail on one, or are cancelled."""

import time
from pathlib import Path

import numpy as np
import pytest
import xgboost
from distributed import get_worker
from distributed.utils import thread_state

from prefect_hetero import HeteroError, make_dmatrix, train_xgboost
from tests.clusters import gpu_of
from tests.failures.helpers import PARAMS, assert_clean, die, first_time, rows
from tests.failures.test_training_loss import ALL_COMPLETED, assert_whole, submit_training
from tests.gpu.helpers import gpu_workers, run
from tests.support import wait_until
from tests.witness import complete_log, log_of, task_states, this_run

pytestmark = pytest.mark.gpu


def directs():
    return any(str(key).startswith("train_xgboost-") for key in get_worker().active_keys)


class Logistic:
    """The logistic objective, which does something else once, in the middle of a round.

    The other rank then waits in NCCL, and not between two rounds.
    """

    def __init__(self, action, on_director, marker):
        self.action, self.on_director, self.marker, self.calls = action, on_director, marker, 0

    def __call__(self, scores, matrix):
        self.calls += 1
        if self.calls == 13 and directs() == self.on_director and first_time(Path(self.marker)):
            self.action()
        chance = 1 / (1 + np.exp(-scores))
        return chance - matrix.get_label(), chance * (1 - chance)


def sabotaged(action, on_director, tmp_path, **options):
    objective = Logistic(action, on_director, str(tmp_path / "done"))
    params = PARAMS | {"base_score": 0.5}
    return submit_training(params=params, objective=objective, checkpoint_rounds=5, **options)


def hang():
    time.sleep(3600)


def test_training_resumes_soon_after_either_gpu_worker_is_lost(start_cluster, two_gpus, tmp_path):
    cluster = start_cluster(gpu=2, on_gpus=True)
    for on_director in (False, True):
        (folder := tmp_path / str(on_director)).mkdir()

        def body(folder=folder, on_director=on_director):
            return sabotaged(die, on_director, folder, min_workers=2).result(), this_run()

        model, run_id = run(cluster, body, silence_seconds=24, wait_seconds=120)
        assert (folder / "done").exists()
        assert_whole(model)
        wait_until(lambda at=run_id: "from the checkpoint at round 10" in log_of(at), "the log")
    assert_clean(cluster)


@pytest.mark.parametrize("on_director", [False, True])
def test_a_rank_that_hangs_is_timed_out_and_its_worker_restarted(
    start_cluster, two_gpus, tmp_path, on_director
):
    cluster = start_cluster(gpu=2, on_gpus=True)
    before = gpu_workers(cluster)

    def body():
        return sabotaged(hang, on_director, tmp_path, min_workers=2).result(), this_run()

    model, run_id = run(cluster, body, silence_seconds=15, wait_seconds=120)
    assert_whole(model)
    assert len(gpu_workers(cluster).items() - before.items()) == 1
    for said in ("waited over 10 s for each other", "an earlier attempt to end", "is restarted"):
        wait_until(lambda said=said: said in log_of(run_id), f"the log to say {said!r}")
    wait_until(lambda: task_states(run_id) == ALL_COMPLETED, "true states")
    assert "Failed" not in complete_log(run_id, *ALL_COMPLETED)
    assert_clean(cluster)


class SlowToArrive(xgboost.callback.TrainingCallback):
    def __reduce__(self):
        return arrive, ()


def arrive():
    if str(getattr(thread_state, "key", "")).startswith("train_xgboost_rank") and not directs():
        time.sleep(12)
    return SlowToArrive()


def test_a_rank_that_starts_late_does_not_count_against_the_timeout(gpus, two_gpus):
    def body():
        return submit_training(callbacks=[SlowToArrive()]).result(), this_run()

    model, run_id = run(gpus, body, silence_seconds=15)
    assert_whole(model)
    assert "attempt" not in complete_log(run_id, *ALL_COMPLETED)


def test_an_error_is_reported_while_its_rank_cannot_leave(gpus, two_gpus, tmp_path):
    def fail_and_linger():
        leave = xgboost.collective.finalize

        def linger():
            xgboost.collective.finalize = leave
            wait_until((tmp_path / "reported").exists, "the flow to have the error")
            leave()

        xgboost.collective.finalize = linger
        raise ValueError("no gradients")

    def body():
        try:
            sabotaged(fail_and_linger, False, tmp_path).result()
        finally:
            (tmp_path / "reported").touch()

    with pytest.raises(HeteroError, match=r"failed on gpu-\d\. ValueError: no gradients"):
        run(gpus, body, silence_seconds=15)
    assert_clean(gpus)


def test_a_cancelled_training_leaves_the_gpus_to_the_next(gpus, tmp_path):
    def endless():
        matrix = make_dmatrix.submit(rows.submit(), label="y")
        options = {"checkpoint": tmp_path, "checkpoint_rounds": 5}
        training = train_xgboost.submit(matrix, params=PARAMS, rounds=10**6, **options)
        wait_until(
            lambda: list(tmp_path.glob("round-*")) or training.state.is_final(), "a checkpoint"
        )
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(gpus, endless)
    assert list(tmp_path.glob("round-*"))
    assert_clean(gpus)
    assert_whole(run(gpus, lambda: submit_training().result()))


def test_two_workers_on_one_gpu_are_named(start_cluster):
    cluster = start_cluster(gpu=0)
    for name in ("gpu-a", "gpu-b"):
        cluster.add_worker(name, env=gpu_of(0), wait=False)
    cluster.wait_for("gpu-a", "gpu-b")
    with pytest.raises(HeteroError, match="gpu-a and gpu-b both use GPU-"):
        run(cluster, lambda: submit_training().result())
    assert_whole(run(cluster, lambda: submit_training(workers=1).result()))
