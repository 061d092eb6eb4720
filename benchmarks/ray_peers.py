"""The jobs on Ray, which only the extra `bench` installs."""

import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import xgboost
from dask.system import CPU_COUNT

from benchmarks.job import FEATURES, Job
from benchmarks.peers import Rows, files_in, read_rows
from benchmarks.search import METRIC, Outcome, Search
from prefect_hetero.clusters.gpus import current_gpu


@contextmanager
def warm_ray(cpus: int = CPU_COUNT) -> Iterator[str]:
    """Start Ray on loopback, and yield a folder for its results."""
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    # Tune would write CSV, JSON and TensorBoard files for each trial.
    os.environ.update(TUNE_DISABLE_AUTO_CALLBACK_LOGGERS="1")
    import ray
    import ray.data

    with tempfile.TemporaryDirectory() as scratch:
        # Without this file Ray asks the clouds' metadata services where it runs, whatever is set.
        Path(scratch, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        home, os.environ["HOME"] = os.environ.get("HOME", ""), scratch
        try:
            quiet = {"log_to_driver": False, "logging_level": logging.ERROR}
            # One GPU, as the other contenders use no more.
            gpus = int(bool(current_gpu()))
            ray.init(num_cpus=cpus, num_gpus=gpus, include_dashboard=False, **quiet)
        finally:
            os.environ["HOME"] = home
        ray.data.DataContext.get_current().enable_progress_bars = False
        try:
            yield scratch
        finally:
            ray.shutdown()


def with_ray_train(job: Job, storage: str) -> xgboost.Booster:
    import ray.train
    from ray.train.xgboost import XGBoostTrainer

    def loop(config: dict[str, Any]) -> None:
        rows = ray.train.get_dataset_shard("train").materialize().to_pandas()
        matrix = xgboost.QuantileDMatrix(rows[config["features"]], rows["label"], nthread=CPU_COUNT)
        params = config["params"] | {"nthread": CPU_COUNT}
        xgboost.train(params, matrix, config["rounds"]).save_model(config["file"])

    for name in ("ray.data", "ray.train"):
        logging.getLogger(name).setLevel(logging.ERROR)
    config = {"features": FEATURES, "params": job.params, "rounds": job.rounds}
    XGBoostTrainer(
        loop,
        train_loop_config=config | {"file": f"{storage}/model.ubj"},
        scaling_config=ray.train.ScalingConfig(resources_per_worker={"CPU": CPU_COUNT}),
        run_config=ray.train.RunConfig(storage_path=storage),
        datasets={"train": ray.data.read_parquet(job.folder)},
    ).fit()
    return xgboost.Booster(model_file=f"{storage}/model.ubj")


def with_ray_tune(search: Search, storage: str, keep_bins: bool = False) -> Outcome:
    """Read the rows once into Ray's object store, and run the trials on actors that are reused.

    A trial is a function that builds its matrices, as in Tune's guides. With `keep_bins` it is a
    class, whose actor keeps them for its next trial.
    """
    from ray import tune

    # Trials with a core each need no barriers between threads, so they use the cores best.
    threads = CPU_COUNT if current_gpu() else max(CPU_COUNT // len(search.trials), 1)
    # The actors get only plain values, so that they need not import Prefect and Dask.
    trials = [search.params | own | {"nthread": threads} for own in search.trials]
    rounds, on_gpu = search.job.rounds, bool(current_gpu())

    def bin_rows(train: Rows, valid: Rows) -> list[xgboost.DMatrix]:
        on_device = import_module("cupy" if on_gpu else "numpy").asarray
        matrix = xgboost.QuantileDMatrix(*map(on_device, train), nthread=threads)
        return [
            matrix,
            xgboost.QuantileDMatrix(*map(on_device, valid), ref=matrix, nthread=threads),
        ]

    def fit(config: dict[str, Any], train: xgboost.DMatrix, valid: xgboost.DMatrix) -> Any:
        number, history = config["number"], dict[str, Any]()
        options = {"evals": [(valid, "valid")], "evals_result": history, "verbose_eval": False}
        booster = xgboost.train(trials[number], train, rounds, **options)
        booster.save_model(f"{storage}/{number}.ubj")
        return {"value": history["valid"][METRIC][-1], "done": True}

    def function(config: dict[str, Any], train: Rows, valid: Rows) -> Any:
        return fit(config, *bin_rows(train, valid))

    class KeepsBins(tune.Trainable):
        def setup(self, config: dict[str, Any], **rows: Rows) -> None:
            self.matrices = bin_rows(**rows)

        def step(self) -> Any:
            return fit(self.config, *self.matrices)

        def reset_config(self, new_config: dict[str, Any]) -> bool:
            return True

    trainable = tune.with_parameters(
        KeepsBins if keep_bins else function,
        train=read_rows(files_in(search.job.folder)),
        valid=read_rows(files_in(search.validation)),
    )
    results = tune.Tuner(
        tune.with_resources(trainable, {"cpu": threads, "gpu": int(on_gpu)}),
        param_space={"number": tune.grid_search(list(range(len(search.trials))))},
        tune_config=tune.TuneConfig(reuse_actors=True),
        run_config=tune.RunConfig(
            storage_path=storage,
            verbose=0,
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
        ),
    ).fit()
    if results.errors:
        raise results.errors[0]
    by_number = {each.config["number"]: each.metrics["value"] for each in results}
    values = [by_number[number] for number in range(len(search.trials))]
    return Outcome(values, xgboost.Booster(model_file=f"{storage}/{values.index(min(values))}.ubj"))
