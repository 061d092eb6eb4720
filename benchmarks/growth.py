"""How time and memory grow with the job.

Exits with 1 if a target is missed.
"""

import argparse
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

import xgboost
from distributed import Client

from benchmarks.job import FEATURES, Job, generate, with_hetero
from benchmarks.measuring import Targets, hardware, interleave, memory_growth
from benchmarks.services import prefect_server, warm_cluster

ROW_MB = 4 * (len(FEATURES) + 1) / 1e6
# Smaller changes in a process's memory are allocator noise.
NOISE_MB = 20


def gpu_worker(address: str) -> int:
    with Client(address) as client:
        workers = client.scheduler_info(n_workers=-1)["workers"]
        [at] = [at for at, worker in workers.items() if "GPU" in worker["resources"]]
        return int(client.run(os.getpid, workers=[at])[at])


def train_and_watch_memory(
    job: Job, address: str, pid: int
) -> tuple[xgboost.Booster, float, float]:
    """Return the model, and the MB by which the flow's process and the GPU worker's grew."""
    with memory_growth() as in_flow, memory_growth(pid) as in_worker:
        booster = with_hetero(job, address)
    return booster, in_flow[0], in_worker[0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000, help="of the usual size")
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    print(hardware(), flush=True)
    rows, targets = given.rows, Targets()
    sizes = {"usual": (rows, 200), "rows": (10 * rows, 200), "files": (rows, 2000)}

    with tempfile.TemporaryDirectory() as scratch, prefect_server():
        small = Job(generate(Path(scratch, "small"), 20_000, 20), rounds=2)
        jobs = {
            n: Job(generate(Path(scratch, n), *size), given.rounds) for n, size in sizes.items()
        }
        with warm_cluster(gpu_workers=1) as address:
            with_hetero(small, address)
            run = partial(train_and_watch_memory, address=address, pid=gpu_worker(address))
            found = interleave({n: partial(run, job) for n, job in jobs.items()}, given.repeats)
        grown = {name: max(result[1] for result in each.results) for name, each in found.items()}
        for name, (count, files) in sizes.items():
            size = f"{count:,} rows in {files:,} files"
            print(f"{size:<34}{found[name]!s:<30}the flow's process grew by {grown[name]:.1f} MB")
        for name in ("rows", "files"):
            ratio = found[name].median / found["usual"].median
            targets.at_most(f"Time for ten times the {name}", ratio, 11)
            targets.at_most(
                "  and MB more in the flow's process", grown[name] - grown["usual"], NOISE_MB
            )
        share = 10 * rows * ROW_MB
        peak = max(result[2] for result in found["rows"].results)
        targets.at_most(
            f"GPU worker's host memory over its {share:.0f} MB of rows", peak / share, 1.5
        )
    return targets.missed


if __name__ == "__main__":
    sys.exit(main())
