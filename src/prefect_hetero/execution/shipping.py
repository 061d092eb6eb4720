"""Sends the flow's own modules along with its tasks, so that workers need not have them.

They travel by value with each task and are never imported on a worker. So every run uses its own
current code, whatever earlier runs, or other projects with the same package names, have sent.
"""

import functools
import sys
import sysconfig
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType

import cloudpickle

_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()
_lock = threading.RLock()


def own_modules(roots: Iterable[str], shared_path: tuple[str, ...]) -> list[ModuleType]:
    """List the imported modules under `roots`, less those that workers find on `shared_path`."""
    names = _own_names(tuple(roots), shared_path, len(sys.modules))
    return [module for name in names if (module := sys.modules.get(name))]


def root_of(module_name: str) -> str | None:
    """Return the folder that a module was imported from, above its top-level package."""
    file = getattr(sys.modules.get(module_name), "__file__", None)
    if not file:
        return None
    path = Path(file).resolve()
    depth = module_name.count(".") + (path.stem == "__init__")
    return str(path.parents[min(depth, len(path.parents) - 1)])


@contextmanager
def by_value(modules: Iterable[ModuleType]) -> Iterator[None]:
    """Have cloudpickle write out these modules' code rather than their names."""
    with _lock:
        registered = cloudpickle.list_registry_pickle_by_value()
        ours = [module for module in modules if module.__name__ not in registered]
        for module in ours:
            cloudpickle.register_pickle_by_value(module)
        try:
            yield
        finally:
            for module in ours:
                cloudpickle.unregister_pickle_by_value(module)


@functools.lru_cache(maxsize=8)
def _own_names(roots: tuple[str, ...], shared_path: tuple[str, ...], _imported: int) -> list[str]:
    folders = [Path(root).resolve() for root in roots]
    names = []
    for name, module in sys.modules.copy().items():
        file = vars(module).get("__file__") if type(module) is ModuleType else None
        if not isinstance(file, str) or "-packages" in file or not file.endswith(".py"):
            continue
        top = name.partition(".")[0]
        if top in sys.stdlib_module_names or top in ("__main__", "prefect_hetero"):
            continue
        path = Path(file).resolve()
        if module.__name__ != name or path.is_relative_to(_STANDARD_LIBRARY):
            continue
        if any(map(path.is_relative_to, folders)) and not _is_found(top, path, shared_path):
            names.append(name)
    return names


def _is_found(top: str, file: Path, search_path: tuple[str, ...]) -> bool:
    spec = PathFinder.find_spec(top, list(search_path))
    places = (spec.submodule_search_locations or [spec.origin]) if spec else []
    return any(file.is_relative_to(Path(place).resolve()) for place in places if place)
