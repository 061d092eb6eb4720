"""Times empty tasks that are tagged `cpu` or `gpu`, beside the same tasks with no tag.

Each pool is one worker with one thread, so every contender runs one task at a time. Each run starts
with an idle Prefect server. Exits with 1 if a target is missed.
"""

import argparse
import sys
from functools import partial

from benchmarks.measuring import Targets, hardware, interleave
from benchmarks.services import prefect_server, warm_cluster
from benchmarks.tasks import run_tasks, runs, wait_until_recorded
from prefect_hetero import HeteroTaskRunner

POOLS = ("cpu", "gpu")
_GROWTH = 6


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=500)
    parser.add_argument("--repeats", type=int, default=2)
    given = parser.parse_args()
    count, more = given.tasks, given.tasks * _GROWTH
    print(hardware(), "Usable threads: 1 for each contender.", sep="\n", flush=True)
    targets = Targets()

    with warm_cluster(cpu_workers=1, cpu_threads=1, gpu_workers=1, gpu_threads=1) as address:
        run = partial(run_tasks, HeteroTaskRunner(address=address))

        def compare(count: int, pools: tuple[str | None, ...], repeats: int) -> list[float]:
            contenders = {
                f"{count} tasks, {pool or 'no'} tag": partial(run, count, pool=pool)
                for pool in pools
            }
            # A new server is ready sooner than a used one has recorded thousands of states.
            with prefect_server():
                for pool in pools:
                    run(10, pool=pool)
                found = interleave(contenders, repeats, wait_until_recorded)
                runs.clear()
            print(*(f"{name:<28}{samples}" for name, samples in found.items()), sep="\n")
            return [samples.median for samples in found.values()]

        untagged, *tagged = compare(count, (None, *POOLS), given.repeats)
        for pool, few in zip(POOLS, tagged, strict=True):
            targets.at_most(f"Tagged {pool} over untagged", few / untagged, 1.25)
        for pool, few in zip(POOLS, tagged, strict=True):
            (many,) = compare(more, (pool,), repeats=1)
            targets.at_most(f"{more} {pool} tasks over {count}", many / few, 7)
    return targets.missed


if __name__ == "__main__":
    sys.exit(main())
