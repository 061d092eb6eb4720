"""A flow that never ends by itself: `python -m tests.failures.endless FOLDER [ADDRESS [serve]]`.

It trains, while a CPU task waits for nested work and a third task waits for both.
"""

import sys
import time
from contextlib import suppress
from pathlib import Path

from distributed import get_client
from prefect import flow, task

from prefect_hetero import HeteroTaskRunner, LocalMixedCluster, make_dmatrix, train_xgboost
from tests.failures.helpers import PARAMS, rows
from tests.witness import this_run


def spin(marker):
    marker.touch()
    while True:
        time.sleep(0.05)


@task
def nested(marker):
    get_client().submit(spin, marker, pure=False).result()


@task
def after(*_):
    pass


@flow(task_runner=HeteroTaskRunner(LocalMixedCluster(cpu_workers=1, gpu_workers=1, cpu_threads=2)))
def endless(folder: str, cluster=None):
    Path(folder, "run").write_text(str(this_run()))
    matrix = make_dmatrix.submit(rows.submit(), label="y")
    model = train_xgboost.submit(
        matrix, params=PARAMS, rounds=10**6, checkpoint=f"{folder}/saved", checkpoint_rounds=5
    )
    while not list(Path(folder).glob("saved/round-*")):
        with suppress(TimeoutError):
            model.result(0.05)
    after.submit(model, nested.submit(Path(folder, "spinning"))).result()


if __name__ == "__main__":
    where, *rest = sys.argv[1:]
    if rest[1:]:
        parameters = {"folder": where, "cluster": rest[0]}
        endless.serve("served", parameters=parameters, print_starting_message=False)
    else:
        endless(where, *rest)
