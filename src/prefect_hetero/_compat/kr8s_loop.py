"""Runs a coroutine on the event loop of kr8s's synchronous API.

Only `Api.call_api` can ask for strict field validation or a dry run, and it is asynchronous. The
API's HTTP session belongs to kr8s's own loop, which only `kr8s._async_utils` can reach.
"""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from prefect_hetero._compat.verify import private_imports

with private_imports():
    from kr8s._async_utils import as_sync_func


T = TypeVar("T")


def run_in_kr8s_loop(function: Callable[[], Awaitable[T]]) -> T:
    return as_sync_func(function)()
