"""How the benchmarks time things, watch memory and print."""

import os
import platform
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil
from dask.system import CPU_COUNT

from prefect_hetero.clusters.gpus import visible_gpus


def why_unmeasured() -> str:
    """Return why this run's times and memory figures are meaningless, or "" if they are valid."""
    if any(gpu.name.startswith("Simulated") for gpu in visible_gpus()):
        return "not measured, as the GPUs are simulated"
    return "not measured at this size" if "BENCHMARKS_SMALL" in os.environ else ""


@dataclass
class Samples:
    """The times of one contender, and what each of its runs returned."""

    seconds: list[float] = field(default_factory=list)
    results: list[Any] = field(default_factory=list)

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    def __str__(self) -> str:
        spread = f"{min(self.seconds):.2f} to {max(self.seconds):.2f}"
        return why_unmeasured() or f"{self.median:.2f} s ({spread})"


@dataclass(frozen=True)
class Timed:
    """What a contender returns if only a part of its run is to be timed."""

    result: Any
    seconds: float


def timed(run: Callable[[], Any]) -> Timed:
    start = time.perf_counter()
    result = run()
    return result if isinstance(result, Timed) else Timed(result, time.perf_counter() - start)


def interleave(
    contenders: Mapping[str, Callable[[], Any]],
    repeats: int,
    between: Callable[[], object] = lambda: None,
) -> dict[str, Samples]:
    """Run the contenders in turns, so that background load affects them all equally."""
    found = {name: Samples() for name in contenders}
    for _ in range(repeats):
        for name, run in contenders.items():
            between()
            sample = timed(run)
            found[name].results.append(sample.result)
            found[name].seconds.append(sample.seconds)
            took = why_unmeasured() or f"{sample.seconds:.2f} s"
            print(f"  {name}: {took}", file=sys.stderr, flush=True)
    return found


def hardware() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    gpus = ", ".join(gpu.name for gpu in visible_gpus()) or "no GPU"
    packages = ", ".join(f"{name} {version(name)}" for name in ("prefect", "dask", "xgboost"))
    return (
        f"{CPU_COUNT} cores of {names[0] if names else platform.machine()}, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, {gpus}; "
        f"Python {platform.python_version()}, {packages}"
    )


@contextmanager
def memory_growth(pid: int | None = None) -> Iterator[list[float]]:
    """Record the peak growth of a process's memory in MB. By default it is this process."""
    process, done = psutil.Process(pid), threading.Event()
    before, peak = process.memory_info().rss, [0.0]

    def watch() -> None:
        while not done.wait(0.01):
            peak[0] = max(peak[0], (process.memory_info().rss - before) / 1e6)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield peak
    finally:
        done.set()
        watcher.join()


class Targets:
    """Prints each figure beside its target, and remembers whether any was missed."""

    def __init__(self) -> None:
        self.missed = False

    def at_most(self, what: str, figure: float, limit: float) -> None:
        self._note(what, figure, f"at most {limit:g}", figure <= limit)

    def at_least(self, what: str, figure: float, limit: float) -> None:
        self._note(what, figure, f"at least {limit:g}", figure >= limit)

    def _note(self, what: str, figure: float, target: str, met: bool) -> None:
        self.missed |= not met
        print(f"{what}: {figure:.2f} (target: {target}){'' if met else '  MISSED'}", flush=True)
