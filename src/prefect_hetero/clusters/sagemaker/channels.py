"""SageMaker's input channels: whether every host has its own files there, or the same ones."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import PurePath

from prefect_hetero.errors import HeteroError

# Workers inherit this from the script that starts them.
_VARIABLE = "PREFECT_HETERO_CHANNELS"


@contextmanager
def exported(channels: Mapping[str, bool]) -> Iterator[None]:
    """Let this process, and those that it starts, know which folders are sharded."""
    os.environ[_VARIABLE] = json.dumps(channels)
    try:
        yield
    finally:
        del os.environ[_VARIABLE]


def is_node_local(paths: Sequence[str], requested: bool) -> bool:
    """Say whether each host reads its own files. Inside a channel, its distribution decides.

    A wrong choice would silently read only some of the rows, or each row once for every host.
    """
    channels: dict[str, bool] = json.loads(os.environ.get(_VARIABLE, "{}"))
    is_sharded = {path: _is_sharded(path, channels, requested) for path in paths}
    if len(set(is_sharded.values())) > 1:
        sharded, replicated = (
            next(p for p in is_sharded if is_sharded[p] is value) for value in (True, False)
        )
        raise HeteroError(
            f"Each host has its own files in {sharded}, but not in {replicated}. Read them with "
            "two calls, and join the frames with `dask.dataframe.concat`."
        )
    return next(iter(is_sharded.values()), requested)


def _is_sharded(path: str, channels: Mapping[str, bool], requested: bool) -> bool:
    absolute = PurePath(os.path.abspath(path.removeprefix("file://")))
    if "://" in path.removeprefix("file://"):
        return requested
    for folder, sharded in channels.items():
        if absolute.is_relative_to(folder):
            return sharded
    # A parent folder or a pattern may take in several channels.
    depth = len(absolute.parts)
    covered = {
        sharded
        for folder, sharded in channels.items()
        if PurePath(*PurePath(folder).parts[:depth]).match(
            str(PurePath(*absolute.parts[: len(PurePath(folder).parts)]))
        )
    }
    if len(covered) > 1:
        raise HeteroError(
            f"{path} takes in both a sharded and a replicated channel. Read each by itself."
        )
    return covered.pop() if covered else requested
