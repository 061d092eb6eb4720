"""Labels all that a task submits, and frees the task's slot while it waits.

`dask.annotate` cannot do the first: dataframes drop annotations. Nor is a Client subclass enough,
as tasks get their client from Dask. So three private methods are wrapped, and all private client
API that we use is in this file. Outside our tasks the wrappers change nothing.
"""

import functools
import threading
import time
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import Context
from typing import Any

import dask
from dask._expr import Expr, SingletonExpr
from dask.typing import Key
from distributed import Client, Future, Worker, get_worker, threadpoolexecutor
from distributed.client import _current_client
from distributed.utils import SyncMethodMixin, thread_state
from distributed.worker import _worker_cvar
from distributed.worker_state_machine import SecedeEvent

from prefect_hetero.execution import gpu_graphs
from prefect_hetero.placement.annotation import APPLIED, SENT, PlacementAnnotation
from prefect_hetero.placement.context import PlacementContext, current_context
from prefect_hetero.run_store.plugin import PAYLOAD, RESULT, WANT

# The scopes of the Prefect tasks running in this process, by Dask key.
running: dict[str, PlacementContext] = {}
# The label for what a flow itself computes, by its client.
flow_annotations: weakref.WeakKeyDictionary[Client, PlacementAnnotation] = (
    weakref.WeakKeyDictionary()
)
current_client = _current_client

# Work stealing fails on a kind of task whose duration is recorded as zero.
_MOMENT = 0.01

_seceded: set[str] = set()
_expressions: weakref.WeakValueDictionary[object, Expr] = weakref.WeakValueDictionary()


@functools.cache
def install() -> None:
    """Wrap Dask's client and its cache of expressions, once for each process."""
    submit_graph = Client._graph_to_futures
    wait_for_loop = SyncMethodMixin.sync
    shared_expression: Any = SingletonExpr.__new__

    @functools.wraps(submit_graph)
    def annotated(client: Client, expr: Expr, *args: Any, **kwargs: Any) -> Any:
        context = current_context() or _context_of_plain_thread()
        annotation = (
            context.annotation
            if context
            else annotation_of_dask_task() or flow_annotations.get(client)
        )
        if annotation is None or SENT in dask.get_annotations():
            return submit_graph(client, expr, *args, **kwargs)
        if context:
            context.check_cancelled()
            free_slot()
        expr = gpu_graphs.for_scheduler(expr)
        with dask.annotate(**{SENT: annotation.to_dict()}):
            futures = submit_graph(client, expr, *args, **kwargs)
        if context:
            context.futures.update(futures.values())
        return futures

    @functools.wraps(wait_for_loop)
    def seceded(self: SyncMethodMixin, *args: Any, **kwargs: Any) -> Any:
        free_slot()
        return wait_for_loop(self, *args, **kwargs)

    @functools.wraps(shared_expression)
    def own_expression(cls: type[Expr], *args: Any, **kwargs: Any) -> Expr:
        # Dask hands out any live expression of the same name. One that another task or run made
        # would bring that one's futures along, which are released when it ends.
        context, client = current_context(), current_client.get()
        annotation = context.annotation if context else client and flow_annotations.get(client)
        if not annotation or cls.__init__ is not object.__init__:
            return shared_expression(cls, *args, **kwargs)  # type: ignore[no-any-return]
        made: Expr = Expr.__new__(cls, *args, **kwargs)
        owner = context.lineage[-1] if context and context.lineage else annotation.run
        return _expressions.setdefault((owner, cls, made._name), made)

    SingletonExpr.__new__ = staticmethod(own_expression)  # type: ignore[method-assign]
    Client._graph_to_futures = annotated  # type: ignore[method-assign,assignment]
    SyncMethodMixin.sync = seceded  # type: ignore[method-assign]


def free_slot() -> None:
    """Let the worker start other work while this task waits. Its resources stay held."""
    context = current_context()
    if context is None or context.flow_client or not context.lineage:
        return
    key = context.lineage[-1]
    if key in running and key not in _seceded:
        _seceded.add(key)
        worker = get_worker()
        event = SecedeEvent(key=key, compute_duration=_MOMENT, stimulus_id=f"secede-{time.time()}")
        Context().run(worker.loop.add_callback, worker.handle_stimulus, event)


