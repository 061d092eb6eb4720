"""The main job, through the GPU code."""

import json
import os

import numpy as np
import pandas as pd
import pytest
import xgboost
from dask.system import CPU_COUNT
from prefect import flow
from sklearn.metrics import roc_auc_score

from prefect_hetero import (
    HeteroError,
    HeteroTaskRunner,
    evaluate,
    make_dmatrix,
    predict,
    read_data,
    to_gpu,
    train_xgboost,
    write_data,
)
from prefect_hetero.clusters.gpus import visible_gpus
from prefect_hetero.flows import train_flow
from prefect_hetero.models.model import internals_of
from tests.failures.test_training_loss import assert_whole, submit_training
from tests.gpu.helpers import gpu_workers, layout, run
from tests.models.cases import CASES, TRAIN, VALID, spread
from tests.models.test_flows import check_training_by_hand
from tests.support import sample, wait_until
from tests.witness import log_of, pools_of, steps_run, this_run

pytestmark = pytest.mark.gpu


def test_higgs_on_the_default_cluster_from_pandas_and_from_cudf(prefect_api, tmp_path):
    files = [str(sample(f"higgs/binary.{name}")) for name in ("train", "test")]
    names = ["label", *(f"x{index}" for index in range(28))]
    params = {"objective": "binary:logistic", "max_depth": 6, "eta": 0.1}

    @flow(task_runner=HeteroTaskRunner())
    def higgs():
        found = {}
        for backend in ("pandas", "cudf"):
            options = {"format": "csv", "sep": "\t", "header": False, "names": names}
            train, test = (read_data.submit(file, backend=backend, **options) for file in files)
            matrix = make_dmatrix.submit(train, label="label")
            model = train_xgboost.submit(matrix, params=params, rounds=100)
            scores = predict.submit(model, test, keep=["label"], output="probability")
            write_data.submit(scores, tmp_path / backend).result()
            auc = evaluate.submit(model, test).result()["auc"]
            found[backend] = (
                auc,
                internals_of(model.result()).metadata.device,
                len(matrix.result().worker_map),
            )
        return found

    for backend, (auc, device, workers) in higgs().items():
        print(f"HIGGS from {backend} on {workers} GPU worker(s): AUC {auc:.4f}")
        assert (device, workers) == ("cuda", len(visible_gpus()))
        assert auc == pytest.approx(0.8307, abs=0.01)
        written = pd.read_parquet(tmp_path / backend)
        assert len(written) == 500
        assert roc_auc_score(written["label"], written.iloc[:, -1]) == pytest.approx(auc)


@pytest.mark.parametrize("backend", ["pandas", "cudf"])
@pytest.mark.parametrize("name", ["base-margin", "multiclass-text", "ranking", "approx"])
def test_each_kind_of_model_trains_and_scores_on_the_gpus(gpus, name, backend):
    case = CASES[name]

    def body():
        frames = [spread(TRAIN), spread(VALID)]
        train, valid = map(to_gpu.submit, frames) if backend == "cudf" else frames
        rows, held_out = (make_dmatrix.submit(f, **case.matrix_options()) for f in (train, valid))
        model = train_xgboost.submit(rows, evals={"valid": held_out}, **case.train_options())
        scored = predict.with_options(tags=["gpu"]).submit(model, valid, output="margin")
        return model.result(), scored.result().compute()

    model, scored = run(gpus, body)
    assert internals_of(model).metadata.device == "cuda"
    assert model.history["valid"][case.metric][-1] == pytest.approx(case.plain_score(), rel=0.1)
    own = model.booster.predict(case.plain_matrix(VALID), output_margin=True)
    np.testing.assert_allclose(scored.to_numpy().reshape(own.shape), own, atol=1e-4)
    if name in ("base-margin", "approx"):
        residuals = internals_of(model).metadata.diagnostics["residuals"]
        assert residuals["mean"] == pytest.approx(np.mean(VALID["value"] - own), abs=1e-4)


