"""One notebook in a real kernel, on the default cluster and with no Prefect server configured."""

import os

import psutil
import pytest

from tests.examples.pages import PAGES, blocks_in
from tests.examples.trips import write_trips
from tests.notebooks.kernel import Kernel
from tests.support import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

ENDLESS = """
    import xgboost

    class Announce(xgboost.callback.TrainingCallback):
        def after_iteration(self, model, epoch, log):
            if epoch == 2:
                print("under way")

    matrix = make_dmatrix(train, label="fare")
    endless = train_xgboost.with_options(name="endless")
"""


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    """A kernel that has run the example of the docs, a paragraph to a cell."""
    folder = tmp_path_factory.mktemp("notebook")
    write_trips(folder / "trips")
    kernel = Kernel(folder, dict(os.environ, PREFECT_HOME=str(folder / "prefect")))
    try:
        for cell in blocks_in(PAGES["notebooks"].read_text())[0].split("\n\n"):
            kernel.run(cell)
        yield kernel
    finally:
        kernel.close()


def test_values_show_as_html(kernel):
    assert "distance" in kernel.run("model").value["text/html"]
    assert "<td" in (report := kernel.run("placement_report()").value)["text/html"]
    assert "Ran on" in report["text/plain"]
    assert '/status"' in (connection := kernel.run("connection").value)["text/html"]
    assert "1 GPU worker" in connection["text/plain"]


def test_connecting_again_keeps_the_cluster_and_its_data(kernel):
    before = {process.pid for process in kernel.descendants()}
    kernel.run("connection = connect()")
    assert {process.pid for process in kernel.descendants()} == before
    assert kernel.value("len(train) + len(test) == (trips.fare > 0).sum().compute()").count("True")


def test_redefined_code_is_used_and_an_error_spoils_nothing(kernel):
    kernel.run("""
        @task(tags=["gpu"], persist_result=True)
        def answer():
            return Source().value + helper()
    """)
    for number in (1, 2):
        kernel.run(f"class Source: value = {10 * number}\ndef helper(): return {number}")
        assert kernel.value("answer.submit().result()") == str(11 * number)
        failed = kernel.finish(kernel.start("make_dmatrix(train, label='far')"))
        assert failed.error.startswith("HeteroError: The data has no label column 'far'")
        assert "Traceback" not in failed.text


def test_output_appears_once_in_the_cell_that_caused_it(kernel):
    kernel.run("""
        import asyncio
        from prefect import get_run_logger

        @task
        def talk(number):
            print("printed", number)
            get_run_logger().info("logged %d", number)
    """)
    lines = kernel.run("await asyncio.sleep(0); talk.map([1, 2]).result()").text.splitlines()
    said = sorted(line.rpartition("] ")[2] for line in lines)
    assert said == ["logged 1", "logged 2", "printed 1", "printed 2"]


@pytest.mark.parametrize(
    "code",
    [
        "endless(matrix, rounds=10**7, callbacks=[Announce()])",
        "endless.map([matrix] * 2, rounds=10**7, callbacks=[[Announce()]] * 2).result()",
    ],
    ids=["called", "mapped"],
)
def test_an_interrupt_frees_the_gpu_and_spares_the_rest(kernel, code):
    kernel.run(ENDLESS)
    kernel.run("""
        from distributed import Event
        from prefect import get_client

        earlier = task(lambda: Event("go").wait(), name="earlier").submit()
    """)
    interrupted = kernel.finish(kernel.start(code), interrupt_at="under way")
    assert interrupted.error.startswith("KeyboardInterrupt")
    assert "Warning" not in interrupted.text
    assert "Starting temporary server" not in kernel.run("train_xgboost(matrix, rounds=2)").text
    assert kernel.value("get_client(sync_client=True).hello().status_code") == "200"
    assert kernel.value("Event('go').set(); earlier.result()") == "True"
    kernel.run("Event('go').clear()")


def test_a_flow_runs_on_the_connected_cluster(kernel):
    kernel.run("""
        from prefect import flow
        from prefect.runtime import flow_run
        from prefect_hetero import HeteroTaskRunner

        @flow(task_runner=(runner := HeteroTaskRunner()))
        def mean():
            from distributed import get_client
            mean_fare.submit(trips).result()
            return get_client().scheduler.address, flow_run.parent_flow_run_id
    """)
    assert kernel.value("mean() == (connection.client.scheduler.address, None)") == "True"
    assert kernel.value("len(trips)") == "1200"


def test_shutting_down_leaves_no_process(kernel):
    kernel.run("running = task(lambda: __import__('time').sleep(600), name='sleep').submit()")
    processes = kernel.descendants()
    assert len(processes) > 3
    kernel.manager.shutdown_kernel()

    def has_ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: all(map(has_ended, processes)), "the kernel's processes to end")
