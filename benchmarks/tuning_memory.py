"""Checks that the workers' memory stays flat over a long search.

Exits with 1 if it does not.
"""

import json
import os
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

import psutil
from distributed import Client, Worker

from benchmarks.growth import NOISE_MB
from benchmarks.job import size_options
from benchmarks.measuring import Targets, hardware, why_unmeasured
from benchmarks.search import Search, with_hetero
from benchmarks.services import prefect_server, warm_cluster
from prefect_hetero.clusters.gpus import visible_gpus


def worker_processes(address: str) -> dict[str, int]:
    def identify(dask_worker: Worker) -> tuple[str, int]:
        return f"the worker {dask_worker.name}", os.getpid()

    with Client(address) as client:
        return dict(sorted(client.run(identify).values()))


def record(folder: Path, pids: dict[str, int], gpu: str, trial: int) -> None:
    """Note the memory in MB. The search calls this before each trial, when none is running."""
    used = {name: psutil.Process(pid).memory_info().rss / 1e6 for name, pid in pids.items()}
    used |= {f"GPU {each.id}": (each.memory - each.free) / 1e6 for each in visible_gpus(gpu)}
    Path(folder, f"{trial}.json").write_text(json.dumps(used))


def growth_over_search(search: Search, folder: Path) -> dict[str, tuple[float, float]]:
    """Return the median MB in the second tenth of the trials, and in the last tenth."""
    count, gpu = len(search.trials), "".join(each.id for each in visible_gpus()[:1])
    with prefect_server(), warm_cluster(gpu_workers=1) as address:
        with_hetero(search, address, partial(record, folder, worker_processes(address), gpu))
    samples = [json.loads(Path(folder, f"{trial}.json").read_text()) for trial in range(count)]
    early, late = samples[count // 10 : count // 5], samples[-(count // 10) :]
    return {
        name: (statistics.median(s[name] for s in early), statistics.median(s[name] for s in late))
        for name in samples[0]
    }


def main() -> int:
    parser = size_options(__doc__, rows=100_000, rounds=5, repeats=1)
    parser.add_argument("--trials", type=int, default=200)
    given, targets = parser.parse_args(), Targets()
    if given.trials < 10:
        parser.error("--trials must be at least 10")
    size = f"{given.trials} trials of {given.rounds} rounds on {given.rows:,} generated rows"
    print(f"{hardware()}\n{size}", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        search = Search.generate(
            Path(scratch, "search"), given.rows, given.files, given.rounds, given.trials
        )
        for _ in range(given.repeats):
            for name, (early, late) in growth_over_search(search, Path(scratch)).items():
                if reason := why_unmeasured():
                    print(f"Memory of {name}: {reason}")
                else:
                    targets.at_most(f"MB that {name} adds to {early:.0f}", late - early, NOISE_MB)
    return targets.missed


if __name__ == "__main__":
    sys.exit(main())
