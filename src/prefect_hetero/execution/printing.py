"""`log_prints` for tasks that run side by side in one process."""

import builtins
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from prefect.logging.loggers import print_as_log

_originals: list[object] = []
_lock = threading.Lock()


@contextmanager
def patch_print() -> Iterator[None]:
    """Like Prefect's, where the first task to end takes the others' prints out of their logs."""
    with _lock:
        _originals.append(builtins.print)
        builtins.print = print_as_log
    try:
        yield
    finally:
        with _lock:
            vars(builtins)["print"] = _originals.pop()
