"""Trains on data three times the GPU worker's memory limit, and compares with an unlimited worker.

These bins would fit on a GPU, so with a GPU external memory is requested explicitly instead.
Exits with 1 if the models are not equally good.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.growth import gpu_worker
from benchmarks.job import Job, auc, generate, with_hetero
from benchmarks.measuring import Targets, hardware, memory_growth, why_unmeasured
from benchmarks.services import prefect_server, warm_cluster
from prefect_hetero.clusters.gpus import current_gpu

# XGBoost keeps about 70 bytes a row, or 3.5 MB a feature, and a worker's imports take more.
# So much smaller data cannot be three times what a worker needs.
WIDTH = 128


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=7_500_000)
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    size = 4 * given.rows * (WIDTH + 1) / 1e6
    print(f"{hardware()}\n{given.rows:,} rows of {WIDTH} features: {size:.0f} MB", flush=True)
    limited = {} if current_gpu() else {"gpu_memory_limit": f"{size / 3:.0f}MB"}
    variants = {"external": (limited, True if current_gpu() else None), "in memory": ({}, False)}
    scores = []
    with tempfile.TemporaryDirectory() as scratch, prefect_server():
        job = Job(generate(Path(scratch, "job"), given.rows, 200, WIDTH), given.rounds)
        for name, (settings, external) in variants.items():
            with warm_cluster(gpu_workers=1, **settings) as address:
                pid, start = gpu_worker(address), time.perf_counter()
                with memory_growth(pid) as grown:
                    booster = with_hetero(job, address, external)
                took = time.perf_counter() - start
                if gpu_worker(address) != pid:
                    raise RuntimeError("The GPU worker was restarted.")
            scores.append(auc(booster))
            limit = settings.get("gpu_memory_limit", "the machine's memory")
            figures = why_unmeasured() or f"{took:.0f} s, grew by {grown[0]:.0f} MB"
            print(f"{name}, within {limit}: {figures}, AUC {scores[-1]:.4f}", flush=True)
    targets = Targets()
    targets.at_most("Difference of the AUCs, in 0.001", 1e3 * abs(scores[0] - scores[1]), 2)
    return targets.missed


if __name__ == "__main__":
    sys.exit(main())
