"""Pools of workers, described by Dask resources. No I/O."""

import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

Resources = Mapping[str, float]

GPU = "GPU"
# We give each worker marker resources. Asking for none of a marker selects the workers that have
# it, and never waits for it.
MARKER_PREFIX = "hetero-"
CPU_MARKER = f"{MARKER_PREFIX}cpu"
GPU_MARKER = f"{MARKER_PREFIX}gpu"
SITE_PREFIX = f"{MARKER_PREFIX}site-"
CPU_POOL: Resources = {CPU_MARKER: 0}
GPU_POOL: Resources = {GPU_MARKER: 0}

_MOST_WORKERS_LISTED = 8


@dataclass(frozen=True)
class WorkerInfo:
    """What the scheduler knows of one worker."""

    address: str
    name: str
    threads: int
    memory_limit: int
    resources: Resources

    @property
    def pool(self) -> str:
        return "gpu" if self.resources.get(GPU) else "cpu"

    @property
    def site(self) -> Resources:
        """The pool of workers that share this one's host and working folder, across restarts."""
        return {name: 0 for name in self.resources if name.startswith(SITE_PREFIX)}


def fits(need: Resources, offer: Resources) -> bool:
    """Say whether a worker that offers these resources can meet the need.

    >>> fits({"GPU": 0}, {"GPU": 1}), fits({"GPU": 0}, {})
    (True, False)
    """
    return all(name in offer and offer[name] >= amount for name, amount in need.items())


def pool_of(need: Resources) -> Resources:
    """Return the pool for the Dask work that a task with this need starts.

    >>> pool_of({"GPU": 1, "SSD": 2})
    {'hetero-gpu': 0, 'SSD': 0}
    """
    return {GPU_MARKER if name == GPU else name: 0 for name in need}


def show_resources(resources: Resources) -> str:
    """Write resources as Dask's command line takes them, without our markers."""
    return " ".join(
        f"{name}={amount:g}"
        for name, amount in sorted(resources.items())
        if not name.startswith(MARKER_PREFIX)
    )


def show_need(need: Resources) -> str:
    """Name the kind of worker that meets a need.

    >>> show_need({"GPU": 2}), show_need(CPU_POOL), show_need({"SSD": 0})
    ('a GPU worker with GPU=2', 'a CPU worker', 'a worker with SSD=1')
    """
    kind = "GPU " if GPU in need or GPU_MARKER in need else "CPU " if CPU_MARKER in need else ""
    amounts = show_resources(_to_declare(need))
    return f"a {kind}worker" + (f" with {amounts}" if amounts else "")


def count_pools(workers: Iterable[WorkerInfo]) -> str:
    """Sum up a cluster, as in "3 CPU workers and 1 GPU worker"."""
    pools = [worker.pool for worker in workers]
    counts = {pool: pools.count(pool) for pool in ("cpu", "gpu")}
    return " and ".join(f"{n} {pool.upper()} worker{'s' * (n != 1)}" for pool, n in counts.items())


def start_command(need: Resources, scheduler: str) -> str:
    """Return the command that starts a worker which meets the need.

    >>> start_command({"GPU": 1}, "tcp://head:8786")
    'dask cuda worker tcp://head:8786 --resources GPU=1'
    """
    declared = _to_declare(need)
    words = ["dask", *["cuda"] * (GPU in declared), "worker", scheduler]
    return shlex.join(words + (["--resources", show_resources(declared)] if declared else []))


def explain_no_worker(
    what: str, need: Resources, workers: Sequence[WorkerInfo], scheduler: str, waited: float
) -> str:
    """Give the need, the workers found and the remedy for work that no worker can take."""
    offers = [
        f"{worker.name} ({show_resources(worker.resources) or 'no resources'})"
        for worker in workers[:_MOST_WORKERS_LISTED]
    ] + ["..."] * (len(workers) > _MOST_WORKERS_LISTED)
    found = f"{count_pools(workers)}: {', '.join(offers)}" if workers else "no workers"
    delay = f"none joined within {waited:g} s" if waited else "this cluster cannot grow"
    if any(name.startswith(SITE_PREFIX) for name in need):
        return (
            f"{what} needs a worker on the host that holds it, and {delay}. Found {found}. "
            f"On that host, in the same folder, run `{start_command(need, scheduler)}`."
        )
    return (
        f"{what} needs {show_need(need)}, and {delay}. Found {found}. "
        f"Start one with `{start_command(need, scheduler)}`, or change the task's tags"
        + ("." if waited else " or the cluster's Block.")
    )


def _to_declare(need: Resources) -> Resources:
    named = {GPU if name == GPU_MARKER else name: amount or 1 for name, amount in need.items()}
    return {name: amount for name, amount in named.items() if not name.startswith(MARKER_PREFIX)}
