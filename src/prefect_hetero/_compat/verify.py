"""Checks that the private names we use still exist, and that our patches still take effect.

A failure names the installed and the supported versions, so that an upgrade of a dependency never
changes placement silently.
"""

import inspect
import pkgutil
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from importlib import metadata
from types import CodeType

from prefect_hetero.errors import HeteroError

_PACKAGES = ("dask", "distributed", "prefect", "prefect-dask", "xgboost")

# All that `require` has confirmed in this process.
required: set[str] = set()

_reached: ContextVar[set[str] | None] = ContextVar("hetero_probe", default=None)


def unsupported(problem: str) -> HeteroError:
    """Return the error for a dependency that no longer works as we expect."""
    ranges = {}
    for requirement in metadata.requires("prefect-hetero") or ():
        if found := re.fullmatch(r"([\w-]+)(?:\[.*\])?([^;]*)", requirement):
            ranges[found[1]] = found[2]
    installed = []
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            installed.append(f"{name} {metadata.version(name)}")
    supported = " ".join(f"'{name}{ranges.get(name, '')}'" for name in _PACKAGES)
    return HeteroError(
        f"prefect-hetero does not work with the installed versions: {problem}. Found "
        f"{', '.join(installed)}. Install supported ones with `pip install {supported}`."
    )


@contextmanager
def private_imports() -> Iterator[None]:
    """Explain an import of a private name that fails."""
    try:
        yield
    except ImportError as error:
        raise unsupported(str(error)) from error


def require(*names: str) -> None:
    """Confirm each "module:Owner.name".

    The name must be an attribute of its owner, or else the owner's code must refer to it. That
    covers instance attributes and arguments, and the callers that a patch depends on.

    >>> require("queue:Queue._put", "queue:Queue.unfinished_tasks", "queue:Queue.put._put")
    """
    for name in names:
        owner, attribute = re.split(r"[:.](?=\w+$)", name)
        try:
            found = pkgutil.resolve_name(owner)
        except (ImportError, AttributeError) as error:
            raise unsupported(f"{owner} is gone") from error
        if not hasattr(found, attribute) and attribute not in _names_used_by(found):
            raise unsupported(f"{name} is gone")
        required.add(name)


def probing(patch: str) -> bool:
    """Say whether a patch was reached by `takes_effect`, and not by real work."""
    if (reached := _reached.get()) is not None:
        reached.add(patch)
    return reached is not None


@contextmanager
def takes_effect(patch: str, caller: str) -> Iterator[None]:
    """Raise unless the public call made in this context goes through a patch."""
    reached: set[str] = set()
    token = _reached.set(reached)
    try:
        yield
    except (AttributeError, LookupError, TypeError) as error:
        raise unsupported(f"{caller} no longer works with {patch} ({error!r})") from error
    finally:
        _reached.reset(token)
    if patch not in reached:
        raise unsupported(f"{caller} no longer goes through {patch}")


def _names_used_by(owner: object) -> set[str]:
    members = [owner]
    if isinstance(owner, type):
        members = [member for base in owner.__mro__ for member in vars(base).values()]
    functions = (getattr(member, "fget", member) for member in members)
    pending = [getattr(inspect.unwrap(each), "__code__", None) for each in functions]  # type: ignore[arg-type]
    names: set[str] = set()
    while pending:
        if isinstance(code := pending.pop(), CodeType):
            names.update(code.co_names, code.co_varnames)
            names.update(constant for constant in code.co_consts if isinstance(constant, str))
            pending += code.co_consts
    return names
