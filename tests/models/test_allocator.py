"""Training on a CPU reuses freed memory, and leaves Dask's allocator setting as it was."""

import os
import platform
import subprocess
import sys

import pytest

FAULTS = """
import resource
from prefect_hetero.utils.allocator import reusing_freed_memory

def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(100):
        b"x" * 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

before = faults()
with reusing_freed_memory():
    inside = faults()
print(before, inside, faults())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the setting is glibc's")
@pytest.mark.parametrize(
    ("settings", "is_reused"),
    [
        ({"MALLOC_TRIM_THRESHOLD_": "65536"}, [False, True, False]),
        ({"MALLOC_TRIM_THRESHOLD_": "65536", "MALLOC_MMAP_THRESHOLD_": "65536"}, [False] * 3),
        ({}, [True] * 3),
    ],
)
def test_only_dasks_setting_is_suspended(settings, is_reused):
    others = {name: value for name, value in os.environ.items() if not name.startswith("MALLOC_")}
    printed = subprocess.check_output([sys.executable, "-c", FAULTS], env=others | settings)
    # A hundred new buffers have 25,600 pages.
    assert [int(count) < 2560 for count in printed.split()] == is_reused
