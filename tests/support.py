"""Helpers that every test module may use."""

import time
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).resolve().parents[1]


def wait_until(condition, what, seconds=60, pause=0.05):
    """Call `condition` until it returns a true value, and return that value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Waited {seconds}s for {what}"
        time.sleep(pause)
    return value


def sample(name):
    """Return the path of a real sample file, which lies outside the repository."""
    path = REPOSITORY.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"the sample data is not at {path}")
    return path
