"""A frame's rows as points in space, dealt to a team in their own order."""

import bisect
import itertools
import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import dask.dataframe as dd
import numpy as np
from distributed import Future, futures_of

from prefect_hetero._compat.provenance import bookkeeping_columns
from prefect_hetero.data.columns import dtypes_of, find, listed
from prefect_hetero.data.devices import arrays_for, is_on_gpu, moved, put
from prefect_hetero.dataset.packing import complete, pack_table
from prefect_hetero.diagnostics.progress import warn
from prefect_hetero.errors import HeteroError
from prefect_hetero.execution.cudf_frames import unconverted
from prefect_hetero.models.columns import check_numeric
from prefect_hetero.placement.context import PlacementContext
from prefect_hetero.placement.pinning import unpin
from prefect_hetero.training.cuml.team import Share, Team

# A block's number, and the start and stop of some rows in it.
Span = tuple[int, int, int]


@dataclass(frozen=True)
class Points:
    """Packed partitions, in the pool that made them.

    Attributes:
        parts: Each has its float32 "rows", and the columns that were "kept", as pandas.
        mean: The mean of each feature.
    """

    parts: list[Future[dict[str, Any]]]
    sizes: list[int]
    mean: Any
    packer: PlacementContext

    @classmethod
    def of(
        cls,
        frame: dd.DataFrame,
        features: list[Hashable],
        keep: list[Hashable],
        context: PlacementContext,
    ) -> "Points":
        frame, maker = unpin(frame)
        packer = context.on_behalf_of(maker) if maker else context
        packed = unconverted(frame)[list(dict.fromkeys([*features, *keep]))].map_partitions(
            _Pack(features, keep), meta=(None, object), enforce_metadata=False, token="pack"
        )
        with packer.entered():
            parts = sorted(futures_of(context.client.persist(packed.optimize())), key=_number)
            outlines = context.client.gather(context.client.map(_outline, parts, pure=False))
        sizes, sums, blurred = zip(*outlines, strict=True)
        if names := sorted(set().union(*blurred)):
            warn(
                f"float32 cannot tell some whole numbers in {listed(names)} from their neighbours, "
                "as they exceed 16,777,216. Subtract an offset, or leave out a column of ids."
            )
        mean = np.sum(sums, axis=0) / max(sum(sizes), 1)
        return cls(parts, list(sizes), mean.astype("float32"), packer)

    def deal(self, team: Team, origin: Any, least: int = 1) -> list[Share]:
        """Give each worker a run of `least` rows or more, measured from `origin`.

        Both libraries square float32 coordinates, which loses the distances between points that
        lie far from zero, such as places in one city.
        """
        total, client = sum(self.sizes), team.context.client
        sizes, shares = even(total, min(len(team.crew), total // least)), []
        for address, size, spans in zip(team.crew, sizes, recut(self.sizes, sizes), strict=False):
            with self.packer.entered():
                cuts = [client.submit(_cut, self.parts[at], a, b, pure=False) for at, a, b in spans]
            landed = team.submit(address, _land, cuts, origin, team.has_cards)
            shares.append(Share(landed, address, (size, len(origin))))
        team.check_room({each.home: 4 * math.prod(each.shape) for each in shares})
        return shares


def choose_features(
    frame: dd.DataFrame, features: Any, exclude: Any, others: Iterable[Hashable] = ()
) -> list[Hashable]:
    """Resolve the user's names. By default, every column with no other use is a feature."""
    dtypes, used = dtypes_of(frame), {*others, *bookkeeping_columns(frame)}
    usual = [name for name in dtypes if name not in used]
    named = usual if features is None else find(features, dtypes, "feature")
    left_out = find(exclude, dtypes, "excluded")
    if not (chosen := [name for name in dict.fromkeys(named) if name not in left_out]):
        raise HeteroError(f"No column is left to be a feature. The data has {listed(dtypes)}.")
    rule = "feature that distances are measured in must be a number"
    check_numeric(dtypes, chosen, rule, "Make numbers of it, or leave it out with `exclude`.")
    return chosen


def even(total: int, count: int) -> list[int]:
    """Split a number into nearly equal ones.

    >>> even(8, 3)
    [3, 3, 2]
    """
    return [total // count + (index < total % count) for index in range(count)]


def recut(old: Sequence[int], new: Sequence[int]) -> list[list[Span]]:
    """Say where each new block's rows lie among the old blocks. Both are given by their sizes.

    >>> recut([3, 0, 2], [2, 3])
    [[(0, 0, 2)], [(0, 2, 3), (2, 0, 2)]]
    """
    edges, blocks = [0, *itertools.accumulate(old)], []
    for start, stop in itertools.pairwise([0, *itertools.accumulate(new)]):
        touched = range(bisect.bisect_right(edges, start) - 1, bisect.bisect_left(edges, stop))
        spans = [(at, max(start - edges[at], 0), min(stop - edges[at], old[at])) for at in touched]
        blocks.append([span for span in spans if span[1] < span[2]])
    return blocks


class _Pack:
    def __init__(self, features: list[Hashable], keep: list[Hashable]) -> None:
        self._features, self._keep = features, keep

    def __call__(self, partition: Any) -> dict[str, Any]:
        blurred: set[str] = set()
        rows = pack_table(partition, self._features, "feature", blurred=blurred)
        complete(rows, self._features, "value for each feature")
        return {"rows": rows, "kept": on_host(partition[self._keep]), "blurred": blurred}


def on_host(frame: Any) -> Any:
    return frame.to_pandas() if is_on_gpu(frame) else frame


def _number(future: Future[Any]) -> Any:
    return future.key[1]  # type: ignore[index]


def _outline(part: dict[str, Any]) -> tuple[int, Any, set[str]]:
    rows = part["rows"]
    return len(rows), moved(rows.sum(axis=0, dtype=np.float64), False), part["blurred"]


def _cut(part: dict[str, Any], start: int, stop: int) -> Any:
    return part["rows"][start:stop]


def _land(cuts: list[Any], origin: Any, on_gpu: bool) -> Any:
    rows, start = arrays_for(on_gpu).empty((sum(map(len, cuts)), len(origin)), "float32"), 0
    for cut in cuts:
        put(rows, slice(start, start := start + len(cut)), cut)
    rows -= moved(origin, on_gpu)
    return rows
