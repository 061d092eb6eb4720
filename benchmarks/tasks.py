"""Times what a task and a cluster cost in themselves, beside the stock `DaskTaskRunner`.

Exits with 1 if a target is missed.
"""

import argparse
import sys
import time
from functools import partial
from typing import Any
from uuid import UUID

import numpy as np
from prefect import flow, get_client, task, unmapped
from prefect.runtime import flow_run
from prefect_dask import DaskTaskRunner

from benchmarks.measuring import Samples, Targets, hardware, interleave
from benchmarks.services import prefect_server, warm_cluster
from prefect_hetero import HeteroTaskRunner, LocalMixedCluster

WORKERS = 2
_RECORDING_SECONDS = 120


@task
def empty(index: int, argument: Any = None) -> int:
    return index


def run_tasks(
    runner: Any, count: int, parameter: Any = None, argument: Any = None, pool: str | None = None
) -> UUID:
    tagged = empty.with_options(tags=[pool]) if pool else empty

    @flow(task_runner=runner)
    def many(parameter: Any) -> UUID:
        if tagged.map(range(count), unmapped(argument)).result() != list(range(count)):
            raise RuntimeError("The tasks gave wrong results.")
        return flow_run.id

    start = time.perf_counter()
    runs[run := many(parameter)] = count, start
    return run


# The task count and the start of each run whose states the server may still lack.
runs: dict[UUID, tuple[int, float]] = {}
# The seconds from each run's start until the server had all of its states.
recorded_after: dict[UUID, float] = {}


def wait_until_recorded() -> None:
    """Check that the server has every state so far. It is then idle for the next contender."""
    deadline = time.monotonic() + _RECORDING_SECONDS
    with get_client(sync_client=True) as client:
        while runs:
            run, (count, start) = next(iter(runs.items()))
            completed = {"state": {"type": {"any_": ["COMPLETED"]}}}
            query = {"flow_runs": {"id": {"any_": [str(run)]}}, "task_runs": completed}
            if client.request("POST", "/task_runs/count", json=query).json() == count:
                recorded_after[run] = time.perf_counter() - start
                del runs[run]
            elif time.monotonic() > deadline:
                raise RuntimeError(f"The server lacks some of the {count} task states of {run}.")
            else:
                time.sleep(0.2)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=500)
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    print(hardware(), flush=True)
    targets = Targets()

    def compare(contenders: dict[str, Any], until_recorded: bool = False) -> list[float]:
        found = interleave(contenders, given.repeats, wait_until_recorded)
        wait_until_recorded()
        print(*(f"{name:<44}{samples}" for name, samples in found.items()), sep="\n")
        if until_recorded:
            whole = [Samples([recorded_after[run] for run in s.results]) for s in found.values()]
            for name, samples in zip(found, whole, strict=True):
                print(f"{name + ', until recorded':<44}{samples}")
            print(f"Times the stock rate, until recorded: {whole[1].median / whole[0].median:.1f}")
        return [samples.median for samples in found.values()]

    with prefect_server():
        with warm_cluster(cpu_workers=WORKERS, gpu_workers=0) as address:
            ours = partial(run_tasks, HeteroTaskRunner(address=address))
            stock = partial(run_tasks, DaskTaskRunner(address=address))
            ours(10), stock(10)
            count = given.tasks
            mine, theirs = compare(
                {
                    f"{count} empty tasks": partial(ours, count),
                    "the same, stock runner": partial(stock, count),
                },
                until_recorded=True,
            )
            targets.at_least("Times the stock runner's rate", theirs / mine, 10)

            large = np.random.default_rng(0).random(50_000_000 // 8)
            small, parameter, argument = compare(
                {
                    "200 tasks": partial(ours, 200, large[:1], large[:1]),
                    "the same, with a 50 MB flow parameter": partial(ours, 200, large, large[:1]),
                    "the same, sharing a 50 MB argument": partial(ours, 200, large[:1], large),
                }
            )
            targets.at_most("Large parameter over small", parameter / small, 1.5)
            targets.at_most("Large argument over small", argument / small, 1.5)

        with warm_cluster(cpu_workers=1, gpu_workers=1) as address:
            on_gpu = partial(run_tasks, HeteroTaskRunner(address=address), pool="gpu")
            on_gpu(10)
            few, many = compare({f"{n} gpu tasks": partial(on_gpu, n) for n in (100, 1000)})
            targets.at_most("Ten times as many gpu tasks", many / few, 11)

        options = {"n_workers": WORKERS + 1, "threads_per_worker": 1}
        options["dashboard_address"] = "127.0.0.1:0"
        block = LocalMixedCluster(cpu_workers=WORKERS, gpu_workers=1)
        mine, theirs = compare(
            {
                "one task on a new local cluster": partial(run_tasks, HeteroTaskRunner(block), 1),
                "the same, stock runner": partial(
                    run_tasks, DaskTaskRunner(cluster_kwargs=options), 1
                ),
            }
        )
        targets.at_most("Our start over the stock runner's", mine / theirs, 1)
    return targets.missed


if __name__ == "__main__":
    sys.exit(main())
