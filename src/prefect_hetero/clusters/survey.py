"""What each process of a cluster has, and where they disagree."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from distributed import Client

from prefect_hetero.clusters import probe

Versions = Mapping[str, str | None]

# How many leading parts of a package's version must agree with the flow's for work to run.
_EVERYWHERE = {"python": 2, "prefect-hetero": 2, "dask": 2, "distributed": 2}
_ON_WORKERS = {"prefect": 2, "xgboost": 1, "pandas": 1, "numpy": 1, "pyarrow": 0, "cloudpickle": 1}
_ON_CARDS = ("dask-cuda", "cupy", "cudf")
PACKAGES = [*_EVERYWHERE, *_ON_WORKERS, *_ON_CARDS]


@dataclass(frozen=True)
class Mismatch:
    """A package in which some process differs from the flow's, fatally or not."""

    text: str
    fatal: bool


def ask_all(client: Client, function: str) -> tuple[Any, Any, dict[str, Any]]:
    """Call a function of `probe` here, on the scheduler and on each worker."""
    code = (
        f"(exec({inspect.getsource(probe)!r}, found := {{}}), found[{function!r}]({PACKAGES}))[1]"
    )
    here = getattr(probe, function)(PACKAGES)
    return here, client.run_on_scheduler(eval, code, {}), client.run(eval, code, {})


def mismatches(
    who: str, found: Versions, here: Versions, is_worker: bool, has_card: bool = False
) -> list[Mismatch]:
    """Compare one process's packages with the flow's."""
    differences = []
    for name, parts in (_EVERYWHERE | _ON_WORKERS if is_worker else _EVERYWHERE).items():
        theirs, ours = found.get(name), here.get(name)
        if ours and not theirs:
            differences.append(Mismatch(f"{who} lacks {name}. Install {name}=={ours} there.", True))
        elif ours and theirs and theirs != ours:
            fatal = theirs.split(".")[:parts] != ours.split(".")[:parts]
            remedy = "Install the same version." if fatal else "That usually works."
            text = f"{who} has {name} {theirs}, but the flow has {ours}. {remedy}"
            differences.append(Mismatch(text, fatal))
    if has_card and (missing := [name for name in _ON_CARDS if not found.get(name)]):
        text = f"{who} has a card, but lacks {', '.join(missing)}. Install the `gpu` extra there."
        differences.append(Mismatch(text, "cupy" in missing))
    return differences
