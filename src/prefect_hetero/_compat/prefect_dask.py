"""Hooks into prefect-dask's clients and futures.

`get_dask_client` and `get_async_dask_client` look up `_generate_client_kwargs` and `Client` in
`prefect_dask.utils` at each call, and have no other hook. The stock function reads the runner's
private client, writes into the runner's `client_kwargs`, and passes on no TLS settings.
"""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar

from distributed import Client, Future
from prefect import State
from prefect_dask import utils
from prefect_dask.task_runners import PrefectDaskFuture

from prefect_hetero._compat.verify import probing, require, takes_effect

require(
    "prefect.futures:PrefectFuture._final_state",
    "prefect.futures:PrefectWrappedFuture._wrapped_future",
    "prefect_dask.utils:get_async_dask_client._generate_client_kwargs",
    "prefect_dask.utils:get_dask_client._generate_client_kwargs",
)

_OPENER = "hetero_opener"

Opener = Callable[..., Any]
R = TypeVar("R")


@functools.cache
def intercept_clients(find_opener: Callable[[], Opener | None]) -> None:
    """Where `find_opener` gives a function, have that open the client, from the caller's options.

    Anywhere else, as under the stock `DaskTaskRunner`, nothing changes.
    """
    stock_options = utils._generate_client_kwargs

    def options(async_client: bool, timeout: Any = None, **given: Any) -> dict[str, Any]:
        if probing("_generate_client_kwargs"):
            return {_OPENER: nullcontext}
        if (opener := find_opener()) is None:
            return stock_options(async_client, timeout, **given)
        limit = {} if timeout is None else {"timeout": timeout}
        return {_OPENER: opener, "asynchronous": async_client, **limit, **given}

    def open_client(**options: Any) -> Any:
        return options.pop(_OPENER, Client)(**options)

    vars(utils).update(_generate_client_kwargs=options, Client=open_client)
    with takes_effect("_generate_client_kwargs", "get_dask_client"), utils.get_dask_client():
        pass


class ResubmittableFuture(PrefectDaskFuture[R]):
    """Lets a subclass set the two things that Prefect's future keeps private."""

    def rewrap(self, future: Future[Any]) -> None:
        """Stand for another Dask future from now on."""
        self._wrapped_future = future

    @property
    def final_state(self) -> State[R] | None:
        return self._final_state

    @final_state.setter
    def final_state(self, state: State[R]) -> None:
        self._final_state = state
