"""The `log_model` task."""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import xgboost
from prefect import task
from prefect.artifacts import create_link_artifact
from prefect.blocks.core import Block
from prefect.cache_policies import NO_CACHE
from prefect.runtime import flow_run, task_run
from prefect.utilities.urls import url_for

from prefect_hetero.diagnostics.progress import log_notice
from prefect_hetero.errors import HeteroError
from prefect_hetero.models.loading import as_model
from prefect_hetero.models.model import Model
from prefect_hetero.placement.builtin import builtin
from prefect_hetero.placement.context import current_context
from prefect_hetero.report.artifacts import optional_artifact
from prefect_hetero.report.model_card import model_figures
from prefect_hetero.report.tracking.content import check_registration, run_content
from prefect_hetero.report.tracking.packaging import write_pyfunc
from prefect_hetero.storage.mlflow.block import MLflowTracking, server_of, tracking_block
from prefect_hetero.storage.mlflow.server import require_mlflow
from prefect_hetero.utils.urls import redact

_ARTIFACT = "mlflow-run"


@dataclass(frozen=True)
class MLflowRun:
    """Where `log_model` put a model.

    Attributes:
        run_id: The id of the MLflow run.
        url: The address of its page, or None if the tracking URI is not a server's.
        model_uri: `models:/NAME/VERSION`, or `runs:/RUN_ID/model` if it is not registered.
        name: The name that it is registered under, if any.
        version: Its version under that name.
    """

    run_id: str
    url: str | None
    model_uri: str
    name: str | None
    version: int | None


@task(cache_policy=NO_CACHE)
@builtin
def log_model(
    model: Model | xgboost.Booster | str | os.PathLike[str],
    *,
    tracking: MLflowTracking | str,
    name: str | None = None,
    alias: str | None = None,
    params: Mapping[str, Any] | None = None,
    metrics: Mapping[str, float] | None = None,
    tags: Mapping[str, Any] | None = None,
    storage: Block | str | None = None,
    run_id: str | None = None,
) -> MLflowRun:
    """Log a model to a new MLflow run, with its parameters, its history and its data's version.

    The model is logged as a pyfunc that takes raw rows. The result has the attributes `run_id`,
    `url`, `model_uri`, `name` and `version`.

    Args:
        model: A `Model`, an `xgboost.Booster`, or the path or URL of either.
        tracking: An `MLflowTracking` Block, its "type-slug/name", or a server's address.
        name: Register the model as a new version under this name.
        alias: Point this alias, such as "champion", at that version.
        params: More parameters to log.
        metrics: More metrics to log, such as the result of `evaluate`.
        tags: Tags for the run.
        storage: The Block with the credentials for the model's URL.
        run_id: Log to this MLflow run in place of a new one, and end it. For the best model of a
            search, give its result's `mlflow_run_id`.
    """
    block = tracking_block(tracking)
    check_registration(name, alias)
    for argument, given in {"params": params, "metrics": metrics, "tags": tags}.items():
        if not isinstance(given, Mapping | None):
            raise HeteroError(f"`{argument}` must be a dict, but is a {type(given).__name__}.")
    require_mlflow()
    model = as_model(model, storage, "log_model")
    server, all_tags = server_of(block), {**prefect_tags(), **(tags or {})}
    content = run_content(
        flow_run.name, model_figures(model), params or {}, metrics or {}, all_tags
    )
    with TemporaryDirectory(prefix="hetero-model-") as folder:
        logged = server.call(
            "log",
            experiment=block.experiment,
            run=vars(content),
            pyfunc=asdict(write_pyfunc(model, Path(folder))),
            name=name,
            alias=alias,
            run_id=run_id,
        )
    is_new, run_id, version = run_id is None, logged["run_id"], logged["version"]
    uri = f"models:/{name}/{version}" if name else f"runs:/{run_id}/model"
    run = MLflowRun(run_id, server.run_url(logged["experiment_id"], run_id), uri, name, version)
    aliased = f", with the alias {alias!r}," if alias else ""
    # With neither a flow nor a connection, Prefect would warn that it cannot store the line.
    if flow_run.id or current_context():
        log_notice(f"Logged {uri}{aliased} to the MLflow run {run.url or run_id}")
    if is_new:
        link_to_run(run.url)
    return run


def link_to_run(url: str | None) -> None:
    """Link from the Prefect run to an MLflow run's page, if there are both."""
    if url and task_run.id:
        with optional_artifact(_ARTIFACT):
            create_link_artifact(url, "MLflow run", _ARTIFACT)


def prefect_tags() -> dict[str, str]:
    """Return the tags that lead from the MLflow run to the Prefect run."""
    url = flow_run.id and redact(url_for("flow-run", flow_run.id) or "")
    tags = {
        "prefect.flow_name": flow_run.flow_name,
        "prefect.flow_run_id": flow_run.id,
        "prefect.flow_run_name": flow_run.name,
        "prefect.flow_run_url": url,
        "prefect.task_run_id": task_run.id,
        "mlflow.source.name": flow_run.flow_name,
        # MLflow shows this one at the top of the run's page, as Markdown.
        "mlflow.note.content": url and f"Logged by [this Prefect flow run]({url}).",
    }
    return {name: value for name, value in tags.items() if value}
