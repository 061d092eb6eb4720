"""Patches of imports, printing and threads, each in place only while a run needs it.

A worker may be shared with other programs, so they are undone when the last run leaves it.
"""

import builtins
import functools
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import Context, ContextVar
from typing import Any, TypeVar

T = TypeVar("T")


class SharedPatch:
    """A context manager that replaces an attribute for as long as any thread is inside it.

    Args:
        owner: The module or class that has the attribute.
        name: The attribute's name.
        wrap: Makes the replacement from the original. It must be harmless without a run, as it
            stays in use where somebody else has wrapped it in the meantime.
    """

    def __init__(self, owner: object, name: str, wrap: Callable[[Any], object]) -> None:
        self._owner, self._name, self._wrap = owner, name, wrap
        self._original: object = None
        self._replacement: object = None
        self._users = 0
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            current = getattr(self._owner, self._name)
            if self._replacement is None and current is not None:
                self._original, self._replacement = current, self._wrap(current)
                setattr(self._owner, self._name, self._replacement)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users and getattr(self._owner, self._name) is self._replacement:
                setattr(self._owner, self._name, self._original)
                self._replacement = None


def import_patch(wrap: Callable[[Any], object]) -> SharedPatch:
    """Patch `import`. A finder is not told who imports, and each project has its own `tasks`."""
    return SharedPatch(builtins, "__import__", wrap)


def print_patch(replacement: Callable[..., None]) -> SharedPatch:
    """Patch `print`. Prefect's own patch is undone by the first of several tasks to end."""
    return SharedPatch(builtins, "print", lambda _: replacement)


def stdout_patch(wrap: Callable[[Any], object]) -> SharedPatch:
    """Patch `sys.stdout`, which is the only way to see what a Dask task prints."""
    return SharedPatch(sys, "stdout", wrap)


def thread_patches(
    find_owner: Callable[[], T | None], variable: ContextVar[T | None]
) -> tuple[SharedPatch, SharedPatch]:
    """Patch `Thread.start` and `ThreadPoolExecutor.submit`, to set `variable` to who called them.

    Python keeps no record of which thread started another. Without an owner, nothing changes.
    """

    def run_for(owner: T, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        token = variable.set(owner)
        try:
            return function(*args, **kwargs)
        finally:
            variable.reset(token)

    def wrap_start(stock: Any) -> object:
        @functools.wraps(stock)
        def start(thread: threading.Thread) -> None:
            if (owner := find_owner()) is not None:
                own_run = thread.run

                def run() -> None:
                    # This function and the thread would keep each other alive.
                    vars(thread).pop("run", None)
                    run_for(owner, own_run)

                vars(thread)["run"] = run
            stock(thread)

        return start

    def wrap_submit(stock: Any) -> object:
        @functools.wraps(stock)
        def submit(pool: ThreadPoolExecutor, fn: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
            if (owner := find_owner()) is None:
                return stock(pool, fn, *args, **kwargs)  # type: ignore[no-any-return]
            # A pool may be shared, so a thread that it starts for this call is nobody's.
            return Context().run(stock, pool, run_for, owner, fn, *args, **kwargs)  # type: ignore[no-any-return]

        return submit

    return (
        SharedPatch(threading.Thread, "start", wrap_start),
        SharedPatch(ThreadPoolExecutor, "submit", wrap_submit),
    )
