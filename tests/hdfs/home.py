"""Getting Hadoop and Kerberos onto this machine."""

import ctypes.util
import importlib.util
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path


class Unavailable(Exception):
    """This machine cannot run the test HDFS."""


def fetch():
    """Return the folder that holds the servers, which are downloaded only the first time."""
    if not ctypes.util.find_library("gssapi_krb5"):
        raise Unavailable("The test HDFS needs libgssapi_krb5 (Debian's libgssapi-krb5-2).")
    # An environment made by uv has no pip, but the interpreter behind it does.
    python = sys.executable if importlib.util.find_spec("pip") else sys._base_executable
    done = subprocess.run(
        ["bash", Path(__file__).with_name("fetch"), _cache() / "minihdfs"],
        env={"PYTHON": python, **os.environ},
        capture_output=True,
        text=True,
        timeout=900,
    )
    if done.returncode:
        raise Unavailable(f"The test HDFS needs Debian 12 and Java 17: {done.stderr[-500:]}")
    return Path(done.stdout.strip())


def _cache():
    """Return the user's cache folder, or this Python environment for a user who has none."""
    with suppress(OSError, RuntimeError):
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        cache.mkdir(parents=True, exist_ok=True)
        if os.access(cache, os.W_OK):
            return cache
    return Path(sys.prefix)
