"""Times Parquet files to a trained model on a warm cluster, against other tools.

Exits with 1 if the models are not equally good, or if a target is missed.
"""

import argparse
import importlib.util
import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks import peers
from benchmarks.job import Job, auc, generate, with_hetero
from benchmarks.measuring import Targets, hardware, interleave, why_unmeasured
from benchmarks.services import prefect_server, warm_cluster
from prefect_hetero.clusters.gpus import current_gpu

OURS, ONE, HAND = "prefect-hetero", "one process with threads", "wired by hand"
CUDF, RAY = "dask_cudf and xgboost.dask", "Ray Data and Ray Train"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=20_000_000 if current_gpu() else 2_000_000)
    parser.add_argument("--files", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    print(f"{hardware()}\n{given.rows:,} generated rows in {given.files} files", flush=True)

    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        job = Job(generate(scratch / "job", given.rows, given.files), given.rounds)
        small = Job(generate(scratch / "small", 20_000, 20), rounds=2)
        stack.enter_context(prefect_server())
        # One GPU, as the single process can use no more.
        address = stack.enter_context(warm_cluster(gpu_workers=1))
        ways = {
            OURS: partial(with_hetero, address=address),
            ONE: peers.in_one_process,
            HAND: partial(peers.wired_by_hand, address=address),
        }
        if current_gpu():
            ways[CUDF] = partial(peers.with_dask_cudf, address=address)
        elif importlib.util.find_spec("ray"):
            ways[RAY] = stack.enter_context(peers.warm_ray())
        else:
            print("Ray is left out: install the extra `bench`.")
        for way in ways.values():
            way(small)
        found = interleave({name: partial(way, job) for name, way in ways.items()}, given.repeats)

    scores = {name: min(map(auc, samples.results)) for name, samples in found.items()}
    for name, samples in found.items():
        print(f"{name:<28}{samples!s:<29} AUC {scores[name]:.4f}")
    targets, ours = Targets(), found[OURS].median
    targets.at_most(
        "Spread of the AUCs, in 0.001", 1e3 * (max(scores.values()) - min(scores.values())), 2
    )
    if why_unmeasured():
        return targets.missed
    targets.at_most("Our time over one process's", ours / found[ONE].median, 1.5)
    for name, least in {HAND: 3 if current_gpu() else 1, CUDF: 2, RAY: 1}.items():
        if name in found:
            targets.at_least(f"Times faster than {name}", found[name].median / ours, least)
    return targets.missed


if __name__ == "__main__":
    sys.exit(main())