def clean_context() -> Context:
    """Return a context in which only `get_worker()` is known: nothing of another task's."""
    variables = Context()
    variables.run(_worker_cvar.set, get_worker())
    return variables


@contextmanager
def profiled_as(key: Key | None) -> Iterator[None]:
    """Show this thread to Dask's profiler under a key, or hide it.

    On Python 3.11, walking another thread's stack can crash the process. Prefect's engine would
    give many chances for that, and its deep stacks make the profile large.
    """
    worker, thread = get_worker(), threading.get_ident()

    def swap(new: Key | None) -> Key | None:
        with worker.active_threads_lock:
            old = worker.active_threads.pop(thread, None)
            if new is not None:
                worker.active_threads[thread] = new
        return old

    before = swap(key)
    try:
        yield
    finally:
        swap(before)


def end_task(key: str) -> None:
    """Forget a Prefect task that has ended, and release the futures that it leaves behind."""
    release(running.pop(key).futures)
    _seceded.discard(key)


def release(futures: Iterable[Future[Any]]) -> None:
    """Give up futures now. Their work stops, and whoever waits for them wakes."""
    for future in list(futures):
        future.release()


def adopt(client: Client, keys: Iterable[Key]) -> dict[Key, Future[Any]]:
    """Return live futures for keys that another client made."""
    futures: dict[Key, Future[Any]] = {key: Future(key, client) for key in keys}
    client._send_to_scheduler({"op": WANT, "keys": list(futures), "client": client.id})
    return futures


def send_payload(client: Client, run: str, task: str, payload: bytes) -> None:
    """Leave a task's inputs with the scheduler, ahead of the task and without waiting."""
    client._send_to_scheduler({"op": PAYLOAD, "run": run, "task": task, "job": payload})


def collect_results(client: Client) -> dict[Key, bytes]:
    """Return a dict that fills with the results that the scheduler forwards to this client."""
    results: dict[Key, bytes] = {}
    client._stream_handlers[RESULT] = lambda task, copy: results.update({task: copy})
    return results


class TaskThreadPoolExecutor(threadpoolexecutor.ThreadPoolExecutor):
    """Runs Prefect tasks outside the worker's own pool of threads.

    The worker still limits how many start. But freeing a slot needs no change to a thread pool,
    so a task's own `secede()`, `rejoin()` or `worker_client()` keeps working. Dask knows a thread
    pool by the name of its class.
    """

    def __init__(self) -> None:
        super().__init__(1_000_000, thread_name_prefix="Prefect-Task")

    def submit(self, fn: Any, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        def run_then_retire() -> Any:
            try:
                return fn(*args, **kwargs)
            finally:
                with suppress(KeyError):
                    threadpoolexecutor.secede(adjust=False)

        return super().submit(run_then_retire)


def _this_worker() -> Worker | None:
    try:
        return get_worker()
    except ValueError:
        return None


def this_task_is_cancelled() -> bool:
    """Say whether the scheduler has withdrawn the Dask task that this thread runs."""
    state = get_worker().state.tasks.get(thread_state.key)
    return state is None or state.state == "cancelled"


def annotation_of_dask_task() -> PlacementAnnotation | None:
    """Return the label of the nested Dask task that this thread runs, so that its work inherits."""
    worker = _this_worker()
    state = worker.state.tasks.get(getattr(thread_state, "key", "")) if worker else None
    annotation = state.annotations.get(APPLIED) if state and state.annotations else None
    return PlacementAnnotation.from_dict(annotation) if annotation else None


def _context_of_plain_thread() -> PlacementContext | None:
    """Guess the owner of a thread that a task started, which inherits no context."""
    if _this_worker() or flow_annotations or threading.current_thread() is threading.main_thread():
        return None
    return next(reversed(running.copy().values()), None)
