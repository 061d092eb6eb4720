"""Blocks of float32 rows, and how they are cut, joined and recoded. No I/O.

A part is a dict of arrays under the names that `xgboost.dask` expects, and its `facts`. For
ranking it also has `query`, a hash of each row's group, which always stays on the host.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from prefect_hetero.data.devices import arrays_for, is_on_gpu, moved, put
from prefect_hetero.data.hashing import mix
from prefect_hetero.errors import HeteroError
from prefect_hetero.models import categories
from prefect_hetero.models.categories import Levels

Part = dict[str, Any]

FLOATS = ("data", "label", "weight", "base_margin")
# The label's place among the levels, where each feature has its position.
LABEL = -1
_FINGERPRINT_ROWS = 2**16


@dataclass(frozen=True)
class Facts:
    """What was seen while packing some rows.

    Attributes:
        labels: The label's values, or None if they are too many, or not fit, to be classes.
        least: The least label.
        most: The greatest label.
        whole: Whether all labels are whole numbers.
        blurred: The whole-number columns in which float32 has changed a value.
        levels: What the codes in each text or categorical column stand for.
    """

    rows: int = 0
    labels: frozenset[int] | None = frozenset()
    least: float = math.inf
    most: float = -math.inf
    whole: bool = True
    blurred: frozenset[str] = frozenset()
    levels: Mapping[int, Levels] = field(default_factory=dict)

    @classmethod
    def of_all(cls, each: Sequence["Facts"]) -> "Facts":
        labels = [facts.labels for facts in each if facts.labels is not None]
        return cls(
            sum(facts.rows for facts in each),
            frozenset[int]().union(*labels) if len(labels) == len(each) else None,
            min(facts.least for facts in each),
            max(facts.most for facts in each),
            all(facts.whole for facts in each),
            frozenset[str]().union(*(facts.blurred for facts in each)),
            {at: categories.merge([facts.levels[at] for facts in each]) for at in each[0].levels},
        )


def facts_of(part: Part) -> Facts:
    facts: Facts = part["facts"]
    return facts


def share_bounds(rows: int, index: int, share: int, shares: int) -> tuple[int, int]:
    """Return the rows of partition `index` that go to one of several workers.

    Every partition is cut for all workers, so that no row counts are needed beforehand. The
    spare rows go to a different worker each time.

    >>> [share_bounds(5, index=1, share=share, shares=3) for share in range(3)]
    [(4, 5), (0, 2), (2, 4)]
    """
    turn = (share - index) % shares
    each, spare = divmod(rows, shares)
    start = turn * each + min(turn, spare)
    return start, start + each + (turn < spare)


def cut(part: Part, index: int, share: int, shares: int) -> Part:
    """Return one worker's rows. All rows of a query go to the same one, from every partition."""
    rows: Any = slice(*share_bounds(len(part["data"]), index, share, shares))
    arrays = {}
    if "query" in part:
        rows = np.flatnonzero(part["query"] % np.uint64(shares) == share)
        arrays["query"], rows = part["query"][rows], moved(rows, is_on_gpu(part["data"]))
    arrays |= {name: part[name][rows] for name in FLOATS if name in part}
    return arrays | {"facts": replace(part["facts"], rows=len(arrays["data"]))}


def join(parts: Sequence[Part], on_gpu: bool) -> Part:
    """Stack parts, with one set of codes, and with each query's rows together."""
    first, xp = parts[0], arrays_for(on_gpu)
    is_ready = "query" not in first or "qid" in first
    if len(parts) == 1 and is_ready and is_on_gpu(first["data"]) == on_gpu:
        return first
    facts = Facts.of_all([part["facts"] for part in parts])
    names = [name for name in FLOATS if name in first]
    joined = {name: xp.empty((facts.rows, *first[name].shape[1:]), "float32") for name in names}
    places = None
    if "query" in first:
        queries = np.concatenate([part["query"] for part in parts])
        order = np.argsort(queries, kind="stable")
        places = np.empty_like(order)
        places[order] = np.arange(len(order))
        joined["query"] = queries[order]
        joined["qid"] = xp.asarray(np.cumsum(_starts(joined["query"]), dtype="int64") - 1)
    start = 0
    for part in (part for part in parts if len(part["data"])):
        stop = start + len(part["data"])
        rows = slice(start, stop) if places is None else xp.asarray(places[start:stop])
        for name in names:
            put(joined[name], rows, part[name])
        for at, levels in part["facts"].levels.items():
            if levels != facts.levels[at]:
                codes = _column(joined, at)
                codes[rows] = categories.translate(codes[rows], levels, facts.levels[at])
        start = stop
    return joined | {"facts": facts}


