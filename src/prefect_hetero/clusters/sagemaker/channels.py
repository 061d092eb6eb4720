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
def announced(channels: Mapping[str, bool]) -> Iterator[None]:
    """Let this process, and those that it starts, know which folders are sharded."""
    os.environ[_VARIABLE] = json.dumps(channels)
    try:
        yield
    finally:
        del os.environ[_VARIABLE]


def is_node_local(paths: Sequence[str], asked: bool) -> bool:
    """Say how to read these paths. In a channel, its distribution decides.

    Either mistake would be silent: a part of the rows, or each row once for every host.
    """
    channels: dict[str, bool] = json.loads(os.environ.get(_VARIABLE, "{}"))
    ways = {path: _way(path, channels, asked) for path in paths}
    if len(set(ways.values())) > 1:
        sharded, whole = (next(p for p in ways if ways[p] is way) for way in (True, False))
        raise HeteroError(
            f"Each host has its own files in {sharded}, but not in {whole}. Read them with two "
            "calls, and join the frames with `dask.dataframe.concat`."
        )
    return next(iter(ways.values()), asked)


def _way(path: str, channels: Mapping[str, bool], asked: bool) -> bool:
    place = PurePath(os.path.abspath(path.removeprefix("file://")))
    if "://" in path.removeprefix("file://"):
        return asked
    for folder, sharded in channels.items():
        if place.is_relative_to(folder):
            return sharded
    # A parent folder or a pattern may take in several channels.
    depth = len(place.parts)
    covered = {
        sharded
        for folder, sharded in channels.items()
        if PurePath(*PurePath(folder).parts[:depth]).match(
            str(PurePath(*place.parts[: len(PurePath(folder).parts)]))
        )
    }
    if len(covered) > 1:
        raise HeteroError(
            f"{path} takes in both a sharded and a replicated channel. Read each by itself."
        )
    return covered.pop() if covered else asked
