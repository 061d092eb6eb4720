"""Runs Python on this machine's GPUs, or else on simulated ones, and says which.

`python -m tests.gpu -m pytest -m gpu` is what `make test-gpu` runs.
"""

import subprocess
import sys
from contextlib import nullcontext

from prefect_hetero.clusters.gpus import visible_gpus
from tests.gpu import simulator


def main():
    names = [gpu.name for gpu in visible_gpus()]
    where = (
        f"{len(names)} GPU(s) of this machine: {', '.join(names)}"
        if names
        else f"{len(simulator.GPU_BYTES)} SIMULATED GPUs, as this machine has none"
    )
    print(f"Running on {where}.", flush=True)
    with nullcontext() if names else simulator.environment() as environment:
        code = subprocess.call([sys.executable, *sys.argv[1:]], env=environment)
    print(f"That ran on {where}.")
    return code


if __name__ == "__main__":
    sys.exit(main())
