"""Large arrays that many tasks are given: each travels once, and every task has its own copy."""

import mmap
import os
import threading
from collections import deque
from dataclasses import dataclass
from typing import Any

from prefect_hetero.placement.scope import Scope
from prefect_hetero.placement.shared import Shared

LARGE = 2**20
# What the flow's process remembers, to notice a repeat, and what it leaves on the scheduler.
_REMEMBERED = 2**28
_SHARED_PER_RUN = 2**30


class Buffer:
    """The memory of one large array, kept apart from the pickle that refers to it."""

    def __init__(self, data: bytes) -> None:
        self._data: bytes | mmap.mmap = data
        self._file: Any = None
        self._copies, self._lock = 0, threading.Lock()

    def copy(self) -> bytearray | mmap.mmap:
        """Return a private copy. From the second on, a page is copied only if it is written to."""
        with self._lock:
            self._copies += 1
            if self._copies == 1 or not hasattr(os, "memfd_create"):
                return bytearray(self._data)
            if self._file is None:
                self._file = open(os.memfd_create("prefect-hetero"), "wb")  # noqa: SIM115
                self._file.write(self._data)
                self._file.flush()
                self._data = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
            return mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_COPY)

    def __len__(self) -> int:
        return len(self._data)

    def __reduce__(self) -> tuple[Any, ...]:
        return Buffer, (bytes(self._data),)

    def __del__(self) -> None:
        if self._file:
            self._file.close()


@dataclass
class _Seen:
    value: bytes | str
    is_buffer: bool
    shared: Shared[Any] | None = None


class Repeats:
    """Notices, by content, the large values that one flow sends again and again."""

    def __init__(self, scope: Scope) -> None:
        self._scope, self._lock = scope, threading.Lock()
        self._seen: deque[_Seen] = deque()
        self._left = _SHARED_PER_RUN

    def buffer(self, view: memoryview) -> Buffer | Shared[Buffer]:
        with self._lock:
            for seen in self._seen:
                data: Any = seen.value
                # `==` on a memoryview is many times slower.
                if seen.is_buffer and len(data) == view.nbytes and data.startswith(view):
                    return self._share(seen, Buffer(data)) or Buffer(data)
            self._remember(_Seen(data := bytes(view), is_buffer=True))
            return Buffer(data)

    def argument(self, value: Any) -> Any:
        """Return the value, or for repeated text or bytes, something that unpickles as it."""
        if type(value) not in (bytes, str) or len(value) < LARGE:
            return value
        with self._lock:
            for seen in self._seen:
                if not seen.is_buffer and seen.value is value:
                    return _Fetched(shared) if (shared := self._share(seen, value)) else value
            self._remember(_Seen(value, is_buffer=False))
            return value

    def _remember(self, seen: _Seen) -> None:
        self._seen.appendleft(seen)
        while len(self._seen) > 1 and sum(len(each.value) for each in self._seen) > _REMEMBERED:
            self._seen.pop()

    def _share(self, seen: _Seen, value: Any) -> Shared[Any] | None:
        if seen.shared is None and len(value) <= self._left:
            self._left -= len(value)
            with self._scope.entered():
                seen.shared = Shared(value)
        return seen.shared


@dataclass(frozen=True)
class _Fetched:
    shared: Shared[Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return Shared.get, (self.shared,)
