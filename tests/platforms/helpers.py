"""Processes and certificates for the platform tests."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import trustme

from tests.support import REPOSITORY, wait_until

COMMAND = [sys.executable, "-m", "prefect_hetero"]


class Process:
    """A program whose output goes to a file, and which is killed with its context."""

    def __init__(self, command, log, cwd=None, **env):
        self.log = Path(log)
        environment = {
            **os.environ,
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": os.pathsep.join(filter(None, [str(REPOSITORY), os.getenv("PYTHONPATH")])),
            "CUDA_VISIBLE_DEVICES": "",
            "OMP_NUM_THREADS": "1",
            **env,
        }
        with open(log, "ab") as output:
            self.popen = subprocess.Popen(
                list(map(str, command)),
                cwd=cwd or self.log.parent,
                env={name: str(value) for name, value in environment.items() if value is not None},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    @property
    def running(self):
        return self.popen.poll() is None

    def wait_for(self, text, seconds=120):
        wait_until(lambda: text in self.output or not self.running, repr(text), seconds)
        assert text in self.output, self.output

    def exit_code(self, seconds=120):
        with suppress(subprocess.TimeoutExpired):
            return self.popen.wait(seconds)
        raise AssertionError(f"Still running after {seconds} s:\n{self.output}")

    def kill(self):
        if self.running:
            os.killpg(self.popen.pid, signal.SIGKILL)
        self.popen.wait()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.kill()


def certificates(folder):
    """Write an authority and a certificate with its key. Return them as a Block's fields."""
    folder.mkdir(exist_ok=True)
    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    issued = authority.issue_cert("localhost", "127.0.0.1")
    issued.private_key_and_cert_chain_pem.write_to_path(folder / "host.pem")
    return {"tls_ca_file": str(folder / "ca.pem"), "tls_cert_file": str(folder / "host.pem")}


def flags(fields):
    return [word for name, v in fields.items() for word in (f"--{name.replace('_', '-')}", v)]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
