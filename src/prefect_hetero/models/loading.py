"""Turns a task's `model` argument into a `Model`, on a worker that may open its store."""

import os
from typing import TYPE_CHECKING

import xgboost

from prefect_hetero.diagnostics.progress import log_notice
from prefect_hetero.errors import HeteroError
from prefect_hetero.models.files import Folder, task_context
from prefect_hetero.models.model import Model
from prefect_hetero.models.registry import fetched, find_server, is_model_uri
from prefect_hetero.placement.pools import CPU_POOL, GPU_MARKER
from prefect_hetero.run_store.shared import Shared
from prefect_hetero.storage.mlflow.server import Server
from prefect_hetero.storage.stores import Store, is_local

if TYPE_CHECKING:
    from prefect.blocks.core import Block


def as_model(model: object, storage: "Block | Store | str | None", task_name: str) -> Model:
    """Return a task's `model` argument as a Model, loading it if it is a path or a URL."""
    if isinstance(model, Model):
        return model
    if isinstance(model, xgboost.Booster):
        return Model(model)
    if not isinstance(model, str | os.PathLike):
        raise HeteroError(
            f"{task_name} needs a Model, an xgboost.Booster, or the path or URL of either, but was "
            f"given a {type(model).__name__}."
        )
    context = task_context()
    if context is None or GPU_MARKER not in context.annotation.pool:
        return Model.load(model, storage)
    # Load on a CPU worker, so that GPU workers need neither credentials nor access to the store.
    loaded: Model
    if is_model_uri(model):
        server = Shared(None if storage is None else find_server(str(model), storage))
        with context.using(CPU_POOL).entered():
            future = context.client.submit(_load_from_mlflow, str(model), server, pure=False)
            loaded, notice = future.result()
        log_notice(notice)
        return loaded
    if is_local((source := Folder(model, storage)).url):
        return Model.load(source.url, source.store)
    with context.using(CPU_POOL).entered():
        loaded = context.client.submit(load_model, source, pure=False).result()
    return loaded


def _load_from_mlflow(uri: str, server: Shared[Server | None]) -> tuple[Model, str]:
    """Return the model, and the line for the log, which only the task itself can write to."""
    notices: list[str] = []
    with fetched(uri, server.get(), notices.append) as path:
        return Model.load(path), " ".join(notices)


def load_model(source: Folder) -> Model:
    return Model.load(source.url, source.store)
