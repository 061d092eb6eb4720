"""What `connect` needs of Prefect and Python when no flow is running.

`Task.submit` and `Task.map` look for a task runner in the flow run's context and nowhere else. A
made-up context would turn every later flow into a subflow, and would be unknown in other threads.
"""

import functools
import signal
import threading
from collections.abc import Callable
from typing import Any

from prefect import Task
from prefect.events.worker import EventsWorker
from prefect.settings import get_current_settings
from prefect.task_runners import TaskRunner
from prefect.utilities.callables import get_call_parameters

from prefect_hetero._compat.verify import require

require("threading:_register_atexit")


@functools.cache
def intercept_submissions(find_runner: Callable[[], TaskRunner[Any] | None]) -> None:
    """Where `find_runner` gives a runner, have `.submit` and `.map` use it."""
    stock_submit: Any = Task.submit
    stock_map: Any = Task.map

    @functools.wraps(stock_submit)
    def submit(task: Task[Any, Any], /, *args: Any, **kwargs: Any) -> Any:
        if (runner := find_runner()) is None:
            return stock_submit(task, *args, **kwargs)
        return_state, wait_for = kwargs.pop("return_state", False), kwargs.pop("wait_for", None)
        future = runner.submit(task, get_call_parameters(task.fn, args, kwargs), wait_for)
        return final_state(future) if return_state else future

    @functools.wraps(stock_map)
    def map(task: Task[Any, Any], /, *args: Any, deferred: bool = False, **kwargs: Any) -> Any:
        if deferred or (runner := find_runner()) is None:
            return stock_map(task, *args, deferred=deferred, **kwargs)
        return_state, wait_for = kwargs.pop("return_state", False), kwargs.pop("wait_for", None)
        parameters = get_call_parameters(task.fn, args, kwargs, apply_defaults=False)
        futures = runner.map(task, parameters, wait_for)
        return [final_state(future) for future in futures] if return_state else futures

    Task.submit, Task.map = submit, map  # type: ignore[method-assign,assignment]


def final_state(future: Any) -> Any:
    future.wait()
    return future.state


def keep_temporary_server() -> None:
    """If Prefect is to use its temporary server, have one running that outlives an interrupt.

    Jupyter and terminals interrupt a whole process group. That ends the server, and Prefect goes on
    using its address. A child process inherits the signals that its parent's thread has blocked.
    """
    settings = get_current_settings()
    if settings.api.url or not settings.server.ephemeral.enabled:
        return
    # Importing the server takes a second.
    from prefect.server.api.server import SubprocessASGIServer

    server = SubprocessASGIServer()
    if server.server_process and server.server_process.poll() is not None:
        server.running = False
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        server.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def before_exit(callback: Callable[[], None]) -> None:
    """Call this when the main thread ends. By the time of `atexit`, thread pools refuse work."""
    # Task states are sent by this service, which cannot start by then. The last hook runs first.
    EventsWorker.instance()
    threading._register_atexit(callback)  # type: ignore[attr-defined]
