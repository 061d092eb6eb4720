"""The requests to MLflow. This runs as a process of its own: `server` says why.

It reads one request from its input, and writes the result or the error to its output, as JSON.
"""

import json
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import mlflow
import requests
from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, Metric, Param, RunTag
from mlflow.exceptions import MlflowException, RestException

from prefect_hetero.errors import HeteroError

_ARTIFACT_PATH = "model"
_FIRST_ANSWER_SECONDS = 7
_MISSING = "RESOURCE_DOES_NOT_EXIST"
_KEY_TAG = "hetero.key"


class Operations:
    """Each public method is one call of `Server.call`."""

    def __init__(self, timeout: int) -> None:
        self._timeout = timeout
        # By default MLflow retries for minutes, even when nothing listens at the address.
        _set_patience(min(timeout, _FIRST_ANSWER_SECONDS), retries=1)
        self._client = MlflowClient()

    def check(self, experiment: str) -> None:
        """Check the address, the login and the experiment, and change nothing."""
        self._find_experiment(experiment)

    def log(
        self,
        experiment: str,
        run: dict[str, Any],
        pyfunc: dict[str, Any],
        name: str | None,
        alias: str | None,
        run_id: str | None = None,
    ) -> dict[str, Any]:
        """Fill a run with the fields of a `RunContent`, and its model with those of a `Pyfunc`."""
        client = self._client
        if run_id:
            info = client.get_run(run_id).info
            self._has_answered()
            client.log_batch(run_id, tags=[RunTag(*each) for each in run["tags"].items()])
        else:
            experiment_id = self._open_experiment(experiment)
            info = client.create_run(experiment_id, tags=run["tags"], run_name=run["name"]).info
        try:
            self._log_content(info.run_id, run, int(time.time() * 1000))
            with TemporaryDirectory() as folder:
                _save_pyfunc(path := f"{folder}/{_ARTIFACT_PATH}", info.run_id, **pyfunc)
                client.log_artifacts(info.run_id, path, _ARTIFACT_PATH)
            version = self._register(name, info) if name else None
            client.set_terminated(info.run_id)
            # Last, so that a call that fails has not changed what is served.
            if name and alias and version:
                self.set_alias(name, alias, version)
        except Exception:
            _set_patience(min(self._timeout, _FIRST_ANSWER_SECONDS), retries=0)
            with suppress(Exception):
                client.set_terminated(info.run_id, "FAILED")
            raise
        return {"experiment_id": info.experiment_id, "run_id": info.run_id, "version": version}

    def log_search(
        self,
        experiment: str,
        parent: dict[str, Any],
        run_id: str | None,
        trials: list[dict[str, Any]],
        is_repeat: bool,
    ) -> dict[str, str]:
        """Add runs under a parent, which is made unless it has a `run_id`.

        Each run has the fields of a `RunContent`, a unique `key`, the times of its `start` and
        `end`, and a `status` if it has ended. After a call that failed, `is_repeat` finds the runs
        that it left by their keys, so that none is made twice.
        """
        experiment_id = self._open_experiment(experiment)
        run_id = run_id or self._open_run(experiment_id, parent, {}, is_repeat)
        for trial in trials:
            nested = {"mlflow.parentRunId": run_id}
            self._end_run(self._open_run(experiment_id, trial, nested, is_repeat), trial)
        if parent["status"]:
            self._end_run(run_id, parent)
        return {"experiment_id": experiment_id, "run_id": run_id}

    def set_alias(self, name: str, alias: str, version: int) -> None:
        self._client.set_registered_model_alias(name, alias, str(version))

    def download(
        self, uri: str, folder: str, name: str | None, alias: str | None, version: str | None
    ) -> dict[str, Any]:
        """Download a model. Return its path, its flavors, and its version."""
        if name:
            version = self._find_version(name, alias, version)
            uri = self._client.get_model_version_download_uri(name, version)
        else:
            self._client.search_experiments(max_results=1)
            self._has_answered()
        path = Path(mlflow.artifacts.download_artifacts(uri, dst_path=folder))
        is_model = (path / "MLmodel").is_file()
        flavors = mlflow.models.Model.load(str(path)).flavors if is_model else {}
        return {"path": str(path), "flavors": flavors, "version": version}

    def _has_answered(self) -> None:
        _set_patience(self._timeout, retries=3)

    def _open_run(
        self, experiment_id: str, run: dict[str, Any], tags: dict[str, str], may_exist: bool
    ) -> str:
        query = f"tags.`{_KEY_TAG}` = '{run['key']}'"
        found = self._client.search_runs([experiment_id], query) if may_exist else []
        tags = {**run["tags"], **tags, _KEY_TAG: run["key"]}
        opened = found or [self._client.create_run(experiment_id, run["start"], tags, run["name"])]
        return str(opened[0].info.run_id)

    def _end_run(self, run_id: str, run: dict[str, Any]) -> None:
        # MLflow stores a point only once if it comes again with the same time.
        self._log_content(run_id, run, run["end"])
        self._client.set_terminated(run_id, run["status"], run["end"])

    def _open_experiment(self, name: str) -> str:
        if (experiment_id := self._find_experiment(name)) is None:
            with _ignoring("RESOURCE_ALREADY_EXISTS"):
                self._client.create_experiment(name)
            experiment_id = self._find_experiment(name)
        assert experiment_id is not None
        return experiment_id

    def _find_experiment(self, name: str) -> str | None:
        found = self._client.get_experiment_by_name(name)
        self._has_answered()
        if found and found.lifecycle_stage != "active":
            raise HeteroError(f"The experiment {name!r} is deleted. Restore it, or choose another")
        return found.experiment_id if found else None

    def _find_version(self, name: str, alias: str | None, version: str | None) -> str:
        registered = None
        with _ignoring(_MISSING):
            registered = self._client.get_registered_model(name)
        self._has_answered()
        if registered is None:
            raise HeteroError(
                f"No model is registered as {name!r}. `log_model(..., name=)` registers one"
            )
        if alias:
            if alias not in registered.aliases:
                known = ", ".join(map(repr, sorted(registered.aliases))) or "none"
                raise HeteroError(f"The model {name!r} has no alias {alias!r}. It has {known}")
            return str(registered.aliases[alias])
        latest = max((int(each.version) for each in registered.latest_versions or ()), default=0)
        with _ignoring(_MISSING):
            return str(self._client.get_model_version(name, version or str(latest or 1)).version)
        newest = f"Its latest is {latest}" if latest else "It has none at all"
        raise HeteroError(f"The model {name!r} has no version {version or 1}. {newest}")

    def _log_content(self, run_id: str, run: dict[str, Any], now: int) -> None:
        metrics = [Metric(key, value, now, step) for key, value, step in run["metrics"]]
        params = [Param(key, value) for key, value in run["params"].items()]
        self._client.log_batch(run_id, metrics, params, synchronous=True)
        if datasets := [DatasetInput(Dataset(**each)) for each in run["datasets"]]:
            self._client.log_inputs(run_id, datasets)

    def _register(self, name: str, run: Any) -> int:
        with _ignoring("RESOURCE_ALREADY_EXISTS"):
            self._client.create_registered_model(name)
        source = f"{run.artifact_uri}/{_ARTIFACT_PATH}"
        return int(self._client.create_model_version(name, source, run.run_id).version)


