"""A dataframe expression that carries a placement annotation.

Dask's optimizer drops annotations from dataframes, so the placement has to be a step of the
expression. Expressions are not public API.
"""

from functools import cached_property
from typing import Any

from dask.typing import Key

from prefect_hetero._compat.cudf_expressions import Detached
from prefect_hetero._compat.handover import Handover, handover
from prefect_hetero._compat.verify import private_imports, require

with private_imports():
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

require(
    "dask.dataframe.dask_expr._expr:Expr._divisions",
    "dask.dataframe.dask_expr._expr:Expr._meta",
    "dask.dataframe.dask_expr._expr:Expr._name",
    "dask.dataframe.dask_expr._expr:Expr._parameters",
    "dask.dataframe.dask_expr._expr:Expr._simplify_up",
    "dask.dataframe.dask_expr._expr:Expr._task",
)


class Pinned(Expr):
    """A frame whose partitions are computed under an annotation. It lets column selection by."""

    _parameters = ["frame", "annotation"]  # noqa: RUF012

    @cached_property
    def _name(self) -> str:
        return f"handover-{self.deterministic_token}"

    @cached_property
    def _meta(self) -> Any:
        return self.frame._meta

    def _divisions(self) -> Any:
        return self.frame.divisions

    def _task(self, name: Key, index: int) -> Handover:
        return handover(name, (self.frame._name, index), self.operand("annotation"))

    def _simplify_up(self, parent: Expr, dependents: Any) -> Any:
        if isinstance(parent, Projection):
            return plain_column_projection(self, parent, dependents)
        if isinstance(parent, Index) and len(dependents[self._name]) <= 1:
            return Pinned(Index(self.frame), self.operand("annotation"))
        return None

    def rewrite(self, kind: str, rewritten: Any) -> Expr:
        # Tuning merges a read's partitions according to the columns selected, after which X and
        # y from one frame no longer line up.
        return self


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
