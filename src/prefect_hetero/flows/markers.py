"""Waits for the `_SUCCESS` files that mark data as complete."""

import itertools
import time
from collections.abc import Iterable, Mapping
from typing import Any

from prefect import get_run_logger

from prefect_hetero.errors import HeteroError
from prefect_hetero.execution.session import flow_context
from prefect_hetero.flows.days import marker_folder
from prefect_hetero.flows.training import folder_at
from prefect_hetero.models.files import Folder
from prefect_hetero.utils.waiting import wait_until

_MARKER = "_SUCCESS"
_MAX_POLL_SECONDS = 30


def wait_for_markers(paths: Iterable[str], credentials: Mapping[str, Any], seconds: float) -> None:
    """Wait for `_SUCCESS` beside each path. All paths share the one timeout."""
    client, polls = flow_context("retrain_flow").client, itertools.count(1)
    pending = [folder_at(url, credentials) for url in dict.fromkeys(map(marker_folder, paths))]

    def all_marked() -> bool:
        # Poll from a CPU worker, because that is where the rows will be read.
        marked = client.submit(_are_marked, tuple(pending), pure=False).result()
        pending[:] = [folder for folder, done in zip(pending, marked, strict=True) if not done]
        return not pending

    def shown() -> str:
        return ", ".join(map(str, pending))

    def back_off(longest: float) -> None:
        if (poll := next(polls)) == 1:
            get_run_logger().info("Waiting up to %.0f s for %s in %s.", seconds, _MARKER, shown())
        time.sleep(min(0.5 * poll, longest))

    if not wait_until(all_marked, seconds, interval=_MAX_POLL_SECONDS, sleep=back_off):
        raise HeteroError(
            f"There is no {_MARKER} in {shown()} after {seconds:g} s, so the data may be missing "
            "or incomplete. `latest` stays as it is. Run again once the data is there."
        )


def _are_marked(folders: Iterable[Folder]) -> list[bool]:
    return [_MARKER in folder.names() for folder in folders]
