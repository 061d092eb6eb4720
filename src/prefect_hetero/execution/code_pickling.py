"""Pickles the flow's own code so that it can be loaded where its modules are not installed.

Functions and classes travel by value, with only what they refer to: no module's top level runs on
the cluster. A module that cannot travel so goes as source, and all pickles name it in its bundle.
"""

import functools
import logging
import pickle
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

from prefect_hetero.execution.code_bundles import Bundle, fetch

CachedFunction = type(functools.cache(len))

_lock = threading.RLock()


@dataclass(frozen=True)
class CodePlan:
    """How the flow's own modules travel.

    Attributes:
        modules: Those that are imported, by name.
        bundle: Those that go as source.
        whole: The packages in the bundle that are there for their own sake, not their modules'.
        needs: Pickling adds the packages that must be installed where the pickle is loaded.
    """

    modules: Mapping[str, ModuleType] = field(default_factory=dict)
    bundle: Bundle | None = None
    whole: frozenset[str] = frozenset()
    needs: set[str] = field(default_factory=set)


class Pickler(cloudpickle.Pickler):
    """With no plan, this is cloudpickle's."""

    def __init__(self, file: Any, plan: CodePlan | None = None, **options: Any) -> None:
        super().__init__(file, **{"protocol": pickle.HIGHEST_PROTOCOL} | options)
        self._plan = plan

    def dump(self, obj: Any) -> None:
        with _by_value(self._plan.modules if self._plan else {}):
            super().dump(obj)

    def reducer_override(self, obj: Any) -> Any:
        if self._plan is not None:
            if isinstance(obj, FunctionType | type | CachedFunction):
                return self._definition(obj, self._plan)
            if isinstance(obj, ModuleType):
                return self._module(obj, self._plan)
            if type(obj) is logging.Logger and obj.level and not obj.name.startswith("prefect"):
                # Its module does not run there, and with it the call that set its level.
                return _logger, (obj.name, obj.level)
        return super().reducer_override(obj)

    def _definition(self, obj: Any, plan: CodePlan) -> Any:
        module_name, bundle = getattr(obj, "__module__", None) or "", plan.bundle
        module = plan.modules.get(module_name)
        if module and bundle and module_name in bundle.files and (path := _path_to(obj, module)):
            return fetch, (f"{bundle.name}.{module_name}", path)
        if module and isinstance(obj, CachedFunction):
            raise pickle.PicklingError(f"{obj!r} can only be pickled by its name")
        reduced = super().reducer_override(obj)
        if reduced is NotImplemented:
            plan.needs.add(module_name.partition(".")[0])
        elif bundle and isinstance(obj, FunctionType):
            owner, namespace = obj.__globals__.get("__name__"), reduced[1][1]
            if owner == "__main__" or owner in plan.modules:
                package = obj.__globals__.get("__package__") or ""
                namespace["__package__"] = f"{bundle.name}.{package}".rstrip(".")
        return reduced

    def _module(self, module: ModuleType, plan: CodePlan) -> Any:
        name, bundle = module.__name__, plan.bundle
        if name not in plan.modules:
            if name in sys.modules:
                plan.needs.add(name.partition(".")[0])
            return NotImplemented
        # A package's attributes include modules that the bundle may lack.
        is_plain = not hasattr(module, "__path__") or name in plan.whole
        if bundle and name in bundle.files and is_plain:
            return import_module, (f"{bundle.name}.{name}",)
        # As its content comes second, modules may refer to each other.
        content = {key: value for key, value in vars(module).items() if key not in _LEFT_BEHIND}
        return _empty_module, (name,), content


_LEFT_BEHIND = ("__builtins__", "__spec__", "__loader__", "__path__")


def _empty_module(name: str) -> ModuleType:
    return ModuleType(name)


class _LevelledLogger(logging.Logger):
    """Keeps its level when Dask passes it on to another worker."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _logger, (self.name, self.level)


def _logger(name: str, level: int) -> logging.Logger:
    logger = logging.getLogger(name)
    logger.setLevel(level)
    if type(logger) is logging.Logger:
        logger.__class__ = _LevelledLogger
    return logger


def _path_to(obj: Any, module: ModuleType) -> list[str] | None:
    """Return the attributes that lead from a module to a definition, through any decorators."""
    path: list[str] = obj.__qualname__.split(".")
    found: Any = module
    for name in path:
        found = getattr(found, name, None)
    while found is not obj:
        step = "fn" if hasattr(found, "fn") else "__wrapped__"
        if (found := getattr(found, step, None)) is None or len(path) > 20:
            return None
        path.append(step)
    return path


@contextmanager
def _by_value(modules: Mapping[str, ModuleType]) -> Iterator[None]:
    """Have cloudpickle write out these modules' code rather than their names."""
    if not modules:
        yield
        return
    with _lock:
        registered = cloudpickle.list_registry_pickle_by_value()
        ours = [m for name, m in modules.items() if name in sys.modules and name not in registered]
        for module in ours:
            cloudpickle.register_pickle_by_value(module)
        try:
            yield
        finally:
            for module in ours:
                cloudpickle.unregister_pickle_by_value(module)
