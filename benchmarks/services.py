"""A real Prefect server and a warm cluster, each in processes of their own."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from prefect.testing.utilities import prefect_test_harness


@contextmanager
def prefect_server() -> Iterator[None]:
    """Point this process at a new server with an empty database."""
    with prefect_test_harness(server_startup_timeout=120):
        yield


@contextmanager
def warm_cluster(**settings: Any) -> Iterator[str]:
    """Start a mixed cluster with these fields of `LocalMixedCluster`, and yield its address."""
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "scheduler.json")
        command = [sys.executable, "-m", "prefect_hetero", "cluster", "up", "--port", "0"]
        command += ["--scheduler-file", str(file), "--settings", json.dumps(settings)]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            try:
                while not (file.exists() and file.read_text()):
                    if process.poll() is not None:
                        raise RuntimeError("The cluster did not start. See its output above.")
                    time.sleep(0.1)
                yield json.loads(file.read_text())["address"]
            finally:
                process.terminate()
