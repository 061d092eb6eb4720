"""The task runner."""

import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, Self

import dask
from distributed.deploy import Cluster
from prefect import Task
from prefect.context import FlowRunContext, TagsContext
from prefect.futures import PrefectFuture, PrefectFutureList
from prefect_dask import DaskTaskRunner
from prefect_dask.client import PrefectDaskClient
from prefect_dask.task_runners import PrefectDaskFuture

from prefect_hetero._compat.prefect_dask import intercept_clients
from prefect_hetero.clusters.base import ClusterBlock, ClusterSettings
from prefect_hetero.clusters.choice import choose_cluster, cluster_parameter
from prefect_hetero.clusters.lifecycle import open_as_dask_would, open_cluster
from prefect_hetero.clusters.local import LocalMixedCluster
from prefect_hetero.diagnostics.progress import run_logger
from prefect_hetero.execution import buffers
from prefect_hetero._compat import prefect_engine
from prefect_hetero.execution import sending
from prefect_hetero.execution.connection import Connection, connect
from prefect_hetero.execution.cudf_frames import receive
from prefect_hetero.execution.submitting import Submitter
from prefect_hetero.execution.temporary_client import open_temporary_client
from prefect_hetero.placement import confinement
from prefect_hetero.placement.context import current_context
from prefect_hetero.placement.pools import CPU_POOL, Resources, pool_of
from prefect_hetero.placement.tags import need_of
from prefect_hetero.preload import worker_preload
from prefect_hetero.report import performance
from prefect_hetero.report.reporter import Reporter


class HeteroTaskRunner(DaskTaskRunner):
    """Runs each task, and all the Dask work that it starts, on the workers that its tags name.

    Args:
        cluster: A cluster Block, its "type-slug/name", a scheduler's address or file, or a live
            Dask cluster, which is never closed. The default is `LocalMixedCluster()`. A flow
            parameter named `cluster` that holds one of these wins for that run.

    The other arguments are those of `DaskTaskRunner`, and mean the same.
    """

    def __init__(
        self,
        cluster: ClusterBlock | str | Cluster | None = None,
        address: str | None = None,
        cluster_class: str | Callable[..., Cluster] | None = None,
        cluster_kwargs: dict[str, Any] | None = None,
        adapt_kwargs: dict[str, Any] | None = None,
        client_kwargs: dict[str, Any] | None = None,
        performance_report_path: str | None = None,
    ) -> None:
        if isinstance(cluster, ClusterBlock | str):
            if adapt_kwargs:
                raise ValueError("`adapt_kwargs` cannot be used with a cluster Block.")
        elif cluster is not None and not hasattr(cluster, "scheduler_address"):
            raise TypeError(
                "`cluster` must be a cluster Block, its 'type-slug/name' or a Dask cluster, "
                f"not a {type(cluster).__name__}."
            )
        given: Any = cluster
        super().__init__(
            given,
            address,
            cluster_class,
            cluster_kwargs,
            adapt_kwargs,
            client_kwargs,
            performance_report_path,
        )
        self.cluster = cluster
        self._source: object = None
        self._link: Connection | None = None
        self._submitter: Submitter | None = None
        self._parent: HeteroTaskRunner | None = None
        self._flow: FlowRunContext | None = None
        self._lock = threading.RLock()
        self._warned: set[str] = set()

    def _arguments(self) -> tuple[Any, ...]:
        return (
            self.cluster,
            self.address,
            self.cluster_class,
            self.cluster_kwargs,
            self.adapt_kwargs,
            self.client_kwargs,
            self.performance_report_path,
        )

    def duplicate(self) -> Self:
        return type(self)(*self._arguments())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, HeteroTaskRunner) and self._arguments() == other._arguments()

    def __reduce__(self) -> tuple[Any, ...]:
        cluster, address, *rest = self._arguments()
        if not isinstance(cluster, ClusterBlock | str | None):
            return type(self), (None, cluster.scheduler_address)
        return type(self), (cluster, address, *rest)

    def __enter__(self) -> Self:
        super().__enter__()
        prefect_engine.intercept_direct_calls(_call_directly)
        intercept_clients(_client_opener)
        # A runner starts before its flow's context exists, so this is the parent flow's.
        if (outer := FlowRunContext.get()) and isinstance(outer.task_runner, HeteroTaskRunner):
            self._parent = outer.task_runner
            self._parent._flow = outer
        self._token = confinement.current_client.set(confinement.current_client.get())
        return self

    def __exit__(self, *error: Any) -> None:
        try:
            if self._submitter:
                try:
                    if error[0] is None and self._ended_well():
                        # A worker that cannot start is an error, even if it was not needed.
                        self._connection()
                        self._submitter.wait_all()
                finally:
                    self._submitter.close()
        finally:
            self._link = self._submitter = self._flow = self._parent = self._source = None
            # A generator flow may be left in another context than it was entered in.
            with suppress(ValueError):
                confinement.current_client.reset(self._token)
            super().__exit__(*error)

    @property
    def client(self) -> PrefectDaskClient:
        """The Dask client of this run. The first use connects, or starts the cluster."""
        client: Any = self._connection().context.client
        return client  # type: ignore[no-any-return]

    def submit(  # type: ignore[override]
        self,
        task: "Task[Any, Any]",
        parameters: dict[str, Any],
        wait_for: Iterable[PrefectDaskFuture[Any]] | None = None,
        dependencies: dict[str, set[Any]] | None = None,
    ) -> PrefectDaskFuture[Any]:
        if not self._started:
            raise RuntimeError("The task runner must be started before submitting work.")
        connection = self._connection(whole=not _only_lists(task, parameters))
        # A flow written for DaskTaskRunner asks for resources with `dask.annotate`.
        need = self._need(task) or dask.get_annotations().get("resources")
        if need and pool_of(need) != CPU_POOL:
            self._connection()
        with self._lock:
            self._submitter = self._submitter or Submitter(connection, HeteroTaskRunner())
        return self._submitter.submit(task, need, parameters, wait_for, dependencies)

    def map(
        self,
        task: "Task[Any, Any]",
        parameters: dict[str, Any],
        wait_for: Iterable[PrefectFuture[Any]] | None = None,
    ) -> PrefectFutureList[Any]:
        with sending.batching(task), buffers.unchanging():
            return super().map(task, parameters, wait_for)

    def _need(self, task: "Task[Any, Any]") -> Resources | None:
        if context := self._link.context if self._link else current_context():
            mapped = context.tag_resources
        else:
            choice = self._choice()
            mapped = choice.tag_resources if isinstance(choice, ClusterBlock) else {}
        return need_of(task.tags, TagsContext.get().current_tags, mapped)

    def _ended_well(self) -> bool:
        """Prefect does not pass a flow's exception to its runner, but has set its state by now."""
        run = self._flow.flow_run if self._flow and not self._flow.detached else None
        return not (run and run.state) or run.state.is_completed()

    def _connection(self, whole: bool = True) -> Connection:
        """Connect on first use, as the flow's parameters are not known when the runner starts."""
        with self._lock:
            if self._link is None:
                self._flow = self._flow or FlowRunContext.get()
                self._link = self._borrow() or self._connect()
            if whole:
                self._link.wait_until_started()
        if self._link.context.flow_client:
            confinement.current_client.set(self._link.context.flow_client)
        return self._link

    def _borrow(self) -> Connection | None:
        """Inside a task, stay on its cluster. In a subflow, share the parent's if it is equal."""
        if (context := current_context()) and context.lineage:
            return Connection(context)
        if self._parent and self._parent._started and self._parent._choice() == self._choice():
            return self._parent._connection()
        return None

    def _choice(self) -> Any:
        """Return the cluster Block or live cluster of this run, or else Dask's own arguments."""
        if self._source is None:
            self._flow = self._flow or FlowRunContext.get()
            stock = (self.address, self.cluster_class, self.cluster_kwargs, self.adapt_kwargs)
            default = stock if any(stock) else LocalMixedCluster()
            own = default if self.cluster is None else self.cluster
            self._source = choose_cluster(cluster_parameter(self._flow), own)
        return self._source

    def _connect(self) -> Connection:
        choice = self._choice()
        with ExitStack() as stack:
            if isinstance(choice, ClusterBlock):
                settings: ClusterSettings = choice
                target = stack.enter_context(open_cluster(choice, worker_preload(), wait=False))
            else:
                live = None if isinstance(choice, tuple) else choice
                # Dask's arguments describe the runner's cluster, and not that of a parameter.
                owner = self if live is self.cluster else DaskTaskRunner()
                settings, target = stack.enter_context(open_as_dask_would(owner, live))
            target.client_options.update(self.client_kwargs)
            connection = stack.enter_context(connect(target, settings))
            stack.enter_context(Reporter(connection, self._flow))
            if self.performance_report_path:
                stack.enter_context(performance.recorded(self.performance_report_path))
            self._exit_stack.enter_context(stack.pop_all())
        return connection


