"""Lets a task skip the request for its tags' concurrency slots. Prefect has no hook for that."""

import asyncio
import functools
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, Protocol

from prefect import task_engine
from prefect.settings import get_current_settings

from prefect_hetero._compat.verify import require

require(
    "prefect.task_engine:AsyncTaskRunEngine.start._aconcurrency",
    "prefect.task_engine:SyncTaskRunEngine.start._concurrency",
    "prefect.task_engine:_aconcurrency.names",
    "prefect.task_engine:_concurrency.names",
)


class Limits(Protocol):
    def may_limit(self, names: Sequence[str], wait: bool) -> bool | None: ...


_known: ContextVar[tuple[str | None, Limits] | None] = ContextVar("hetero_limits", default=None)


@contextmanager
def only_for(limits: Limits) -> Iterator[None]:
    """In this context, take slots on the current server only for tags that may have a limit."""
    token = _known.set((get_current_settings().api.url, limits))
    try:
        yield
    finally:
        _known.reset(token)


def _current() -> Limits | None:
    url, limits = _known.get() or (None, None)
    return limits if limits and url == get_current_settings().api.url else None


@functools.cache
def install() -> None:
    """Patch the task engine. Outside `only_for`, it behaves as before."""
    engine = vars(task_engine)
    stock, stock_async = engine["_concurrency"], engine["_aconcurrency"]

    def slots(names: list[str], **options: Any) -> Any:
        if names and (limits := _current()) and not limits.may_limit(names, wait=True):
            return nullcontext()
        return stock(names=names, **options)

    @asynccontextmanager
    async def slots_async(names: list[str], **options: Any) -> AsyncIterator[None]:
        is_needed: bool | None = True
        if names and (limits := _current()):
            is_needed = limits.may_limit(names, wait=False)
            if is_needed is None:
                is_needed = await asyncio.to_thread(limits.may_limit, names, wait=True)
        async with stock_async(names=names, **options) if is_needed else nullcontext():
            yield

    engine.update(_concurrency=slots, _aconcurrency=slots_async)
