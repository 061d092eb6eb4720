"""Calls an MLflow server from a child process.

MLflow's client takes its credentials, timeouts and retries from environment variables alone, and
keeps the registry's URI and the active model in globals. With a process for each call, two Blocks
can be in use at once, and neither disturbs the user's own use of MLflow.
"""

import base64
import json
import os
import re
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any, Self

from prefect_hetero.errors import HeteroError
from prefect_hetero.storage.failures import on_this_worker
from prefect_hetero.utils.urls import WEB, protocol_of, redact, split

DEFAULT_TIMEOUT = 60

_URI = "MLFLOW_TRACKING_URI"
_REGISTRY_URI = "MLFLOW_REGISTRY_URI"
_TOKEN, _USER, _PASSWORD = (f"MLFLOW_TRACKING_{x}" for x in ("TOKEN", "USERNAME", "PASSWORD"))
_LOGIN = (_TOKEN, _USER, _PASSWORD, "MLFLOW_TRACKING_AUTH", "MLFLOW_TRACKING_AWS_SIGV4")
_HOST_AND_PORT = re.compile(r"[\w.-]+:\d+(/.*)?")


class UnavailableError(HeteroError):
    """MLflow is down or cannot be reached, so the same request may succeed later."""


@dataclass(frozen=True)
class Server:
    """Where MLflow is, and how to log in. It holds secrets, so it does not go in a task graph.

    Attributes:
        variables: The environment variables that MLflow's client reads those from.
        timeout_seconds: How long to wait for an answer, once the server has given its first.
    """

    variables: dict[str, str] = field(repr=False)
    timeout_seconds: int = DEFAULT_TIMEOUT

    @classmethod
    def from_environment(cls, environment: Mapping[str, str]) -> Self | None:
        """Return the server that MLflow's own variables name, if they name one."""
        names = (_URI, _REGISTRY_URI, *_LOGIN)
        variables = {name: environment[name] for name in names if environment.get(name)}
        return cls(variables) if variables.keys() & {_URI, _REGISTRY_URI} else None

    def __str__(self) -> str:
        return redact(self.variables.get(_REGISTRY_URI) or self.variables[_URI])

    def run_url(self, experiment_id: str, run_id: str) -> str | None:
        """Return the address of a run's page. A database or a folder has no pages."""
        if protocol_of(uri := self.variables[_URI]) not in WEB:
            return None
        return f"{redact(uri)}/#/experiments/{experiment_id}/runs/{run_id}"

    def environment(self, inherited: Mapping[str, str]) -> dict[str, str]:
        """Return the environment for MLflow's client, in which this server's settings win."""
        replaced = {_URI, _REGISTRY_URI, *(_LOGIN if self.variables.keys() & _LOGIN else ())}
        kept = {name: value for name, value in inherited.items() if name not in replaced}
        return kept | self.variables

    def call(self, operation: str, **arguments: Any) -> Any:
        """Run a function of the module `operations`, whose arguments and result JSON can hold."""
        require_mlflow()
        request = {"operation": operation, "arguments": arguments, "timeout": self.timeout_seconds}
        path = os.pathsep.join(filter(None, sys.path))
        done = subprocess.run(
            [sys.executable, "-P", "-m", f"{__package__}.operations"],
            input=json.dumps(request).encode(),
            env=self.environment(os.environ) | {"PYTHONPATH": path},
            capture_output=True,
        )
        if done.returncode:
            reason = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise HeteroError(
                f"MLflow's client ended with status {done.returncode}{on_this_worker()}. "
                f"{self.without_secrets(reason)}"
            )
        answer = json.loads(done.stdout)
        if "error" in answer:
            raise self._error(answer["error"], self.without_secrets(answer["reason"]))
        return answer["result"]

    def without_secrets(self, text: str) -> str:
        """Mask the credentials in an error, which may quote the request."""
        variables = self.environment(os.environ)
        token, user, password = (variables.get(x, "") for x in (_TOKEN, _USER, _PASSWORD))
        header = base64.b64encode(f"{user}:{password}".encode()).decode() if password else ""
        for secret in filter(None, (header, token, password)):
            text = text.replace(secret, "***")
        return redact(text)

    def _error(self, kind: str, reason: str) -> HeteroError:
        reason = reason[:600].rstrip(". ")
        if kind == "unavailable":
            return UnavailableError(
                f"MLflow at {self} is not available{on_this_worker()} ({reason}). Check the "
                "address, and that the server is up."
            )
        if kind == "denied":
            has_login = self.environment(os.environ).keys() & _LOGIN
            sent = "the credentials" if has_login else "a request with no login"
            return HeteroError(
                f"MLflow at {self} refused {sent} ({reason}). Give the MLflowTracking Block a "
                "`token`, or a `username` and a `password`, that may do this."
            )
        return HeteroError(f"MLflow at {self}: {reason}.")


def require_mlflow() -> None:
    if not find_spec("mlflow"):
        raise HeteroError(
            f"This needs MLflow, which is not installed{on_this_worker()}. Run "
            "`pip install 'prefect-hetero[mlflow]'` there."
        )


def check_tracking_uri(uri: str) -> str:
    """Return a tracking URI in its usual form. Raise ValueError if it cannot be used.

    >>> check_tracking_uri(" https://mlflow.example.org/team/ ")
    'https://mlflow.example.org/team'
    """
    uri = uri.strip()
    is_web = protocol_of(uri) in WEB
    if not uri or _HOST_AND_PORT.fullmatch(uri) or (is_web and not split(uri).host):
        raise ValueError("The tracking URI needs a scheme and a host, as in http://mlflow:5000.")
    if redact(uri) != uri or re.search(r"(?i)[?&;](password|pwd|token|odbc_connect)=", uri):
        raise ValueError(
            "The tracking URI is stored and shown as plain text, so it may not hold a password "
            "or a query. Use `token`, or `username` and `password`."
        )
    if is_web and "#" in uri:
        raise ValueError("The tracking URI is the server's address, without the part from '#' on.")
    return uri.rstrip("/") if is_web else uri
