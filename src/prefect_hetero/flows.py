"""The ready flows, which the command line runs and which deploy as they stand."""

import json
import os
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from prefect import flow, task
from prefect.blocks.fields import SecretDict
from prefect.cache_policies import NO_CACHE

from prefect_hetero.clusters.base import is_block_name
from prefect_hetero.clusters.existing import ExistingCluster
from prefect_hetero.clusters.local import LocalMixedCluster
from prefect_hetero.data.reading import read_data
from prefect_hetero.data.writing import write_data
from prefect_hetero.errors import HeteroError
from prefect_hetero.models import checkpoints
from prefect_hetero.models import history as histories
from prefect_hetero.models.files import Folder
from prefect_hetero.models.matrix import make_dmatrix
from prefect_hetero.models.model import Model, plain
from prefect_hetero.models.parameters import check_parameters
from prefect_hetero.models.prediction import predict
from prefect_hetero.models.training import train_xgboost
from prefect_hetero.placement.pools import CPU_POOL
from prefect_hetero.report.current import flow_scope, placement_report
from prefect_hetero.runner import HeteroTaskRunner
from prefect_hetero.storage.hdfs import HDFS
from prefect_hetero.storage.stores import Store, is_local, redact

__all__ = ["predict_flow", "train_flow"]

REPORT_VERSION = 1

Cluster = ExistingCluster | LocalMixedCluster | str | None
Storage = HDFS | str | None


