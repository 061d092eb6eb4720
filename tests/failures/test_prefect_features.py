"""Prefect's caches, and a Prefect server that goes away."""

import select
import socket
import socketserver
import threading
import time
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import dask.dataframe as dd
import pytest
import xgboost
from prefect import flow, task
from prefect.cache_policies import INPUTS
from prefect.results import ResultStore
from prefect.settings import PREFECT_API_URL, PREFECT_LOCAL_STORAGE_PATH, temporary_settings

from prefect_hetero import Model, make_dmatrix, read_data, train_xgboost
from tests.failures.helpers import PARAMS, assert_clean, rows, table
from tests.support import wait_until
from tests.witness import log_of, task_states, this_run


def test_no_cached_handle_outlives_its_data_but_a_model_does(cluster, tmp_path):
    table().to_parquet(tmp_path / "rows.parquet")

    @task(cache_policy=INPUTS)
    def in_memory():
        return dd.from_pandas(table(), npartitions=2).persist()

    @flow(task_runner=cluster.runner(), persist_result=True)
    def run():
        cached = {"cache_key_fn": lambda context, _: context.task.name, "persist_result": True}
        frame = read_data.with_options(**cached).submit(str(tmp_path / "rows.parquet"))
        held = in_memory.submit()
        matrix = make_dmatrix.with_options(**cached).submit(frame, label="y")
        assert len(held.result()) == len(frame.result()) == matrix.result().num_row() == 4000
        model = train_xgboost.with_options(**cached).submit(matrix, params=PARAMS, rounds=3)
        return model.result(), [future.state.name for future in (held, matrix, model)]

    with temporary_settings({PREFECT_LOCAL_STORAGE_PATH: tmp_path / "results"}):
        first, _ = run()
        assert_clean(cluster)
        second, states = run()
        stored = ResultStore().read("train_xgboost").result
    assert states == ["Completed", "Completed", "Cached"]
    assert isinstance(stored, Model)
    assert first.booster.get_dump() == second.booster.get_dump() == stored.booster.get_dump()


@pytest.mark.parametrize(("persists", "second"), [(True, "Cached"), (None, "Completed")])
def test_the_default_cache_works_wherever_results_are_stored(cluster, tmp_path, persists, second):
    double = task(lambda n: 2 * n, name="double")

    @flow(task_runner=cluster.runner(), persist_result=persists)
    def run():
        return [double.submit(n, return_state=True).name for n in (1, 1, 2)]

    with temporary_settings({PREFECT_LOCAL_STORAGE_PATH: tmp_path}):
        assert run() == ["Completed", second, "Completed"]


class Relay(socketserver.ThreadingTCPServer):
    """A port that leads to the Prefect server, until it is closed."""

    allow_reuse_address = daemon_threads = True

    def __init__(self, target, port=0):
        self.target, self.open = target, True
        super().__init__(("127.0.0.1", port), None)
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def finish_request(self, near, _):
        with suppress(OSError), socket.create_connection(self.target) as far:
            while self.open:
                for source in select.select([near, far], [], [], 0.05)[0]:
                    if not (data := source.recv(2**16)):
                        return
                    (far if source is near else near).sendall(data)

    def close(self):
        self.open = False
        self.shutdown()
        self.server_close()


class Gate(xgboost.callback.TrainingCallback):
    """Holds the training at its start until the file `go` exists, and says when it has ended."""

    def __init__(self, folder):
        self.folder = str(folder)

    def before_training(self, model):
        Path(self.folder, "ready").touch()
        wait_until(Path(self.folder, "go").exists, "leave to go on")
        return model

    def after_training(self, model):
        Path(self.folder, "trained").touch()
        return model


def test_training_goes_on_while_the_api_is_away_for_ten_seconds(cluster, prefect_api, tmp_path):
    server = urlsplit(prefect_api)
    relays = [Relay((server.hostname, server.port))]
    port = relays[0].server_address[1]

    @flow(task_runner=cluster.runner())
    def run():
        matrix = make_dmatrix.submit(rows.submit(), label="y")
        model = train_xgboost.submit(matrix, params=PARAMS, rounds=20, callbacks=[Gate(tmp_path)])
        # It starts during the outage, and a tagged task asks the server for a slot.
        count = task(lambda model: model.booster.num_boosted_rounds(), name="count", tags=["cpu"])
        rounds = count.submit(model)
        wait_until((tmp_path / "ready").exists, "the training to start")
        relays[0].close()
        back = time.monotonic() + 10
        (tmp_path / "go").touch()
        wait_until((tmp_path / "trained").exists, "the training to end without the server")
        wait_until(lambda: time.monotonic() > back, "the outage to be over")
        relays.append(Relay(relays[0].target, port))
        return rounds.result(), this_run()

    try:
        with temporary_settings({PREFECT_API_URL: f"http://127.0.0.1:{port}/api"}):
            rounds, run_id = run()
        done = {name: ["Completed"] for name in ("rows", "make_dmatrix", "train_xgboost", "count")}
        wait_until(lambda: task_states(run_id) == done, "true states")
        wait_until(lambda: log_of(run_id).count("Finished in state Completed") == 5, "every log")
    finally:
        relays[-1].close()
    assert rounds == 20
