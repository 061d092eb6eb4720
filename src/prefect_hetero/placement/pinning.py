"""Lazy Dask collections that remember the pool which must compute them.

This is where we extend Dask's dataframe expressions, which are not public API.
"""

from functools import cached_property
from typing import Any, TypeVar

from dask.base import get_collection_names, replace_name_in_key, tokenize
from dask.core import flatten
from dask.dataframe.dask_expr import new_collection
from dask.dataframe.dask_expr._collection import FrameBase
from dask.dataframe.dask_expr._concat import Concat
from dask.dataframe.dask_expr._expr import (
    Blockwise,
    Expr,
    Index,
    Partitions,
    Projection,
    plain_column_projection,
)
from dask.dataframe.dask_expr._repartition import Repartition, RepartitionSize
from dask.dataframe.dask_expr.io import IO
from dask.highlevelgraph import HighLevelGraph
from dask.typing import Key
from dask.utils import key_split

from prefect_hetero._compat.cudf_expressions import Detached
from prefect_hetero.placement.annotation import PlacementAnnotation
from prefect_hetero.placement.context import PlacementContext
from prefect_hetero._compat.handover import Handover, handover

C = TypeVar("C")


class Pinned(Expr):
    """A frame whose partitions are computed under a label. Column selection passes through it."""

    _parameters = ["frame", "label"]  # noqa: RUF012

    @cached_property
    def _name(self) -> str:
        return f"handover-{self.deterministic_token}"

    @cached_property
    def _meta(self) -> Any:
        return self.frame._meta

    def _divisions(self) -> Any:
        return self.frame.divisions

    def _task(self, name: Key, index: int) -> Handover:
        return handover(name, (self.frame._name, index), self.operand("label"))

    def _simplify_up(self, parent: Expr, dependents: Any) -> Any:
        if isinstance(parent, Projection):
            return plain_column_projection(self, parent, dependents)
        if isinstance(parent, Index) and len(dependents[self._name]) <= 1:
            return Pinned(Index(self.frame), self.operand("label"))
        return None

    def rewrite(self, kind: str, rewritten: Any) -> Expr:
        # Tuning merges a read's partitions according to the columns selected, after which X and
        # y from one frame no longer line up.
        return self


def pin(collection: C, annotation: PlacementAnnotation) -> C:
    """Return the same collection, still lazy, to be computed under `label` whoever asks."""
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
        return new_collection(collection.expr.frame), collection.expr.operand("label")
    return collection, None


def hand_over(collection: C, producer: PlacementAnnotation, context: PlacementContext) -> C:
    """Return a collection that `scope` can use, and that is still computed under `maker`."""
    if producer.pool == context.annotation.pool:
        return collection
    if isinstance(collection, FrameBase) and not is_repeatable(collection.expr):
        with context.on_behalf_of(producer).entered():
            collection = context.client.persist(collection.optimize())
    return pin(collection, producer)


def is_repeatable(expr: Expr) -> bool:
    """Say whether a frame can stay lazy across pools.

    A shuffle cannot: computed once for X and once for y, it may order the rows differently. Nor
    can a sort, which computes while it is optimized, in whatever pool does that.
    """
    simple = (Blockwise, IO, Concat, Partitions, Repartition, Pinned)
    return all(
        step.operand("is_repeatable")
        if isinstance(step, Detached)
        else isinstance(step, simple) and not isinstance(step, RepartitionSize)
        for step in expr.walk()
    )
