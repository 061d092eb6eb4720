"""Times a search of fixed trials, against one process that bins once and against Ray Tune.

Exits with 1 if the models are not equally good, or if a target is missed.
"""

import importlib.util
import sys
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.job import auc, size_options
from benchmarks.measuring import Samples, Targets, hardware, interleave, why_unmeasured
from benchmarks.ray_peers import warm_ray, with_ray_tune
from benchmarks.search import Outcome, Search, in_one_process, with_hetero
from benchmarks.services import prefect_server, warm_cluster

OURS, ONE = "prefect-hetero", "one process that bins once"
RAY, RAY_KEEPING_BINS = "Ray Tune", "Ray Tune, keeping its bins"


def check_quality(name: str, theirs: Samples, ours: Outcome, targets: Targets) -> None:
    """Compare every trial on the validation rows, and the best models on rows that chose none."""
    ratios = np.array([each.values for each in theirs.results]) / ours.values
    gap = max(abs(auc(each.best) - auc(ours.best)) for each in theirs.results)
    what = f"Beside {name}, the largest difference in a trial's log loss, in %"
    targets.at_most(what, 100 * float(abs(ratios - 1).max()), 2)
    targets.at_most("  and the difference of the best models' AUCs, in 0.001", 1e3 * gap, 2)


def main() -> int:
    parser = size_options(__doc__, rows=1_000_000, rounds=25, repeats=1)
    parser.add_argument("--trials", type=int, default=24)
    given, targets = parser.parse_args(), Targets()
    size = f"{given.trials} trials of {given.rounds} rounds on {given.rows:,} generated rows"
    print(f"{hardware()}\n{size}", flush=True)

    def measure(ways: Mapping[str, Callable[[Search], Outcome]]) -> dict[str, Samples]:
        for way in ways.values():
            way(small)
        runs = {name: partial(way, search) for name, way in ways.items()}
        for name, samples in (found := interleave(runs, given.repeats)).items():
            score = min(auc(each.best) for each in samples.results)
            print(f"{name:<28}{samples!s:<31} AUC {score:.4f}", flush=True)
        return found

    with tempfile.TemporaryDirectory() as scratch:
        small = Search.generate(Path(scratch, "small"), 20_000, 20, rounds=2, trials=2)
        search = Search.generate(
            Path(scratch, "search"), given.rows, given.files, given.rounds, given.trials
        )
        # One GPU, as the single process can use no more.
        with prefect_server(), warm_cluster(gpu_workers=1) as address:
            found = measure({OURS: partial(with_hetero, address=address), ONE: in_one_process})
        ours = found[OURS]
        check_quality(ONE, found[ONE], ours.results[0], targets)
        if not why_unmeasured():
            targets.at_most("Our time over one process's", ours.median / found[ONE].median, 1.15)
        if not importlib.util.find_spec("ray"):
            print("Ray is left out: install the extra `bench`.")
            return targets.missed
        # Our cluster has stopped, so Ray has all the cores and the GPU to itself.
        with warm_ray() as storage:
            for name, keep_bins in {RAY: False, RAY_KEEPING_BINS: True}.items():
                way = partial(with_ray_tune, storage=storage, keep_bins=keep_bins)
                theirs = measure({name: way})[name]
                check_quality(name, theirs, ours.results[0], targets)
                what, ratio = f"Times faster than {name}", theirs.median / ours.median
                if keep_bins:
                    print(f"{what}: {why_unmeasured() or f'{ratio:.2f} (no target)'}")
                elif not why_unmeasured():
                    targets.at_least(what, ratio, 1.5)
    return targets.missed


if __name__ == "__main__":
    sys.exit(main())
