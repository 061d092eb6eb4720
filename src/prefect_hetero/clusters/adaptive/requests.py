"""What a flow or a task may ask of the pools."""

import pickle
import time
from collections.abc import Callable
from typing import Any

from prefect_hetero.clusters.adaptive.plugin import SCALING, PoolState, Sizer
from prefect_hetero.clusters.adaptive.policy import Limits
from prefect_hetero.diagnostics.progress import warn
from prefect_hetero.errors import ScalingError
from prefect_hetero.placement.context import PlacementContext
from prefect_hetero.placement.scheduler import PlacementPlugin

_POLL_SECONDS = 0.2
# wait_seconds may be set very low, to refuse tasks quickly. Processes still need time to start.
_LEAST_PATIENCE = 60
# Collective work would rather start on part of a pool than keep that part idle for longer.
_STRAGGLER_SECONDS = 90


def set_size(context: PlacementContext, pool: str, size: int | None) -> None:
    """Hold a pool at a size, and wait until it has it."""
    if not growing_pools(context):
        raise ScalingError(
            "This cluster's pools cannot be scaled, as its workers are started by somebody else. "
            "Use a local, Kubernetes or EC2 cluster Block, or `prefect-hetero cluster up`."
        )
    state: PoolState = _call(context, Sizer.state, pool)
    if size is not None and size > state.limits.maximum:
        raise ScalingError(
            f"The {pool.upper()} pool cannot be scaled to {size}, as its maximum is "
            f"{state.limits.maximum}. Raise max_{pool}_workers in the cluster's Block."
        )
    before = state.by_hand
    _call(context, Sizer.pin, context.annotation.run, pool, size)
    patience = max(context.ask(PlacementPlugin.patience), _LEAST_PATIENCE)
    deadline = time.monotonic() + patience
    while size is not None and not state.by_hand == state.units == state.ready == size:
        if time.monotonic() >= deadline:
            _call(context, Sizer.pin, context.annotation.run, pool, before)
            raise ScalingError(
                f"The {pool.upper()} pool was to be scaled to {size}, but has {state.ready} after "
                f"{patience:g} s. {state.obstacle or 'Raise wait_seconds.'}"
            )
        _pause(context)
        state = _call(context, Sizer.state, pool)


def limits_of(context: PlacementContext, pool: str) -> Limits | None:
    """Return how far a pool can be scaled, or None if the cluster cannot scale."""
    return _call(context, Sizer.state, pool).limits if growing_pools(context) else None


def fill_pool(context: PlacementContext) -> None:
    """Before collective work, let the task's pool grow to its maximum, if it can."""
    if not any(growing_pools(context).values()):
        return
    deadline = time.monotonic() + context.ask(PlacementPlugin.patience)
    while True:
        states = _call(
            context, Sizer.wish_for_all, context.annotation.task, context.annotation.pool
        )
        short = [s for s in states if s.by_hand is None and s.ready < s.limits.maximum]
        if not (short := [s for s in short if s.limits.minimum < s.limits.maximum]):
            return
        state: PoolState = short[0]
        if state.ready:
            deadline = min(deadline, time.monotonic() + _STRAGGLER_SECONDS)
        if time.monotonic() >= deadline:
            if state.ready:
                size = f"{state.ready} of its {state.limits.maximum}"
                warn(f"The pool has only {size} workers, and goes on with them. {state.obstacle}")
            return
        _pause(context)


def growing_pools(context: PlacementContext) -> dict[str, bool]:
    """Say of each pool whether it grows on demand. Nothing is said if the cluster cannot scale."""
    return dict(context.client.get_metadata(SCALING, default={}))


def _call(context: PlacementContext, method: Callable[..., Any], *arguments: Any) -> Any:
    client = context.client
    call = pickle.dumps((method.__name__, arguments))
    return pickle.loads(client.sync(getattr(client.scheduler, SCALING), call=call))


def _pause(context: PlacementContext) -> None:
    context.cancelled.wait(_POLL_SECONDS)
    context.check_cancelled()
