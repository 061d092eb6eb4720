"""Our reads as Dask dataframe expressions, which are not public API.

They hold all that is known of the files, so that a process with no access to them can still
unpickle and optimize the frame.
"""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from dask.dataframe.dask_expr import new_collection
from dask.dataframe.dask_expr._expr import (
    Expr,
    PartitionsFiltered,
    Projection,
    plain_column_projection,
)
from dask.dataframe.dask_expr.io import IO, BlockwiseIO
from dask.task_spec import Task
from dask.typing import Key

from prefect_hetero.data.conversion import empty_frame
from prefect_hetero.data.loading import Recipe, load
from prefect_hetero.data.partitions import Partition
from prefect_hetero.placement.annotation import PlacementAnnotation
from prefect_hetero._compat.handover import Handover, handover


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """One call of `read_data`.

    Attributes:
        labels: Where each partition has to be read, if its files are node-local.
        token: Unique, so that no read is given what another user or an earlier run computed.
    """

    recipe: Recipe
    partitions: tuple[Partition, ...]
    labels: tuple[PlacementAnnotation, ...] = ()
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    def __dask_tokenize__(self) -> str:
        return self.token

    def __repr__(self) -> str:
        return f"<{len(self.partitions)} partitions>"


class Read(PartitionsFiltered, BlockwiseIO):
    """Reads the columns and partitions that are used, and no others."""

    _parameters = ["plan", "columns", "bookkeeping_names", "_partitions"]  # noqa: RUF012
    _defaults = {"_partitions": None}  # noqa: RUF012
    _absorb_projections = True

    @cached_property
    def _name(self) -> str:
        return f"read_data-{self.deterministic_token}"

    @property
    def columns(self) -> list[str]:
        return list(self.operand("columns"))

    @cached_property
    def recipe(self) -> Recipe:
        recipe: Recipe = self.operand("plan").recipe.select(self.columns)
        return recipe

    @cached_property
    def _meta(self) -> Any:
        return empty_frame(self.recipe.columns)

    def _divisions(self) -> tuple[None, ...]:
        return (None,) * (len(self.operand("plan").partitions) + 1)

    def _filtered_task(self, name: Key, index: int) -> Task:
        partition = self.operand("plan").partitions[index]
        return Task(name, load, self.recipe, partition, _data_producer=True)


class AtHome(IO):
    """Has each partition of a read computed on the host that holds its files."""

    _parameters = ["frame", "plan"]  # noqa: RUF012

    @cached_property
    def _name(self) -> str:
        return f"shard-{self.deterministic_token}"

    @cached_property
    def _meta(self) -> Any:
        return self.frame._meta

    def _divisions(self) -> Any:
        return self.frame.divisions

    def _task(self, name: Key, index: int) -> Handover:
        return handover(name, (self.frame._name, index), self.operand("plan").labels[index])

    def _simplify_up(self, parent: Expr, dependents: Any) -> Any:
        if isinstance(parent, Projection):
            return plain_column_projection(self, parent, dependents)
        return None


def frame_of(plan: Plan) -> Any:
    """Return the lazy frame that a plan describes."""
    columns = plan.recipe.columns
    expr: Expr = Read(plan, [c.name for c in columns], [c.name for c in columns if c.bookkeeping])
    return new_collection(AtHome(expr, plan) if plan.labels else expr)


def without_pandas(frame: Any, names: Sequence[Any]) -> tuple[Any, int | None] | None:
    """If a frame is a read and no more, return one of these columns as `ArrowRows`.

    Its number of rows comes with it, unless filters leave that open.
    """
    expr = frame.expr
    while isinstance(expr, Projection | AtHome):
        expr = expr.frame
    if not isinstance(expr, Read) or expr.operand("_partitions") is not None:
        return None
    plan: Plan = expr.operand("plan")
    recipe = replace(plan.recipe.select(names), as_arrow=True)
    spans = (span for pieces in plan.partitions for piece in pieces for span in piece.spans)
    rows = None if recipe.options.filters else sum(span.rows for span in spans)
    return frame_of(Plan(recipe, plan.partitions, plan.labels)), rows
