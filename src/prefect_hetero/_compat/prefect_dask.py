"""Makes `get_dask_client` and `get_async_dask_client` work under our runner.

Both look up `_generate_client_kwargs` and `Client` in `prefect_dask.utils` at each call, and have
no other hook. The stock function reads the runner's private client, writes into the runner's
`client_kwargs`, and passes on no TLS settings.
"""

import functools
from collections.abc import Callable
from typing import Any

from distributed import Client
from prefect_dask import utils

_OPENER = "hetero_opener"

Opener = Callable[..., Any]


@functools.cache
def intercept_clients(find_opener: Callable[[], Opener | None]) -> None:
    """Where `find_opener` gives a function, have that open the client, from the caller's options.

    Anywhere else, as under the stock `DaskTaskRunner`, nothing changes.
    """
    stock_options = utils._generate_client_kwargs

    def options(async_client: bool, timeout: Any = None, **given: Any) -> dict[str, Any]:
        if (opener := find_opener()) is None:
            return stock_options(async_client, timeout, **given)
        limit = {} if timeout is None else {"timeout": timeout}
        return {_OPENER: opener, "asynchronous": async_client, **limit, **given}

    def open_client(**options: Any) -> Any:
        return options.pop(_OPENER, Client)(**options)

    vars(utils).update(_generate_client_kwargs=options, Client=open_client)
