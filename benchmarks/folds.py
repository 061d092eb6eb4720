"""Times Parquet files to the scores of five folds, against `xgboost.cv`.

Exits with 1 if the scores differ, or if the target is missed.
"""

import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

import xgboost
from prefect import flow

from benchmarks.job import Job, generate, size_options
from benchmarks.measuring import Targets, hardware, interleave, why_unmeasured
from benchmarks.peers import files_in, read_rows
from benchmarks.services import prefect_server, warm_cluster
from prefect_hetero import HeteroTaskRunner, cross_validate, read_data

OURS, PLAIN = "prefect-hetero", "xgboost.cv"
# `xgboost.cv` also scores its training rows in each round, and AUC would make it sort them.
FOLDS, METRIC = 5, "logloss"


class Score(NamedTuple):
    """The mean and the standard deviation of the folds' scores on their held-out rows."""

    mean: float
    deviation: float


def with_hetero(job: Job, address: str) -> Score:
    @flow(task_runner=HeteroTaskRunner(address=address))
    def hetero() -> list[float]:
        frame = read_data.submit(job.folder)
        scores = cross_validate.submit(
            frame,
            label="label",
            folds=FOLDS,
            params=job.params,
            rounds=job.rounds,
            metrics=[METRIC],
        )
        return list(scores.result()[METRIC])

    scores = hetero()
    return Score(statistics.mean(scores), statistics.pstdev(scores))


def with_xgboost(job: Job) -> Score:
    # It slices its matrix, which a QuantileDMatrix does not allow.
    matrix = xgboost.DMatrix(*read_rows(files_in(job.folder)))
    history = xgboost.cv(
        job.params, matrix, job.rounds, nfold=FOLDS, metrics=[METRIC], as_pandas=False
    )
    return Score(history[f"test-{METRIC}-mean"][-1], history[f"test-{METRIC}-std"][-1])


def main() -> int:
    given = size_options(__doc__, rows=1_000_000, rounds=25, repeats=3).parse_args()
    size = f"{FOLDS} folds of {given.rounds} rounds on {given.rows:,} generated rows"
    print(f"{hardware()}\n{size}", flush=True)
    with (
        tempfile.TemporaryDirectory() as scratch,
        prefect_server(),
        warm_cluster(gpu_workers=1) as address,
    ):
        job = Job(generate(Path(scratch, "job"), given.rows, given.files), given.rounds)
        small = Job(generate(Path(scratch, "small"), 20_000, 20), rounds=2)
        ways = {OURS: partial(with_hetero, address=address), PLAIN: with_xgboost}
        for way in ways.values():
            way(small)
        found = interleave({name: partial(way, job) for name, way in ways.items()}, given.repeats)

    targets, scores = Targets(), {name: max(each.results) for name, each in found.items()}
    for name, (mean, deviation) in scores.items():
        print(f"{name:<28}{found[name]!s:<29} log loss {mean:.4f}, deviation {deviation:.4f}")
    # The two draw different folds, so their means differ by chance, and more so with fewer rows.
    error = (sum(each.deviation**2 for each in scores.values()) / (FOLDS - 1)) ** 0.5
    gap = abs(scores[OURS].mean - scores[PLAIN].mean)
    targets.at_most("Difference of the log losses, in standard errors", gap / error, 4)
    if not why_unmeasured():
        targets.at_most("Our time over xgboost.cv's", found[OURS].median / found[PLAIN].median, 1)
    return targets.missed


if __name__ == "__main__":
    sys.exit(main())