def _only_lists(task: "Task[Any, Any]", parameters: dict[str, Any]) -> bool:
    """Say whether a task is a `read_data` that can run while the GPU workers still start."""
    is_ours = getattr(task.fn, "__module__", "") == "prefect_hetero.data.reading"
    return is_ours and parameters.get("backend", "pandas") == "pandas"


def _client_opener() -> Callable[..., Any] | None:
    """Return what opens the client of `get_dask_client()`, if the current flow's runner is ours."""
    flow = FlowRunContext.get()
    runner = flow.task_runner if flow else None
    if not isinstance(runner, HeteroTaskRunner) or not runner._started:
        return None
    context = current_context() or runner._connection().context
    return partial(open_temporary_client, context, runner.client_kwargs)


def _call_directly(run_task: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Stands in for Prefect's `run_task`, through which `task(...)` bypasses any runner."""
    flow, task = FlowRunContext.get(), kwargs.get("task")
    runner = flow.task_runner if flow else None
    if task is None or not isinstance(runner, HeteroTaskRunner) or not runner._started:
        return run_task(*args, **kwargs)
    need = runner._need(task) if task.tags or TagsContext.get().current_tags else None
    outer = current_context()
    if (
        need
        and not (outer and outer.annotation.pool == pool_of(need))
        and task.name not in runner._warned
    ):
        runner._warned.add(task.name)
        run_logger().warning(
            "The task %r has a placement tag, but was called directly, so it runs in %s process. "
            "Call it with `.submit(...)` to have it placed.",
            task.name,
            "its caller's" if outer else "the flow's",
        )
    if not need or not getattr(task.fn, "__module__", "").startswith("prefect_hetero."):
        return run_task(*args, **kwargs)
    # Our own tasks only direct work, which can still go to the right pool.
    outer = outer or runner._connection().context
    context = outer.using(pool_of(need))
    kwargs["parameters"] = {
        name: receive(value, outer.annotation, context) if dask.is_dask_collection(value) else value
        for name, value in kwargs["parameters"].items()
    }
    with context.entered():
        result = run_task(*args, **kwargs)
    return receive(result, context.annotation, outer) if dask.is_dask_collection(result) else result
