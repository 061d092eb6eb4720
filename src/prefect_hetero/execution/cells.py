"""Ties a connection's output and its cancellations to the cells of IPython and Jupyter."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from prefect_hetero._compat.without_flow import keep_temporary_server
from prefect_hetero.diagnostics.monitor import Monitor
from prefect_hetero.execution.futures import HeteroFuture
from prefect_hetero.execution.settling import PendingTasks


@contextmanager
def following_cells(pending: PendingTasks, monitor: Monitor) -> Iterator[None]:
    """Show logs in the cell that ran last, and cancel the tasks of a cell that is interrupted."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell is None:
        yield
        return
    earlier: set[HeteroFuture[Any]] = set()

    def before_cell(info: Any) -> None:
        earlier.update(pending.futures())
        monitor.use_this_context()
        # An interrupt ends a server that was started before the connection.
        keep_temporary_server()

    def after_cell(result: Any) -> None:
        if result and isinstance(result.error_in_exec, KeyboardInterrupt):
            pending.interrupt(set(pending.futures()) - earlier)
        earlier.clear()
        monitor.catch_up()

    shell.events.register("pre_run_cell", before_cell)
    shell.events.register("post_run_cell", after_cell)
    try:
        yield
    finally:
        shell.events.unregister("pre_run_cell", before_cell)
        shell.events.unregister("post_run_cell", after_cell)
