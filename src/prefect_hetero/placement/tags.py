"""From a task's tags to the Dask resources that it needs. No I/O."""

import math
import re
from collections.abc import Iterable, Mapping

from prefect_hetero.errors import PlacementError
from prefect_hetero.placement.pools import CPU_MARKER, CPU_POOL, GPU, MARKER_PREFIX, Resources

TagResources = Mapping[str, Resources]

_PREFIX = "dask-resource"
_NAME = re.compile(r"[^\s=,]+")


def need_of(own: Iterable[str], ambient: Iterable[str], mapped: TagResources) -> Resources | None:
    """Return what a task needs, or None if no tag places it.

    The task's own placement tags, if it has any, replace those of `with prefect.tags(...)`.

    >>> need_of({"gpu", "nightly"}, {"cpu"}, {})
    {'GPU': 1}
    """
    return _read(own, mapped) or _read(ambient, mapped)


def check_resources(resources: Resources) -> None:
    """Raise ValueError unless these are resources that a task can hold."""
    for name, amount in resources.items():
        if not _NAME.fullmatch(name) or name.startswith(MARKER_PREFIX):
            raise ValueError(
                f"{name!r} cannot name a resource: use a word with no spaces, commas or '=', "
                f"that does not begin with {MARKER_PREFIX!r}"
            )
        if not (math.isfinite(amount) and amount > 0):
            raise ValueError(f"the amount of {name} must be above zero, not {amount:g}")


def _read(tags: Iterable[str], mapped: TagResources) -> Resources | None:
    asks = {tag: ask for tag in sorted(tags) if (ask := _ask(tag, mapped)) is not None}
    need: dict[str, float] = {}
    asked_by: dict[str, str] = {}
    # `gpu` goes first, as it is only a default amount that another tag may refine.
    for tag in sorted(asks, key=lambda tag: tag != "gpu"):
        for name, amount in asks[tag].items():
            if need.get(name, amount) != amount and asked_by[name] != "gpu":
                raise PlacementError(
                    f"The tags {asked_by[name]!r} and {tag!r} ask for different amounts of "
                    f"{name}. Keep one of them."
                )
            need[name], asked_by[name] = amount, tag
    if GPU in need and CPU_MARKER in need:
        raise PlacementError(
            f"The tags {asked_by[CPU_MARKER]!r} and {asked_by[GPU]!r} contradict each other: "
            "a task runs on a CPU worker or on a GPU worker. Keep one of them."
        )
    return need or None


def _ask(tag: str, mapped: TagResources) -> Resources | None:
    if tag in mapped:
        return mapped[tag] or CPU_POOL
    if tag == "cpu":
        return CPU_POOL
    if tag == "gpu":
        return {GPU: 1}
    if tag != _PREFIX and not tag.startswith((f"{_PREFIX}:", f"{_PREFIX}=", f"{_PREFIX}s:")):
        return None
    name, _, text = tag.removeprefix(f"{_PREFIX}:").partition("=")
    try:
        if not tag.startswith(f"{_PREFIX}:") or not re.fullmatch(r"[-+.\deE]+", text):
            raise ValueError("it needs a name and a number")
        ask = {name: float(text)}
        check_resources(ask)
    except ValueError as error:
        raise PlacementError(
            f"The tag {tag!r} is malformed: {error}. Write it as '{_PREFIX}:KEY=VALUE', "
            f"for example '{_PREFIX}:MEMORY=16e9'."
        ) from None
    return ask