@pytest.mark.parametrize("backend", ["pandas", "cudf"])
def test_rows_are_balanced_and_joined_over_two_gpus(gpus, two_gpus, backend):
    def body():
        uneven = spread(TRAIN, 30)
        uneven = uneven[(uneven["city"] == "Cork") | (uneven["b"] > 1)]
        frame = to_gpu.submit(uneven) if backend == "cudf" else uneven
        matrix = make_dmatrix.submit(frame, label="value", features=["a", "b"]).result()
        return layout(gpus, matrix), max(map(len, matrix.worker_map.values())), len(uneven)

    rows, most_partitions, total = run(gpus, body)
    assert rows.keys() == {("gpu-0", "gpu"), ("gpu-1", "gpu")}
    assert sum(rows.values()) == total
    assert abs(rows["gpu-0", "gpu"] - rows["gpu-1", "gpu"]) <= 15
    assert most_partitions <= 4


def test_pandas_rows_are_packed_on_cpu_workers_and_scored_on_the_gpus(gpus):
    def body():
        matrix = make_dmatrix.submit(spread(TRAIN), label="value", features=["a", "city"])
        model = train_xgboost.submit(matrix, rounds=2).result()
        with steps_run(gpus) as steps:
            predict.with_options(tags=["gpu"]).submit(model, spread(VALID)).result().compute()
            evaluate.with_options(tags=["gpu"]).submit(model, spread(VALID)).result()
        return steps

    steps = run(gpus, body)
    assert pools_of(steps, "pack") == {"cpu"}
    assert pools_of(steps, "predict", "evaluate") == {"gpu"}


def test_a_later_run_resumes_from_a_checkpoint_on_fewer_gpus(gpus, tmp_path):
    options = {"checkpoint": tmp_path, "checkpoint_rounds": 2}
    run(gpus, lambda: submit_training(rounds=14, **options).result())
    model, run_id = run(gpus, lambda: (submit_training(workers=1, **options).result(), this_run()))
    assert_whole(model)
    wait_until(lambda: "resumes from the checkpoint at round 14" in log_of(run_id), "the log")


def test_the_exact_method_is_refused_before_any_rank_starts(gpus):
    with steps_run(gpus) as steps, pytest.raises(HeteroError, match="'hist' or 'approx'"):
        run(gpus, lambda: submit_training(params={"tree_method": "exact"}).result())
    assert not pools_of(steps, "train_xgboost_rank", "measure")


class ReportThreads(xgboost.callback.TrainingCallback):
    def after_training(self, model):
        threads = json.loads(model.save_config())["learner"]["generic_param"]["nthread"]
        model.set_attr(threads=threads)
        return model


def test_a_training_on_the_cpu_of_a_gpu_worker_uses_its_cores(gpus):
    options = {"params": {"device": "cpu"}, "workers": 1, "callbacks": [ReportThreads()]}
    model = run(gpus, lambda: submit_training(rounds=2, **options).result())
    assert (internals_of(model).metadata.device, model.booster.attr("threads")) == (
        "cpu",
        str(CPU_COUNT),
    )


def test_nccl_is_given_the_interface_of_its_worker(gpus):
    run(gpus, lambda: submit_training(rounds=1).result())
    found = gpus.client.run(os.getenv, "NCCL_SOCKET_IFNAME", workers=[*gpu_workers(gpus).values()])
    assert set(found.values()) == {"=lo"}


def test_a_users_own_task_trains_on_dask_cudf(gpus, tmp_path):
    check_training_by_hand(gpus, tmp_path)


def test_the_report_has_the_gpu_memory_of_each_task(gpus, tmp_path):
    TRAIN[["a", "b", "value"]].to_parquet(data := tmp_path / "rows.parquet", index=False)
    cluster = gpus.block(require_gpu=True)
    report = train_flow(str(data), "value", str(tmp_path / "model"), rounds=300, cluster=cluster)
    assert (report["device"], report["placement"]["warnings"]) == ("cuda", [])
    by_task = {row["task"]: row["peak_gpu_memory"] for row in report["placement"]["tasks"]}
    assert by_task["train_xgboost"] > 50e6
    assert by_task["read_data"] == 0
