"""Getting Hadoop and Kerberos onto this machine."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path


class Unavailable(Exception):
    """This machine cannot run the test HDFS."""


def fetch():
    """Return the folder that holds the servers, which are downloaded only the first time."""
    # An environment made by uv has no pip, but the interpreter behind it does.
    python = sys.executable if importlib.util.find_spec("pip") else sys._base_executable
    done = subprocess.run(
        ["bash", Path(__file__).with_name("fetch")],
        env={"PYTHON": python, **os.environ},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise Unavailable(f"The test HDFS needs Debian 12 and Java 17: {done.stderr[-500:]}")
    return Path(done.stdout.strip())
