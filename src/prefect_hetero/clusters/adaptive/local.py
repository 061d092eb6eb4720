"""Scaling on this machine. A unit is one worker, and each has its own place in the plan."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace

from distributed import LocalCluster

from prefect_hetero.clusters.adaptive.policy import Limits
from prefect_hetero.clusters.adaptive.scaler import Scaler, Trouble
from prefect_hetero.clusters.local import LocalMixedCluster
from prefect_hetero.clusters.local_plan import Plan
from prefect_hetero.clusters.rpc import Line

Launch = Callable[[Plan], AbstractContextManager[object]]


def at_maximum(block: LocalMixedCluster) -> LocalMixedCluster:
    """Return the Block of the largest cluster that this one can become."""
    return block.model_copy(update={f"{p}_workers": block._most(p) for p in ("cpu", "gpu")})


def parts_of(plan: Plan, names: list[str]) -> list[tuple[list[str], Plan]]:
    """Return the plans that start just these workers, each with the names of its own."""
    cards = [index for index in range(len(plan.devices)) if f"gpu-{index}" in names]
    nannies = [nanny for nanny in plan.nannies if nanny["name"] in names]
    # dask-cuda numbers its workers from 0, so only the first cards can start together.
    together = len(cards) > 1 and cards == list(range(len(cards)))
    first = replace(plan, nannies=nannies, cuda_worker={}, devices=[])
    if together:
        first = replace(first, cuda_worker=plan.cuda_worker, devices=plan.devices[: len(cards)])
        return [(names, first)]
    parts = [([nanny["name"] for nanny in nannies], first)] if nannies else []
    for index in cards:
        worker = plan.cuda_worker | {"name": f"gpu-{index}"}
        alone = replace(plan, nannies=[], cuda_worker=worker, devices=[plan.devices[index]])
        parts.append(([f"gpu-{index}"], alone))
    return parts


class LocalUnits:
    """The workers of a plan that are running, and the launchers that run them."""

    def __init__(self, plan: Plan, launch: Launch) -> None:
        self._plan, self._launch = plan, launch
        self._launchers: dict[str, ExitStack] = {}

    def units(self) -> dict[str, str]:
        return {name: name.partition("-")[0] for name in self._launchers}

    def start(self, pool: str, count: int) -> None:
        places = (f"{pool}-{index}" for index in range(self._plan.counts[pool]))
        self.launch([name for name in places if name not in self._launchers][:count])

    def launch(self, names: list[str]) -> None:
        def start(own: list[str], part: Plan) -> None:
            launcher = ExitStack()
            launcher.enter_context(self._launch(part))
            self._launchers.update(dict.fromkeys(own, launcher))

        with ThreadPoolExecutor(max(len(names), 1)) as threads:
            for each in [threads.submit(start, *part) for part in parts_of(self._plan, names)]:
                each.result()

    def stop(self, unit: str) -> None:
        launcher = self._launchers.pop(unit)
        if launcher not in self._launchers.values():
            launcher.close()

    def trouble(self, unit: str) -> Trouble | None:
        return None

    def close(self) -> None:
        with ExitStack() as stack:
            for launcher in set(self._launchers.values()):
                stack.push(launcher)


def pool_limits(block: LocalMixedCluster, plan: Plan) -> dict[str, Limits]:
    limits = {}
    for pool, most in plan.counts.items():
        least, resources = getattr(block, f"{pool}_workers"), getattr(block, f"{pool}_resources")
        least = most if least is None else least
        limits[pool] = Limits.of(pool, least, most, resources, block.cpu_threads)
    return limits


@contextmanager
def local_pools(
    cluster: LocalCluster, block: LocalMixedCluster, plan: Plan, launch: Launch, seconds: float
) -> Iterator[None]:
    """Start each pool's minimum out of a plan for its maximum, and scale it from then on."""
    limits = pool_limits(block, plan)
    with ExitStack() as stack:
        # The scheduler of a Kubernetes or EC2 cluster has no workers here, and another owner.
        if any(plan.counts.values()):
            units = LocalUnits(plan, launch)
            stack.callback(units.close)
            units.launch([f"{p}-{i}" for p, each in limits.items() for i in range(each.minimum)])
            line = stack.enter_context(Line(cluster.scheduler_address, cluster.security))
            scaler = Scaler(line, units, limits, block.scale_down_seconds, seconds)
            scaler.fill()
            stack.enter_context(scaler.running())
        yield
