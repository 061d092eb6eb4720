"""Serves this project on loopback until Ctrl-C: `python -m deployments.serve [--port PORT]`.

It starts a Prefect server, a work pool and a worker, saves the Blocks and deploys the flows. The
server's database and the logs are in `.serve/`, so runs and edited Blocks persist between starts.
"""

import argparse
import os
import shlex
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import psutil

PROJECT = Path(__file__).resolve().parents[1]
HOME = PROJECT / ".serve"
PREFECT = [sys.executable, "-m", "prefect", "--no-prompt"]
POOL = "hetero"

DEFAULT_PORT = 4200
START_SECONDS = 300
STOP_SECONDS = 10


class Service:
    """A background command. Leaving the context stops it and all its child processes."""

    def __init__(self, name: str, command: list[str], environment: dict[str, str]) -> None:
        self.name, self.log = name, HOME / f"{name}.log"
        with self.log.open("wb") as log:
            # A new session keeps Ctrl-C from reaching it, so that we can stop services in order.
            self.process = subprocess.Popen(
                command,
                cwd=PROJECT,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def check(self) -> None:
        if self.process.poll() is not None:
            self.fail("has stopped")

    def finish(self) -> None:
        with suppress(subprocess.TimeoutExpired):
            if self.process.wait(START_SECONDS) == 0:
                return
        self.fail("failed")

    def fail(self, what: str) -> None:
        tail = "\n".join(self.log.read_text(errors="replace").splitlines()[-15:])
        sys.exit(f"The step {self.name!r} {what}. {self.log} ends with:\n{tail}")

    def __enter__(self) -> "Service":
        return self

    def __exit__(self, *_: object) -> None:
        if self.process.poll() is not None:
            return
        with suppress(psutil.Error):
            parent = psutil.Process(self.process.pid)
            tree = [parent, *parent.children(recursive=True)]
            parent.terminate()
            psutil.wait_procs([parent], STOP_SECONDS)
            for process in tree:
                with suppress(psutil.Error):
                    process.kill()
        self.process.wait()


def free_port(requested: int | None) -> int:
    for port in [DEFAULT_PORT, 0] if requested is None else [requested]:
        with suppress(OSError, OverflowError), socket.create_server(("127.0.0.1", port)) as probe:
            return probe.getsockname()[1]
    sys.exit(f"Port {requested} is in use, or may not be used. Give another, or none.")


def environment_for(api: str) -> dict[str, str]:
    """Return this process's environment, without settings that point Prefect at another server."""
    excluded = ("PREFECT_API_", "PREFECT_PROFILE", "PREFECT_SERVER_DATABASE_", "PREFECT_UI_")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(excluded)}
    defaults = {"PREFECT_WORKER_QUERY_SECONDS": "2", "PREFECT_SERVER_ANALYTICS_ENABLED": "false"}
    if credentials():
        kept["PREFECT_API_AUTH_STRING"] = os.environ["PREFECT_SERVER_API_AUTH_STRING"]
    return {**defaults, **kept, "PREFECT_HOME": str(HOME), "PREFECT_API_URL": api}


def wait_for(url: str, service: Service) -> None:
    deadline = time.monotonic() + START_SECONDS
    with httpx.Client(trust_env=False) as client:
        while time.monotonic() < deadline:
            service.check()
            with suppress(httpx.TransportError):
                if client.get(url, auth=credentials()).is_success:
                    return
            time.sleep(0.2)
    service.fail("is not ready")


def credentials() -> tuple[str, str] | None:
    user, colon, password = os.environ.get("PREFECT_SERVER_API_AUTH_STRING", "").partition(":")
    return (user, password) if colon else None


def serve(port: int, stack: ExitStack) -> None:
    url = f"http://127.0.0.1:{port}"
    environment = environment_for(api := f"{url}/api")

    def start(name: str, *command: str) -> Service:
        return stack.enter_context(Service(name, list(command), environment))

    print("Starting a Prefect server.", flush=True)
    server = start(
        "server", *PREFECT, "server", "start", "--host", "127.0.0.1", "--port", str(port)
    )
    start("samples", sys.executable, "-m", "deployments.samples").finish()
    wait_for(f"{api}/ready", server)

    print("Saving the Blocks, and deploying the flows.", flush=True)
    worker = start("worker", *PREFECT, "worker", "start", "--pool", POOL, "--type", "process")
    start("blocks", sys.executable, "-m", "blocks.save").finish()
    wait_for(f"{api}/work_pools/{POOL}", worker)
    deploy = ["deploy", "--all", "--prefect-file", "deployments/prefect.yaml"]
    start("deploy", *PREFECT, *deploy).finish()

    prefect = Path(sys.executable).with_name("prefect")
    program = [str(prefect)] if prefect.exists() else [sys.executable, "-m", "prefect"]
    run = shlex.join([*program, "deployment", "run", "hetero-train/on-demand", "--watch"])
    print(f"\nThe UI is at {url}\nTo train a model, run this in another terminal:\n")
    print(f"  PREFECT_API_URL={api} {run}\n\nCtrl-C stops it all.", flush=True)
    while True:
        server.check()
        worker.check()
        time.sleep(0.5)


def main() -> None:
    parser = argparse.ArgumentParser(description="Serve this project on loopback until Ctrl-C.")
    parser.add_argument("--port", type=int, help=f"default: {DEFAULT_PORT} if free, else any")
    port = free_port(parser.parse_args().port)
    HOME.mkdir(mode=0o700, exist_ok=True)
    (HOME / ".gitignore").write_text("*\n")
    signals = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    for number in signals:
        signal.signal(number, signal.default_int_handler)
    with ExitStack() as stack:
        try:
            with suppress(KeyboardInterrupt):
                serve(port, stack)
        finally:
            # A second Ctrl-C must not leave the server behind.
            for number in signals:
                signal.signal(number, signal.SIG_IGN)


if __name__ == "__main__":
    main()