def on_host(part: Part) -> Part:
    return {name: moved(each, False) if is_on_gpu(each) else each for name, each in part.items()}


def batch_bounds(part: Part, most: int) -> list[slice]:
    """Cut a part into batches of about `most` rows, but no query.

    >>> batch_bounds({"data": np.zeros(5), "query": np.array([7, 7, 7, 8, 9])}, 2)
    [slice(0, 3, None), slice(3, 4, None), slice(4, 5, None)]
    """
    rows = len(part["data"])
    bounds = np.arange(most, rows, most)
    if "query" in part:
        starts = np.append(np.flatnonzero(_starts(part["query"])), rows)
        bounds = starts[np.searchsorted(starts, bounds)]
    stops = sorted({*bounds.tolist(), rows})
    return [slice(start, stop) for start, stop in zip([0, *stops], stops, strict=False)]


def conform(part: Part, order: Sequence[int], levels: Mapping[int, Levels]) -> Part:
    """Return the features in this order, coded by these levels. Only what changes is copied."""
    xp, old = arrays_for(is_on_gpu(part["data"])), part["facts"].levels
    new = part | {"facts": replace(part["facts"], levels=levels)}
    if list(order) != list(range(part["data"].shape[1])):
        new["data"] = xp.take(part["data"], xp.asarray(order), axis=1)
    for at, wanted in levels.items():
        if (had := old.get(at if at == LABEL else order[at])) != wanted:
            name = "label" if at == LABEL else "data"
            if new[name] is part[name]:
                new[name] = part[name].copy()
            codes = _column(new, at)
            codes[:] = categories.translate(codes, had, wanted)
    if LABEL in levels and (new["label"] != new["label"]).any():
        value = float(part["label"][new["label"] != new["label"]][0])
        raise HeteroError(
            f"The label {value:g} is not among the classes that are trained on. Drop those rows."
        )
    return new


def for_xgboost(part: Part) -> dict[str, Any]:
    """Return the arguments of a DMatrix. In ranking, XGBoost wants one weight for each query."""
    arrays = {name: part[name] for name in (*FLOATS, "qid") if name in part}
    if "query" in part and "weight" in part:
        arrays["weight"] = query_weights(part)
    return arrays


def query_weights(part: Part) -> Any:
    weights = part["weight"][moved(_starts(part["query"]), is_on_gpu(part["weight"]))]
    each_row = moved(np.cumsum(_starts(part["query"])) - 1, is_on_gpu(weights))
    if (weights[each_row] != part["weight"]).any():
        raise HeteroError(
            "In ranking, a weight belongs to a whole query, but the rows of one query have "
            "different weights. Give them the same, or leave `weight` out."
        )
    return weights


def fingerprint(part: Part) -> int:
    """Return a checksum of the rows. Summed over parts, it ignores their order and their cuts."""
    xp, total = arrays_for(is_on_gpu(part["data"])), 0
    arrays = [part[name] for name in (*FLOATS, "query") if name in part]
    for start in range(0, len(part["data"]), _FINGERPRINT_ROWS):
        chunk = [xp.asarray(array[start : start + _FINGERPRINT_ROWS]) for array in arrays]
        bits = xp.hstack([array.reshape(len(array), -1).view("uint32") for array in chunk])
        position = mix(xp.arange(1, bits.shape[1] + 1, dtype="uint64")) | np.uint64(1)
        total += int(mix((bits.astype("uint64") * position).sum(axis=1)).sum())
    return total % 2**64


def _column(part: Part, at: int) -> Any:
    return part["label"] if at == LABEL else part["data"][:, at]


def _starts(queries: Any) -> Any:
    starts = np.ones(len(queries), bool)
    starts[1:] = queries[1:] != queries[:-1]
    return starts
