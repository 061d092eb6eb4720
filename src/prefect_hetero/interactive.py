"""`connect`: tasks and their placement with no flow around them, for notebooks and tests."""

import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Self

from distributed import Client
from distributed.deploy import Cluster
from prefect import get_client
from prefect.context import FlowRunContext
from prefect.settings import get_current_settings

from prefect_hetero._compat import without_flow
from prefect_hetero.clusters.base import ClusterBlock
from prefect_hetero.clusters.choice import ClusterChoice, choose_cluster
from prefect_hetero.diagnostics.progress import run_logger
from prefect_hetero.diagnostics.waits import logged_if_slow
from prefect_hetero.errors import HeteroError
from prefect_hetero.execution.cells import following_cells
from prefect_hetero.execution.session import RunnerSession
from prefect_hetero.placement.context import current_context
from prefect_hetero.placement.pools import count_pools
from prefect_hetero.report.text import as_html, count
from prefect_hetero.runner import HeteroTaskRunner
from prefect_hetero.utils.urls import redact


def connect(
    cluster: ClusterBlock | str | Cluster | None = None,
    *,
    address: str | None = None,
    cluster_class: str | Callable[..., Cluster] | None = None,
    cluster_kwargs: dict[str, Any] | None = None,
    adapt_kwargs: dict[str, Any] | None = None,
    client_kwargs: dict[str, Any] | None = None,
    performance_report_path: str | None = None,
) -> "ClusterConnection":
    """Start or join a cluster, for a notebook or a test. It takes what `HeteroTaskRunner` takes.

    In its `with` block, or until its `.close()`, this package's tasks can be called directly, and
    any task can be submitted, with placement as in a flow. Its `.client` is the Dask client.

    Calling it again with the same arguments keeps the cluster and its data. With other arguments,
    it first closes the earlier connection, unless that is held by a `with` block.
    """
    if (context := current_context()) and context.lineage:
        raise HeteroError(
            "connect() is for notebooks and tests, but was called inside a task on a worker. A "
            "task has its cluster already: call or submit other tasks without it."
        )
    options = (address, cluster_class, cluster_kwargs, adapt_kwargs, client_kwargs)
    runner = _InteractiveRunner(cluster, *options, performance_report_path)
    with _lock:
        flow = FlowRunContext.get()
        for earlier in [each for each in reversed(_open.values()) if each.session.flow is flow]:
            is_wanted = runner == earlier or (earlier.with_blocks and runner == HeteroTaskRunner())
            if is_wanted and not earlier.session.connection().is_lost():
                return ClusterConnection(earlier, is_owner=False)
            if earlier.with_blocks:
                break
            run_logger().info("Closing the earlier connection, to %s.", earlier.scheduler_address)
            earlier.disconnect()
        runner.connect()
    return ClusterConnection(runner, is_owner=True)


class ClusterConnection:
    """What `connect` returns. A `with` block closes it, unless it was open before that call."""

    def __init__(self, runner: "_InteractiveRunner", is_owner: bool) -> None:
        self._runner, self._is_owner = runner, is_owner

    @property
    def client(self) -> Client:
        """The Dask client. What it computes runs on CPU workers."""
        self._check_open()
        return self._runner.client

    def close(self) -> None:
        """Cancel unfinished tasks, and stop the cluster if `connect` started it."""
        self._runner.disconnect()

    def __enter__(self) -> Self:
        self._check_open()
        self._runner.with_blocks += 1
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._runner.with_blocks -= 1
        if self._is_owner:
            self._runner.disconnect(wait=kind is None)

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a connection belongs to the process that called connect()")

    def __repr__(self) -> str:
        text, dashboard = self._describe()
        return f"<{text}{dashboard and f'. Dashboard: {dashboard}'}>"

    def _repr_html_(self) -> str:
        text, dashboard = map(as_html, self._describe())
        link = f' <a href="{dashboard}" target="_blank" rel="noopener">Dashboard</a>'
        return f"<p>{text}.{link if dashboard.startswith(('http', '/')) else ''}</p>"

    def _describe(self) -> tuple[str, str]:
        where = f"the Dask cluster at {self._runner.scheduler_address}"
        if id(self._runner) not in _open:
            return f"Closed connection to {where}", ""
        with suppress(HeteroError):
            context = self._runner.session.connection().context
            pools = count_pools(context.workers())
            return f"Connection to {where}, with {pools}", redact(context.client.dashboard_link)
        return f"Lost connection to {where}. Call connect() again", ""

    def _check_open(self) -> None:
        if id(self._runner) not in _open:
            raise HeteroError("This connection is closed. Call connect() for a new one.")


class _InteractiveRunner(HeteroTaskRunner):
    """A task runner that is started and stopped by hand.

    Attributes:
        with_blocks: How many `with` blocks hold it.
    """

    _is_interactive = True
    with_blocks = 0
    scheduler_address = ""

    @property
    def session(self) -> RunnerSession:
        return self._session

    def connect(self) -> None:
        with ExitStack() as stack:
            stack.enter_context(_showing_logs())
            _check_api()
            stack.enter_context(self)
            connection = self._session.connection()
            self.scheduler_address = connection.address
            assert connection.monitor
            pending = self._session.submitter().pending
            stack.enter_context(following_cells(pending, connection.monitor))
            without_flow.before_exit(_disconnect_all)
            self._cleanup, _open[id(self)] = stack.pop_all(), self

    def disconnect(self, wait: bool = False) -> None:
        if _open.pop(id(self), None) is None:
            return
        with self._cleanup:
            pending = self._session.submitter().pending
            if tasks := len(pending.futures()):
                if wait:
                    with logged_if_slow("the submitted tasks to end"):
                        pending.wait_all()
                else:
                    run_logger().warning("Closing cancels %s.", count(tasks, "unfinished task"))

    def submit(self, *args: Any, **kwargs: Any) -> Any:
        without_flow.keep_temporary_server()
        return super().submit(*args, **kwargs)

    def _choose(self, flow: FlowRunContext | None) -> ClusterChoice:
        return choose_cluster(None, self._own_cluster())


# By `id`, as a runner is not hashable.
_open: dict[int, _InteractiveRunner] = {}
_lock = threading.RLock()
# A forked process must not stop its parent's cluster when it ends.
os.register_at_fork(after_in_child=_open.clear)


def _disconnect_all() -> None:
    with ExitStack() as stack:
        for runner in list(_open.values()):
            stack.callback(runner.disconnect)


def _check_api() -> None:
    """Fail before a cluster is started, and not in each task."""
    without_flow.keep_temporary_server()
    with get_client(sync_client=True) as client:
        if error := client.api_healthcheck():
            raise HeteroError(
                f"Tasks report to the Prefect API at {redact(str(client.api_url))}, which does "
                f"not answer ({redact(str(error))}). Start it, or unset PREFECT_API_URL to use a "
                "temporary server."
            )


@contextmanager
def _showing_logs() -> Iterator[None]:
    """Outside a run, our logger would show warnings only."""
    logger = logging.getLogger("prefect_hetero")
    before = logger.level
    logger.setLevel(before or get_current_settings().logging.level)
    try:
        yield
    finally:
        logger.setLevel(before)
