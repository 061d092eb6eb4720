"""Real MLflow servers: one that tracks runs, and one that serves a model."""

import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from tempfile import TemporaryFile

import httpx

from tests.support import wait_until


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def _running(arguments, **variables):
    """Run a command of MLflow that listens on a port, and give its URL once it is up."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    # MLflow starts `uvicorn` by name.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    listen = ["--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    with TemporaryFile() as log:
        process = subprocess.Popen(
            [sys.executable, "-m", "mlflow", *arguments, *listen],
            env=os.environ | {"PATH": path} | variables,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )

        def is_up():
            if process.poll() is not None:
                log.seek(0)
                raise AssertionError(f"MLflow ended:\n{log.read().decode()}")
            with suppress(httpx.TransportError):
                return httpx.get(f"{url}/health").is_success

        try:
            wait_until(is_up, f"mlflow {arguments[0]}", seconds=150, pause=0.2)
            yield url
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def tracking_server(folder):
    """Run `mlflow server` with its database and artifacts in a folder, and give its URL."""
    stores = ["--backend-store-uri", f"sqlite:///{folder}/mlflow.db"]
    stores += ["--artifacts-destination", f"{folder}/artifacts"]
    # The runner of background jobs needs packages that only the full `mlflow` brings.
    return _running(["server", *stores], MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false")


@contextmanager
def serving(model_uri, tracking_uri):
    """Run `mlflow models serve`, and give a function that posts JSON to it.

    For example, `post({"dataframe_records": rows}).json()["predictions"]`.
    """
    arguments = ["models", "serve", "--model-uri", model_uri, "--env-manager", "local"]
    with _running(arguments, MLFLOW_TRACKING_URI=tracking_uri) as url:
        yield lambda body: httpx.post(f"{url}/invocations", json=body, timeout=60)


class Gateway(ThreadingHTTPServer):
    """A reverse proxy that demands a login, as most MLflow servers have in front of them.

    Attributes:
        logins: The `Authorization` headers that it accepts.
        is_down: Given a request's path, says whether to answer "503 Service Unavailable".
    """

    def __init__(self, target, *logins):
        super().__init__(("127.0.0.1", 0), _Forward)
        self.logins, self.is_down = logins, lambda path: False
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.client = httpx.Client(base_url=target, timeout=60)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()
        self.client.close()


class _Forward(BaseHTTPRequestHandler):
    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        login = self.headers.get("Authorization")
        if self.server.is_down(self.path):
            status, content = 503, b"Service Unavailable"
        elif self.server.logins and login not in self.server.logins:
            status, content = 401, f"Unknown login {login}".encode()
        else:
            headers = {"Content-Type": self.headers.get("Content-Type", "application/json")}
            answer = self.server.client.request(
                self.command, self.path, content=body, headers=headers
            )
            status, content = answer.status_code, answer.content
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = forward

    def log_message(self, *_):
        pass
