"""Scaling a pool manually."""

from numbers import Integral
from typing import Literal

from prefect_hetero.clusters.adaptive.requests import set_size
from prefect_hetero.errors import HeteroError
from prefect_hetero.execution.session import flow_context


def scale(pool: Literal["cpu", "gpu"], n: int | None) -> None:
    """Inside a flow, give a pool `n` workers, and return once it has exactly that many.

    The pool keeps that size until the run ends, or until `n=None` lets it follow its demand again.
    `n` may be below the pool's minimum, but not above its maximum. On EC2 it counts instances.

    Raises:
        ScalingError: The cluster cannot scale, `n` is above the maximum, or the pool did not reach
            that size in time. The first two are raised at once.
    """
    if pool not in ("cpu", "gpu"):
        raise HeteroError(f"The pool to scale must be 'cpu' or 'gpu', not {pool!r}.")
    if n is not None and (isinstance(n, bool) or not isinstance(n, Integral) or n < 0):
        raise HeteroError(f"A pool's size must be a whole number, 0 or more, not {n!r}.")
    set_size(flow_context("scale"), pool, None if n is None else int(n))
