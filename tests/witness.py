"""Independent evidence of where work ran, from the scheduler's events and Prefect's records."""

import pickle
import sys
from contextlib import contextmanager

import cloudpickle
from distributed import SchedulerPlugin, get_worker
from prefect import get_client
from prefect.client.schemas.filters import FlowRunFilter, LogFilter
from prefect.runtime import flow_run

from tests.support import wait_until


def here(*_):
    """Return the name of the worker that runs this."""
    return get_worker().name


async def here_async():
    return here()


def pool(*_):
    """Return the pool of the worker that runs this: "cpu" or "gpu"."""
    return get_worker().name.partition("-")[0]


class _TaskRecorder(SchedulerPlugin):
    name = "witness"

    def start(self, scheduler):
        self.scheduler, self.seen = scheduler, []

    def transition(self, key, start, finish, *args, worker=None, **kwargs):
        if start == "processing" and finish == "memory":
            self.seen.append(
                (key[0] if isinstance(key, tuple) else key, self.scheduler.workers[worker].name)
            )


def on_scheduler(cluster, function):
    """Run a function of the tests on the scheduler, which cannot import them."""
    module = sys.modules[function.__module__]
    cloudpickle.register_pickle_by_value(module)
    try:
        data = cloudpickle.dumps(function)
    finally:
        cloudpickle.unregister_pickle_by_value(module)
    return cluster.client.run_on_scheduler(
        lambda dask_scheduler: pickle.loads(data)(dask_scheduler)
    )


@contextmanager
def steps_run(cluster):
    """Yield a list that is filled on exit with the name and worker of each finished Dask task."""

    def watch(scheduler):
        scheduler.add_plugin(recorder := _TaskRecorder())
        recorder.start(scheduler)

    def collect(scheduler):
        return scheduler.plugins.pop("witness").seen

    steps = []
    on_scheduler(cluster, watch)
    try:
        yield steps
    finally:
        steps += on_scheduler(cluster, collect)


def pools_of(steps, *words):
    """Return the pools that ran the Dask tasks whose names contain any of these words."""
    return {worker.partition("-")[0] for name, worker in steps if any(w in name for w in words)}


def this_run():
    return flow_run.id


def read_all(read, **filters):
    """Return every record of a Prefect query, which the server answers one page at a time."""
    records = []
    while page := read(**filters, offset=len(records)):
        records += page
    return records


def task_runs_of(run, client):
    return read_all(client.read_task_runs, flow_run_filter=FlowRunFilter(id={"any_": [run]}))


def logs_of(run, client):
    return read_all(client.read_logs, log_filter=LogFilter(flow_run_id={"any_": [run]}))


def task_name(task_run):
    return task_run.name.rpartition("-")[0]


def task_states(run):
    """Map each task's name to the sorted state names of its task runs, one for each task run.

    The server records states asynchronously, so call this inside `wait_until`.
    """
    with get_client(sync_client=True) as client:
        task_runs = task_runs_of(run, client)
    states = {}
    for task_run in task_runs:
        # On SQLite, a task run is committed before its `state` is.
        states.setdefault(task_name(task_run), []).append(task_run.state_name)
    return {name: sorted(names) for name, names in states.items()}


def log_of(run):
    """Return a flow run's log as it is on the server so far. Call this inside `wait_until`."""
    with get_client(sync_client=True) as client:
        return "\n".join(log.message for log in logs_of(run, client))


def complete_log(run, *tasks, client=None):
    """Wait until all of an ended flow run's log is on the server, and return it.

    The flow's process and each worker send their lines in batches, seconds after the run has
    returned. The last line of a flow run or task run is "Finished in state ...". Name the tasks
    whose lines matter, because the server may not have heard of their task runs yet.
    """
    client = client or get_client(sync_client=True)

    def logs_if_complete():
        logs = logs_of(run, client)
        names = {each.id: task_name(each) for each in task_runs_of(run, client)}
        finished = {log.task_run_id for log in logs if log.message.startswith("Finished in state")}
        # The flow's own lines have no task run id.
        return finished == {None, *names} and set(tasks) <= set(names.values()) and logs

    logs = wait_until(logs_if_complete, "the end of the log", pause=0.25)
    return "\n".join(log.message for log in logs)
