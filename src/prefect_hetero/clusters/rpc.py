"""Calls to a scheduler from a process that runs no Dask work, and so needs no client."""

import pickle
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

from distributed import Security
from distributed.core import rpc
from distributed.utils import LoopRunner

from prefect_hetero.errors import HeteroError
from prefect_hetero.placement.calls import call_async

_CONNECT_SECONDS = 5
_REPLY_SECONDS = 120


class SchedulerRPC:
    """A connection that is made on first use, and made again after it breaks."""

    def __init__(self, address: str, security: Security | None = None) -> None:
        self.address = address
        options = (security or Security()).get_connection_args("client")
        self._rpc = rpc(address, connection_args=options, timeout=_CONNECT_SECONDS)
        self._runner = LoopRunner()

    def __enter__(self) -> Self:
        self._runner.start()
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):
            self._runner.run_sync(self._rpc.close_rpc, callback_timeout=_CONNECT_SECONDS)
        self._runner.stop()

    def call(self, handler: str, **arguments: Any) -> Any:
        """Call one of Dask's own handlers. Raises OSError if the scheduler does not answer."""
        method = getattr(self._rpc, handler)
        return self._runner.run_sync(method, callback_timeout=_REPLY_SECONDS, **arguments)

    def call_plugin(self, method: Callable[..., Any], *args: Any) -> Any:
        """Call a method of one of our scheduler plugins, with the same error."""
        return self._runner.run_sync(
            call_async, self._rpc, method, *args, callback_timeout=_REPLY_SECONDS
        )

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        """Run a function on the scheduler, as `Client.run_on_scheduler` does."""
        reply = self.call("run_function", function=pickle.dumps(function), args=pickle.dumps(args))
        if reply["status"] == "error":
            raise HeteroError(f"The scheduler at {self.address} failed: {reply['exception_text']}")
        return reply["result"]

    def connection_error(self) -> str:
        """Return why the scheduler does not answer, or "" if it does."""
        try:
            self.call("identity", n_workers=0)
        except OSError as error:
            return str(error.__cause__ or error) or type(error).__name__
        return ""