@flow(name="hetero-train", task_runner=HeteroTaskRunner())
def train_flow(
    data: str | list[str],
    label: str,
    out: str,
    valid: str | list[str] | None = None,
    rounds: int = 100,
    params: dict[str, Any] | None = None,
    early_stopping_rounds: int | None = None,
    features: list[str] | None = None,
    exclude: list[str] | None = None,
    weight: str | None = None,
    resume: bool = False,
    cluster: Cluster = None,
    storage: Storage = None,
    storage_options: SecretDict | None = None,
    read_options: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """Read on the CPU workers, train XGBoost on the GPU workers, and save the model.

    Args:
        data: The training rows: a file, folder, glob or URL, or several.
        label: The column to predict.
        out: The folder or URL for the model, its manifest and the report.
        valid: Rows to score after each round, given like the training rows.
        rounds: How many boosting rounds to train.
        params: XGBoost's parameters. The objective is inferred from the label if none is given.
        early_stopping_rounds: Stop after this many rounds with no better validation score.
        features: The columns to predict from. Leave empty for all the others.
        exclude: Columns that are not features.
        weight: The column of row weights.
        resume: Go on from the checkpoint that an interrupted run left in the output folder.
        cluster: A cluster Block, or its "type-slug/name". Leave empty to use this machine.
        storage: The Block with the store's credentials, or its "type-slug/name".
        storage_options: Further options for the store, as fsspec takes them.
        read_options: Further arguments of `read_data`, such as format, sep or dtypes.

    Returns:
        The content of `report.json`.
    """
    _check_cluster(cluster)
    check_parameters(params or {})
    if early_stopping_rounds and not valid:
        raise HeteroError("Early stopping needs validation data. Give it as `valid`.")
    access = _access(storage, storage_options)
    with flow_scope("train_flow").entered():
        store = Store(**access)
    target = Folder(out, store)
    _reach(target, _claim)
    checkpoint = Folder(f"{target.url.rstrip('/')}/checkpoints", store)

    def matrix(path: str | list[str]) -> Any:
        frame = read_data.submit(path, **access, **read_options or {})
        columns = {"features": features or None, "exclude": exclude or (), "weight": weight}
        return make_dmatrix.submit(frame, label=label, **columns)

    try:
        model = train_xgboost.submit(
            matrix(data),
            params=params,
            rounds=rounds,
            evals={"valid": matrix(valid)} if valid else None,
            early_stopping_rounds=early_stopping_rounds,
            checkpoint=checkpoint.url if _workers_see(target, resume) else None,
            storage=store,
            resume=resume,
        ).result()
        _reach(target, _save, model, checkpoint)
        report = {"format_version": REPORT_VERSION, **_summary(model, target), **_placement()}
        _reach(
            target,
            Folder.write,
            {"report.json": json.dumps(report, indent=1, default=plain).encode()},
        )
        return report
    finally:
        if is_local(target.url):
            # Only if they are empty: a failed run leaves no folder that looks like a result.
            for folder in (checkpoint, target):
                with suppress(OSError):
                    os.rmdir(folder.url)


@flow(name="hetero-predict", task_runner=HeteroTaskRunner())
def predict_flow(
    model: str,
    data: str | list[str],
    out: str,
    keep: list[str] | None = None,
    overwrite: bool = False,
    cluster: Cluster = None,
    storage: Storage = None,
    storage_options: SecretDict | None = None,
    read_options: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """Score rows with a saved model, and write the predictions.

    Args:
        model: The folder or URL of a saved model.
        data: The rows to score: a file, folder, glob or URL, or several.
        out: The file, folder or URL for the predictions. Its ending decides the format.
        keep: Columns to copy beside each prediction, such as an id.
        overwrite: Replace earlier predictions, once the new ones are whole.
        cluster: A cluster Block, or its "type-slug/name". Leave empty to use this machine.
        storage: The Block with the store's credentials, or its "type-slug/name".
        storage_options: Further options for the store, as fsspec takes them.
        read_options: Further arguments of `read_data`, such as format, sep or dtypes.

    Returns:
        Where the predictions are, and where the work ran.
    """
    _check_cluster(cluster)
    access = _access(storage, storage_options)
    loaded = _load(model, access) if is_local(model) else load_model.submit(model, access)
    frame = read_data.submit(data, **access, **read_options or {})
    scored = predict.submit(loaded, frame, keep=keep or ())
    write_data.submit(scored, out, overwrite=overwrite, **access).result()
    return {"predictions": redact(out), **_placement()}


def _load(url: str, access: dict[str, Any]) -> Model:
    return Model.load(url, None if is_local(url) else Store(**access))


load_model = task(
    _load, name="load_model", tags=["cpu"], cache_policy=NO_CACHE, persist_result=False
)


def _check_cluster(cluster: Cluster) -> None:
    if cluster and isinstance(cluster, str) and not is_block_name(cluster):
        raise HeteroError(
            f"`cluster` must be a cluster Block or its name, such as "
            f"'hetero-existing-cluster/prod', but is {cluster!r}. For an address, give an ExistingCluster."
        )


def _access(storage: Storage, options: SecretDict | None) -> dict[str, Any]:
    return {"storage": storage or None, "storage_options": options and options.get_secret_value()}


def _reach(folder: Folder, function: Any, *args: Any) -> None:
    """Work on a local folder from here, and on a store from a CPU worker, which has access."""
    if is_local(folder.url):
        function(folder, *args)
    else:
        flow_scope("train_flow").client.submit(function, folder, *args, pure=False).result()


def _claim(target: Folder) -> None:
    """Find out before training, not after it, that the model cannot be written."""
    target.write({".writable": b""})
    target.remove([".writable"])


def _workers_see(target: Folder, resume: bool) -> bool:
    """Say whether checkpoints can go to the folder. Otherwise they stay in the cluster."""
    if not is_local(target.url):
        return True
    scope = flow_scope("train_flow")
    workers = [worker.address for worker in scope.workers(CPU_POOL)]
    seen = bool(workers) and all(
        scope.client.run(os.access, target.url, os.W_OK, workers=workers).values()
    )
    if resume and not seen:
        raise HeteroError(
            f"Resuming needs the CPU workers to read checkpoints in {target}, but they cannot see "
            "that folder. Give a URL or a shared folder as the output."
        )
    return seen


def _save(target: Folder, model: Model, checkpoint: Folder) -> None:
    model.save(target.url, target.store)
    checkpoints.clear(checkpoint)


def _summary(model: Model, target: Folder) -> dict[str, Any]:
    rounds = model.booster.num_boosted_rounds()
    best = int(model.booster.attr("best_iteration") or rounds - 1)
    history = histories.to_json(model.history)
    return {
        "model": str(target),
        "rows": model._recipe.rows,
        "features": len(model.features),
        "parameters": model._recipe.parameters,
        "device": model._recipe.device,
        "rounds": rounds,
        "best_iteration": best,
        "metrics": {name: {m: v[best] for m, v in by.items()} for name, by in history.items()},
        "history": history,
    }


def _placement() -> dict[str, Any]:
    return {"placement": asdict(placement_report())}
