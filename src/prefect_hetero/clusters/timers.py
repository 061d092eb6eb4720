"""Slower timers for the Dask processes that we start. No I/O.

With Dask's own intervals, each idle worker and its nanny wake 200 times a second and use 5% of a
core. XGBoost's threads wait for each other, so all of them stall whenever one is preempted.
"""

from collections.abc import Mapping
from typing import Any

import dask

PROFILE_INTERVAL = "distributed.worker.profile.interval"

# Each setting's default in Dask, and ours.
INTERVALS = {
    "distributed.admin.tick.interval": ("20ms", "500ms"),
    PROFILE_INTERVAL: ("10ms", "100ms"),
    "distributed.worker.memory.monitor-interval": ("100ms", "250ms"),
}


def slower_timers(config: Mapping[str, Any], environment: Mapping[str, str]) -> dict[str, str]:
    """Return our intervals for those settings that the user has left alone.

    >>> tick = {"distributed": {"admin": {"tick": {"interval": "20ms"}}}}
    >>> slower_timers(tick, {})
    {'distributed.admin.tick.interval': '500ms'}
    >>> slower_timers(tick, {"DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL": "20ms"})
    {}
    >>> slower_timers({"distributed": {"admin": {"tick": {"interval": "5ms"}}}}, {})
    {}
    """
    given = dask.config.collect_env(
        {k: v for k, v in environment.items() if k.startswith("DASK_D")}
    )
    return {
        name: ours
        for name, (default, ours) in INTERVALS.items()
        if dask.config.get(name, None, dict(config)) == default
        and dask.config.get(name, None, given) is None
    }
