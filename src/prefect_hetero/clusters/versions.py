"""Compares the package versions of the flow, the scheduler and the workers."""

import asyncio
import functools
import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from distributed import Client

from prefect_hetero.clusters import probe
from prefect_hetero.clusters.rpc import SchedulerRPC
from prefect_hetero.errors import HeteroError

Versions = Mapping[str, str | None]

# How many leading parts of a package's version must agree with the flow's for work to run.
_EVERYWHERE = {"python": 2, "prefect-hetero": 2, "dask": 2, "distributed": 2}
_ON_WORKERS = {"prefect": 2, "xgboost": 1, "pandas": 1, "numpy": 1, "pyarrow": 0, "cloudpickle": 1}
_ON_GPU_WORKERS = ("dask-cuda", "cupy", "cudf")
_NEEDED = [*_EVERYWHERE, *_ON_WORKERS]
PACKAGES = [*_NEEDED, *_ON_GPU_WORKERS]

_ANSWER_SECONDS = 5
_MAX_SHOWN = 5


@dataclass(frozen=True)
class Mismatch:
    """A package in which some process differs from the flow's, fatally or not."""

    text: str
    fatal: bool


def probe_all(client: Client, function: str) -> tuple[Any, Any, dict[str, Any]]:
    """Call a function of `probe` here, on the scheduler and on each worker."""
    code = _probe_expression(function, PACKAGES)
    here = getattr(probe, function)(PACKAGES)
    return here, client.run_on_scheduler(eval, code, {}), run_on_workers(client, eval, code, {})


def run_on_workers(
    client: Client, function: Callable[..., Any], *args: Any, workers: list[str] | None = None
) -> dict[str, Any]:
    """Like `Client.run`, but a worker that is frozen or leaving is left out of the result."""

    async def ask(address: str, answers: dict[str, Any]) -> None:
        with suppress(OSError):
            call = client.run(function, *args, workers=[address], on_error="ignore")
            answers.update(await asyncio.wait_for(call, _ANSWER_SECONDS))

    async def ask_each() -> dict[str, Any]:
        answers: dict[str, Any] = {}
        addresses = await client.nthreads() if workers is None else workers
        await asyncio.gather(*(ask(address, answers) for address in addresses))
        return answers

    found: dict[str, Any] = client.sync(ask_each)
    return found


def check_cluster(client: Client) -> None:
    """Refuse a cluster on which a run cannot work, naming each process that is at fault."""
    code, here = _probe_expression("versions", _NEEDED), own_versions()
    problems = mismatches("The scheduler", client.run_on_scheduler(eval, code, {}), here, False)
    workers = run_on_workers(client, eval, code, {})
    if differing := {at: found for at, found in workers.items() if found != here}:
        known = client.scheduler_info(n_workers=-1)["workers"]
        for at, found in differing.items():
            who = f"The worker {known.get(at, {}).get('name', '')} ({at})"
            problems += mismatches(who, found, here, True)
    _raise_if_fatal(problems)


def check_scheduler(scheduler: SchedulerRPC) -> None:
    """Refuse a scheduler whose versions differ, before any worker is started for it."""
    found = scheduler.run(eval, _probe_expression("versions", _NEEDED), {})
    _raise_if_fatal(mismatches("The scheduler", found, own_versions(), False))


def check_this_worker(name: object, flow: Versions) -> None:
    """Make the same check on a worker, which may have joined after the run began."""
    _raise_if_fatal(mismatches(f"The worker {name}", own_versions(), flow, True))


@functools.cache
def own_versions() -> Versions:
    return probe.versions(_NEEDED)


def _raise_if_fatal(problems: list[Mismatch]) -> None:
    if fatal := [problem.text for problem in problems if problem.fatal]:
        shown = [*fatal[:_MAX_SHOWN], "`prefect-hetero doctor` lists all that differs."]
        raise HeteroError("\n".join(shown))


def _probe_expression(function: str, packages: list[str]) -> str:
    return (
        f"(exec({inspect.getsource(probe)!r}, found := {{}}), found[{function!r}]({packages}))[1]"
    )


def mismatches(
    who: str, found: Versions, here: Versions, is_worker: bool, has_gpu: bool = False
) -> list[Mismatch]:
    """Compare one process's packages with the flow's."""
    differences = []
    for name, parts in (_EVERYWHERE | _ON_WORKERS if is_worker else _EVERYWHERE).items():
        theirs, ours = found.get(name), here.get(name)
        if ours and not theirs:
            differences.append(Mismatch(f"{who} lacks {name}. Install {name}=={ours} there.", True))
        elif ours and theirs and theirs != ours and probe.UNKNOWN not in (ours, theirs):
            fatal = theirs.split(".")[:parts] != ours.split(".")[:parts]
            remedy = "Install the same version." if fatal else "That usually works."
            text = f"{who} has {name} {theirs}, but the flow has {ours}. {remedy}"
            differences.append(Mismatch(text, fatal))
    if has_gpu and (missing := [name for name in _ON_GPU_WORKERS if not found.get(name)]):
        text = f"{who} has a GPU, but lacks {', '.join(missing)}. Install the `gpu` extra there."
        differences.append(Mismatch(text, "cupy" in missing))
    return differences
