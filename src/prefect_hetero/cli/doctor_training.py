"""`prefect-hetero doctor --train`: checks each GPU worker's libraries, then trains on all."""

import asyncio
from importlib import import_module

import dask.dataframe as dd
import numpy as np
import pandas as pd
from prefect import flow, task

from prefect_hetero.clusters.gpus import current_gpu
from prefect_hetero.errors import HeteroError
from prefect_hetero.models.model import internals_of
from prefect_hetero.placement.builtin import builtin
from prefect_hetero.placement.context import require_context
from prefect_hetero.runner import HeteroTaskRunner
from prefect_hetero.training.worker_group import WorkerGroup
from prefect_hetero.training.xgboost.failures import first_line
from prefect_hetero.training.xgboost.matrix import make_dmatrix
from prefect_hetero.training.xgboost.train import train_xgboost

_TIMEOUT_SECONDS = 60
_ROWS, _ROUNDS = 20_000, 10
# The label follows from one feature, so a working training gets far below random's 0.69.
_MAX_LOSS = 0.1


def check_training(runner: HeteroTaskRunner) -> list[str]:
    """Print each step that passes, and return what failed."""

    @flow(task_runner=runner)
    def doctor() -> list[str]:
        failures = check_gpu_workers.submit().result()
        for name in [name for name, failed in failures.items() if not failed]:
            print(f"The libraries work on {name}.")
        if problems := [text for failed in failures.values() for text in failed]:
            return problems
        rows = dd.from_map(_sample_rows, range(4), meta=_sample_rows(0).head(0))
        matrix = make_dmatrix.with_options(timeout_seconds=_TIMEOUT_SECONDS).submit(rows, label="y")
        limited = train_xgboost.with_options(timeout_seconds=_TIMEOUT_SECONDS)
        model = limited.submit(matrix.result(), rounds=_ROUNDS, min_workers=len(failures)).result()
        if (loss := model.history["train"]["logloss"][-1]) > _MAX_LOSS:
            return [f"The model's log loss is {loss:.2f}, but should be under {_MAX_LOSS}."]
        device = "GPU" if internals_of(model).metadata.device == "cuda" else "CPU"
        print(f"Trained {_ROUNDS} rounds on the {device} of {', '.join(failures)}.")
        return []

    try:
        return doctor()
    except TimeoutError:
        return [
            f"A small training did not end in {_TIMEOUT_SECONDS} s. Unless other work is holding "
            "the GPUs, check that the workers can reach each other on any port, by the "
            "interfaces above."
        ]
    except HeteroError as error:
        return [f"A small training failed. {error}"]


@task(tags=["gpu"])
@builtin
def check_gpu_workers() -> dict[str, list[str]]:
    """Return what does not work on each GPU worker, by its name."""
    context = require_context("doctor")
    group, failures = WorkerGroup.discover(context, "doctor"), {}
    answers = context.client.run(
        asyncio.to_thread,
        _try_libraries,
        workers=group.addresses,
        on_error="return",
        callback_timeout=_TIMEOUT_SECONDS,
    )
    for address, worker in group.workers.items():
        found = answers[address]
        found = [f"It did not answer: {found}"] if isinstance(found, Exception) else found
        failures[worker.name] = [f"The worker {worker.name} fails. {text}" for text in found]
    return failures


def _try_libraries() -> list[str]:
    checks = {"xgboost": _try_xgboost}
    if current_gpu():
        checks |= {"cupy": _try_cupy, "cudf": _try_cudf, "dask_cudf": lambda: None}
    failures = []
    for name, check in checks.items():
        try:
            import_module(name)
            check()
        except Exception as error:
            failures.append(f"{name} gives {type(error).__name__}: {first_line(error)}")
    return failures


def _try_xgboost() -> None:
    if current_gpu() and not import_module("xgboost").build_info()["USE_CUDA"]:
        raise HeteroError("It has no CUDA support. Install `xgboost` in place of `xgboost-cpu`.")


def _try_cupy() -> None:
    # Arithmetic has CuPy compile a kernel, which needs more of CUDA than the import does.
    (import_module("cupy").arange(4) * 2).sum().item()


def _try_cudf() -> None:
    import_module("cudf").from_pandas(_sample_rows(0).head()).sum().to_pandas()


def _sample_rows(seed: int) -> pd.DataFrame:
    values = np.random.default_rng(seed).standard_normal((_ROWS // 4, 4))
    return pd.DataFrame(values).add_prefix("x").assign(y=values[:, 0] > 0)
