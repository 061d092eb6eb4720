"""Which columns of a frame say where its rows were stored, and so are no features.

Persisting a frame cuts it off from its read. So Dask's private `__dask_postpersist__` is wrapped,
to carry these names over. For frames that have none, it changes nothing.
"""

import functools
from collections.abc import Callable
from typing import Any

from prefect_hetero._compat.verify import private_imports, require

with private_imports():
    from dask.dataframe.dask_expr import new_collection
    from dask.dataframe.dask_expr._collection import FrameBase
    from dask.dataframe.dask_expr._expr import Expr, Fused
    from dask.dataframe.dask_expr.io import FromGraph

require(
    "dask.dataframe.dask_expr._collection:FrameBase.__dask_postpersist__",
    "dask.base:persist.__dask_postpersist__",
    "distributed:Client.persist.__dask_postpersist__",
)


class Persisted(FromGraph):
    """A persisted frame that remembers its bookkeeping columns."""

    _parameters = [*FromGraph._parameters, "bookkeeping_names"]  # noqa: RUF012


def bookkeeping_columns(frame: Any) -> set[str]:
    """Return the partition keys, saved indexes and file name column of the reads behind a frame."""
    if not isinstance(frame, FrameBase):
        return set()
    return _names(frame.expr) & set(frame.expr.columns)


def _names(expr: Expr) -> set[str]:
    names: set[str] = set()
    for step in expr.walk():
        for inner in step.exprs if isinstance(step, Fused) else [step]:
            if "bookkeeping_names" in inner._parameters:
                names.update(inner.operand("bookkeeping_names"))
    return names


def _rebuild(
    graph: Any, names: list[str], rebuild: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    frame = rebuild(graph, *args, **kwargs)
    if type(frame.expr) is not FromGraph:
        return frame
    return new_collection(Persisted(*frame.expr.operands, names))


def _remember_on_persist() -> None:
    plain = FrameBase.__dask_postpersist__

    @functools.wraps(plain)
    def postpersist(frame: FrameBase) -> Any:
        rebuild, args = plain(frame)
        names = sorted(_names(frame.expr))
        return (_rebuild, (names, rebuild, *args)) if names else (rebuild, args)

    FrameBase.__dask_postpersist__ = postpersist  # type: ignore[method-assign]


# Every process that holds a read, or a frame persisted from one, has imported this module.
_remember_on_persist()
