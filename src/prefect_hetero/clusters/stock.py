"""Opens a cluster from the arguments of `DaskTaskRunner`, as that class would."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from distributed import LocalCluster, SpecCluster
from prefect.utilities.asyncutils import run_coro_as_sync
from prefect_dask import DaskTaskRunner

from prefect_hetero.clusters.base import ClusterSettings, Target
from prefect_hetero.clusters.quiet import quiet_dask

# Cloud machines take minutes to start, and these arguments have no way to say so.
_LAUNCH_SECONDS = 900


@contextmanager
def open_as_dask_would(
    runner: DaskTaskRunner, live: Any | None
) -> Iterator[tuple[ClusterSettings, Target]]:
    """Use the live cluster, or the address, or else make a cluster and close it afterwards."""
    if runner.address:
        yield ClusterSettings(), Target(runner.address)
        return
    ours, adapts = live is None, bool(runner.adapt_kwargs)
    with ExitStack() as stack:
        stack.enter_context(quiet_dask())
        make: Any = runner.resolved_cluster_class or LocalCluster
        cluster: Any = stack.enter_context(make(**runner.cluster_kwargs)) if ours else live
        if adapts and inspect.iscoroutine(adapting := cluster.adapt(**runner.adapt_kwargs)):
            run_coro_as_sync(adapting)
        local = isinstance(cluster, LocalCluster)
        if not local and (ours or adapts):
            yield ClusterSettings(wait_seconds=_LAUNCH_SECONDS), Target(cluster)
            return
        planned = len(cluster.worker_spec) if isinstance(cluster, SpecCluster) and not adapts else 0
        target = Target(cluster, expect={"any": planned}, fixed=ours and planned > 0, local=ours)
        yield ClusterSettings(), target
