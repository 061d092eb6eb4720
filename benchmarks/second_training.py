"""Times a second training on the same matrix, against `xgboost.train` on a ready QuantileDMatrix.

Exits with 1 if the models are not equally good, or if the target is missed.
"""

import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import xgboost
from prefect import flow

from benchmarks.job import Job, auc, generate, size_options, train
from benchmarks.measuring import Targets, Timed, hardware, interleave, timed, why_unmeasured
from benchmarks.peers import binned
from benchmarks.services import prefect_server, warm_cluster
from prefect_hetero import HeteroTaskRunner, make_dmatrix, read_data
from prefect_hetero.clusters.gpus import current_gpu

OURS, PLAIN = "prefect-hetero", "xgboost.train"


def second_training(job: Job, address: str) -> Timed:
    """Time from the submission of a flow's second training until the flow has its model."""

    @flow(task_runner=HeteroTaskRunner(address=address))
    def twice() -> Timed:
        matrix = make_dmatrix.submit(read_data.submit(job.folder), label="label")
        train(matrix, replace(job, rounds=1))
        return timed(partial(train, matrix, job))

    return twice()


def main() -> int:
    rows = 20_000_000 if current_gpu() else 1_000_000
    given, targets = size_options(__doc__, rows, rounds=50, repeats=3).parse_args(), Targets()
    print(f"{hardware()}\n{given.rounds} rounds on {given.rows:,} generated rows", flush=True)
    with (
        tempfile.TemporaryDirectory() as scratch,
        prefect_server(),
        warm_cluster(gpu_workers=1) as address,
    ):
        job = Job(generate(Path(scratch, "job"), given.rows, given.files), given.rounds)
        ready = binned(job.folder)
        # This side gets a first training too, which pays for whatever XGBoost does only once.
        xgboost.train(job.params, ready, 1)
        ways = {
            OURS: partial(second_training, job, address),
            PLAIN: partial(xgboost.train, job.params, ready, job.rounds),
        }
        found = interleave(ways, given.repeats)

    scores = {name: min(map(auc, samples.results)) for name, samples in found.items()}
    for name, samples in found.items():
        print(f"{name:<28}{samples!s:<29} AUC {scores[name]:.4f}")
    targets.at_most("Difference of the AUCs, in 0.001", 1e3 * abs(scores[OURS] - scores[PLAIN]), 2)
    if not why_unmeasured():
        beyond = found[OURS].median - 1.1 * found[PLAIN].median
        targets.at_most("Seconds beyond 1.1 times xgboost.train's", beyond, 1)
    return targets.missed


if __name__ == "__main__":
    sys.exit(main())
