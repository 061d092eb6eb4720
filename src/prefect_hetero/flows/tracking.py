"""Logs the ready-made flows' models to MLflow, and moves nightly's alias."""

import json
import posixpath
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

from prefect import get_run_logger

from prefect_hetero.diagnostics.progress import warn
from prefect_hetero.errors import HeteroError
from prefect_hetero.execution.session import flow_context
from prefect_hetero.flows.settings import Tracking
from prefect_hetero.models.files import Folder
from prefect_hetero.models.model import Model
from prefect_hetero.report.current import reach
from prefect_hetero.report.tracking.content import check_registration
from prefect_hetero.report.tracking.task import log_model
from prefect_hetero.storage.mlflow.block import MLflowTracking, server_of, tracking_block
from prefect_hetero.storage.mlflow.server import UnavailableError
from prefect_hetero.utils.urls import redact

DEFAULT_ALIAS = "champion"


@dataclass(frozen=True)
class Tracker:
    """Where a flow logs its model, and the name and alias that it registers it under."""

    block: MLflowTracking
    name: str | None
    alias: str | None

    @classmethod
    def of(
        cls,
        tracking: Tracking,
        name: str | None,
        alias: str | None,
        out: str,
        default_alias: str | None = None,
    ) -> Self | None:
        """Return what a flow's parameters ask for, once MLflow has been tried with them."""
        if not tracking:
            if name or alias:
                raise HeteroError("`model_name` and `alias` are for MLflow. Give `tracking` too.")
            return None
        alias = alias or default_alias
        name = name or (default_name(out) if alias else None)
        check_registration(name, alias, "model_name")
        block = tracking_block(tracking)
        try:
            server_of(block).call("check", experiment=block.experiment)
        except UnavailableError as error:
            with flow_context("A ready-made flow").entered():
                warn(f"{error} Training goes on, as the server may be back by its end.")
        return cls(block, name, alias)

    def log(self, model: Model, target: Folder, **entries: Any) -> dict[str, Any]:
        """Log a saved model with more arguments of `log_model`. Return its entry in the report.

        A failure is returned in that entry as `error`, so that the reports are still written.
        """
        entries["tags"] = {"model_folder": str(target), **entries.get("tags", {})}
        names: dict[str, Any] = {"name": self.name, "alias": self.alias}
        try:
            return asdict(log_model(model, tracking=self.block, **names, **entries))
        except (HeteroError, OSError) as error:
            names["run_id"] = entries.get("run_id")
            given = "".join(f", {argument}={value!r}" for argument, value in names.items() if value)
            return {
                "error": f"The model is saved in {target}, but logging it failed. {error} To log "
                f"it later, call `log_model({str(target)!r}, tracking=...{given})`."
            }

    def set_alias(self, run: Folder) -> None:
        """Point the alias at the version that the model of a nightly run is registered as."""
        logged, logger = reach(run, _read_entry), get_run_logger()
        if logged.get("name") != self.name:
            logger.warning(
                "Another run has moved `latest` to %s. That model is not registered as %r, so the "
                "alias %r does not follow it.",
                run,
                self.name,
                self.alias,
            )
            return
        version = logged["version"]
        server_of(self.block).call("set_alias", name=self.name, alias=self.alias, version=version)
        logger.info("models:/%s@%s now points at version %s.", self.name, self.alias, version)


def default_name(out: str) -> str:
    """Name a registered model after its output folder.

    >>> default_name("s3://lake/models/churn/"), default_name("hdfs://lake:8020")
    ('churn', 'lake-8020')
    """
    path = out if "://" in out else Folder(out).url
    return re.sub(r"[:@]", "-", posixpath.basename(posixpath.normpath(redact(path))))


def gate_entries(figures: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `metrics` and `tags` of `log_model` that hold the gate's result."""
    if not (gate := figures["gate"]):
        return {"tags": {"gate": "not checked"}}
    metric = gate["metric"]
    scores = {metric: gate["score"], "floor": gate["floor"]}
    scores[f"current-{metric}"] = (figures["comparison"] or {}).get("current")
    tags = {"gate": "passed" if gate["passed"] else "failed"}
    return {
        "metrics": {f"gate-{name}": value for name, value in scores.items() if value is not None},
        "tags": tags | ({"gate.reason": gate["reason"]} if gate["reason"] else {}),
    }


def report_entries(model: Model, logged: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return the entries of a report that name the MLflow run. The model card shows the notes."""
    if logged is None:
        return {}
    notes = {"MLflow run": logged.get("url") or logged.get("run_id") or "logging failed"}
    notes |= {"MLflow model": logged["model_uri"]} if "model_uri" in logged else {}
    return {"mlflow": logged, "notes": model.notes | notes}


def _read_entry(run: Folder) -> dict[str, Any]:
    return dict(json.loads(run.read("report.json")).get("mlflow", {}))
