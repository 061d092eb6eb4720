"""Large arrays that many tasks are given: each travels once, and every task has its own copy."""

import mmap
import os
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from prefect_hetero.placement.context import PlacementContext
from prefect_hetero.run_store.shared import Shared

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


@dataclass(eq=False)
class _Seen:
    value: bytes | str
    is_buffer: bool
    shared: Shared[Any] | None = None


@dataclass
class _FrozenArrays:
    """The array that each value was last found in, while no array can change."""

    sources: dict[_Seen, object] | None


_frozen: ContextVar[_FrozenArrays | None] = ContextVar("hetero_frozen_arrays", default=None)


@contextmanager
def unchanging() -> Iterator[None]:
    """Compare an array's content only once, as none of the user's code runs meanwhile."""
    token = _frozen.set(frozen := _FrozenArrays({}))
    try:
        yield
    finally:
        # Copies of this context live on.
        frozen.sources = None
        _frozen.reset(token)


class RepeatedValues:
    """Notices, by content, the large values that one flow sends again and again."""

    def __init__(self, context: PlacementContext) -> None:
        self._context, self._lock = context, threading.Lock()
        self._seen: deque[_Seen] = deque()
        self._left = _SHARED_PER_RUN

    def buffer(self, view: memoryview) -> Buffer | Shared[Buffer]:
        frozen = _frozen.get()
        sources = frozen.sources if frozen and frozen.sources is not None else {}
        with self._lock:
            for seen in self._seen:
                data: Any = seen.value
                if not seen.is_buffer or len(data) != view.nbytes:
                    continue
                # `==` on a memoryview is many times slower.
                if sources.get(seen, seen) is view.obj or data.startswith(view):
                    sources[seen] = view.obj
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
            with self._context.entered():
                seen.shared = Shared(value)
        return seen.shared


@dataclass(frozen=True)
class _Fetched:
    shared: Shared[Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return Shared.get, (self.shared,)
