"""Times Parquet files to a trained model on a warm cluster, against other tools.

Exits with 1 if the models are not equally good, or if a target is missed.
"""

import importlib.util
import sys
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import xgboost
from dask.system import CPU_COUNT

from benchmarks import peers, ray_peers
from benchmarks.job import Job, auc, generate, size_options, with_hetero
from benchmarks.measuring import Samples, Targets, hardware, interleave, why_unmeasured
from benchmarks.services import prefect_server, warm_cluster
from prefect_hetero.clusters.gpus import current_gpu

OURS, ONE, HAND = "prefect-hetero", "one process with threads", "wired by hand"
CUDF, RAY = "dask_cudf and xgboost.dask", "Ray Data and Ray Train"


def main() -> int:
    rows = 20_000_000 if current_gpu() else 2_000_000
    given = size_options(__doc__, rows, rounds=100, repeats=3).parse_args()
    print(f"{hardware()}\n{given.rows:,} generated rows in {given.files} files", flush=True)

    def measure(ways: Mapping[str, Callable[[Job], xgboost.Booster]]) -> dict[str, Samples]:
        for way in ways.values():
            way(small)
        return interleave({name: partial(way, job) for name, way in ways.items()}, given.repeats)

    with tempfile.TemporaryDirectory() as scratch:
        job = Job(generate(Path(scratch, "job"), given.rows, given.files), given.rounds)
        small = Job(generate(Path(scratch, "small"), 20_000, 20), rounds=2)
        # One GPU, as the single process can use no more.
        with prefect_server(), warm_cluster(gpu_workers=1) as address:
            ways: dict[str, Callable[[Job], xgboost.Booster]] = {
                OURS: partial(with_hetero, address=address),
                ONE: peers.in_one_process,
                HAND: partial(peers.wired_by_hand, address=address),
            }
            if current_gpu():
                ways[CUDF] = partial(peers.with_dask_cudf, address=address)
            found = measure(ways)
        if not importlib.util.find_spec("ray"):
            print("Ray is left out: install the extra `bench`.")
        elif not current_gpu():
            # Ray runs alone, as an idle cluster also uses some CPU. Its trainer reserves its cores
            # while the readers still need them.
            with ray_peers.warm_ray(cpus=2 * CPU_COUNT) as storage:
                found |= measure({RAY: partial(ray_peers.with_ray_train, storage=storage)})

    scores = {name: min(map(auc, samples.results)) for name, samples in found.items()}
    for name, samples in found.items():
        print(f"{name:<28}{samples!s:<29} AUC {scores[name]:.4f}")
    targets, ours = Targets(), found[OURS].median
    targets.at_most(
        "Spread of the AUCs, in 0.001", 1e3 * (max(scores.values()) - min(scores.values())), 2
    )
    if why_unmeasured():
        return targets.missed
    targets.at_most("Our time over one process's", ours / found[ONE].median, 1.15)
    for name, least in {HAND: 1, CUDF: 2, RAY: 1}.items():
        if name in found:
            targets.at_least(f"Times faster than {name}", found[name].median / ours, least)
    return targets.missed


if __name__ == "__main__":
    sys.exit(main())