def _save_pyfunc(
    path: str, run_id: str, signature: dict[str, str], metadata: dict[str, Any], **options: Any
) -> None:
    model = mlflow.models.Model(
        artifact_path=_ARTIFACT_PATH,
        run_id=run_id,
        signature=mlflow.models.ModelSignature.from_dict(signature),
        metadata=metadata,
    )
    # MLflow would otherwise add the lock file of a project in the working folder, and prefer it
    # to the requirements.
    os.environ["MLFLOW_UV_AUTO_DETECT"] = "false"
    mlflow.pyfunc.save_model(path, mlflow_model=model, **options)


def _set_patience(seconds: int, retries: int) -> None:
    os.environ.update(
        MLFLOW_HTTP_REQUEST_TIMEOUT=str(seconds),
        MLFLOW_HTTP_REQUEST_MAX_RETRIES=str(retries),
        MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR="1",
    )


@contextmanager
def _ignoring(code: str) -> Iterator[None]:
    try:
        yield
    except MlflowException as error:
        if error.error_code != code:
            raise


def _explain(error: Exception) -> dict[str, str]:
    """Return an error's kind, and its reason in short."""
    cause: BaseException | None = error
    while cause and not isinstance(cause, requests.RequestException):
        cause = cause.__cause__ or cause.__context__
    if isinstance(cause, requests.exceptions.SSLError):
        return {"error": "other", "reason": f"TLS failed. Check `server_cert_path`. {cause}"}
    if isinstance(cause, requests.Timeout | requests.ConnectionError):
        reason = "it does not answer" if "timed out" in str(cause) else "the connection failed"
        return {"error": "unavailable", "reason": reason}
    if isinstance(cause, requests.exceptions.RetryError):
        return {"error": "unavailable", "reason": str(cause)}
    status = _status_of(cause or error)
    if status in (401, 403):
        return {"error": "denied", "reason": f"HTTP {status}"}
    if status in (408, 429) or status >= 500:
        return {"error": "unavailable", "reason": f"HTTP {status}: {error}"}
    is_worded = isinstance(error, HeteroError | MlflowException)
    return {"error": "other", "reason": str(error) if is_worded else repr(error)}


def _status_of(error: BaseException) -> int:
    """Return the HTTP status that an error reports, or 0 if it does not come from an answer."""
    if isinstance(error, requests.HTTPError) and error.response is not None:
        return error.response.status_code
    if isinstance(error, RestException):
        return int(error.get_http_status_code())
    # Of a proxy's answer, and of a failed download, MLflow keeps nothing but a message.
    found = re.search(r"error code (\d{3}) != 200|(\d{3}) (?:Client|Server) Error", str(error))
    return int(found[1] or found[2]) if found else 0


def _main() -> None:
    request = json.load(sys.stdin)
    # MLflow prints links and progress bars, which must not end up in the answer.
    output = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    answer: dict[str, Any]
    try:
        operation = getattr(Operations(request["timeout"]), request["operation"])
        answer = {"result": operation(**request["arguments"])}
    except Exception as error:
        answer = _explain(error)
    with output:
        json.dump(answer, output, default=str)


if __name__ == "__main__":
    _main()
