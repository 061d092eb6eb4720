from contextlib import contextmanager

from prefect_hetero.placement.run_state import UNKNOWN_RUN, RunStates


def counting(events):
    @contextmanager
    def resource():
        events.append("open")
        yield object()
        events.append("close")

    return resource


def test_a_resource_is_opened_once_for_each_run_and_closed_with_that_run():
    runs, resource = RunStates(), counting(events := [])
    first, second = runs["a"].resource(resource), runs["b"].resource(resource)
    assert first is runs["a"].resource(resource) is not second
    runs.close("a")
    runs.close("a")
    assert events == ["open", "open", "close"]
    assert runs["b"].resource(resource) is second


def test_a_task_that_outlives_its_run_leaves_nothing_behind():
    runs, resource = RunStates(), counting(events := [])
    runs.close("a")
    runs["a"].resource(resource)
    assert events == ["open", "close"]


def test_what_belongs_to_no_known_run_is_closed_with_every_run():
    runs, resource = RunStates(), counting(events := [])
    for run in "ab":
        runs[UNKNOWN_RUN].resource(resource)
        runs.close(run)
    assert events == ["open", "close"] * 2
