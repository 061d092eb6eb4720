"""Lazy Dask collections that remember the pool which must compute them."""

from typing import Any, TypeVar

from dask.base import get_collection_names, replace_name_in_key, tokenize
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph
from dask.utils import key_split

from prefect_hetero._compat.cudf_expressions import FrameBase, new_collection
from prefect_hetero._compat.handover import handover
from prefect_hetero._compat.pinned_frames import Pinned, is_repeatable
from prefect_hetero.placement.annotation import PlacementAnnotation
from prefect_hetero.placement.context import PlacementContext

C = TypeVar("C")


def pin(collection: C, annotation: PlacementAnnotation) -> C:
    """Return the same collection, still lazy, to be computed under `annotation` whoever asks."""
    given: Any = collection
    if isinstance(given, FrameBase):
        result = new_collection(Pinned(given.expr, annotation))
    else:
        token = tokenize(given, annotation)
        names = {
            name: f"{key_split(name)}-handover-{token}" for name in get_collection_names(given)
        }
        keys = {key: replace_name_in_key(key, names) for key in flatten(given.__dask_keys__())}
        layer = {new: handover(new, old, annotation) for old, new in keys.items()}
        graph = HighLevelGraph.from_collections(next(iter(names.values())), layer, [given])
        rebuild, args = given.__dask_postpersist__()
        result = rebuild(graph, *args, rename=names)
    pinned: C = result
    return pinned


def unpin(collection: C) -> tuple[C, PlacementAnnotation | None]:
    """Undo `pin` on a frame, so that more steps can join it in its own pool."""
    if isinstance(collection, FrameBase) and isinstance(collection.expr, Pinned):
        return new_collection(collection.expr.frame), collection.expr.operand("annotation")
    return collection, None


def hand_over(collection: C, producer: PlacementAnnotation, context: PlacementContext) -> C:
    """Return a collection that `context` can use, and that is still computed under `producer`."""
    if producer.pool == context.annotation.pool:
        return collection
    if isinstance(collection, FrameBase) and not is_repeatable(collection.expr):
        with context.on_behalf_of(producer).entered():
            collection = collection.optimize()
            # After a worker is lost, persisted partitions may come from two runs of a shuffle.
            # A task that checks its rows can only tell if it can run the shuffle itself.
            if not context.computes_once:
                collection = context.client.persist(collection)
    return pin(collection, producer)
