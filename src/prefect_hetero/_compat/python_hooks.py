"""Patches of `__import__`, `print` and `sys.stdout`, each in place only while a run needs it.

A worker may be shared with other programs, so they are undone when the last run leaves it.
"""

import builtins
import sys
import threading
from collections.abc import Callable
from typing import Any


class SharedPatch:
    """A context manager that replaces an attribute for as long as any thread is inside it.

    Args:
        owner: The module that has the attribute.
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
