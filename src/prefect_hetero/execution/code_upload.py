"""Finds a flow's own modules, and uploads the code that its tasks refer to."""

import functools
import io
import pickle
import re
import sys
import sysconfig
import threading
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import cloudpickle
from distributed import Client
from prefect.context import FlowRunContext

from prefect_hetero._compat.dask_client import current_client
from prefect_hetero.clusters.versions import run_on_workers
from prefect_hetero.diagnostics.waits import WorkerSilent, register_on_workers
from prefect_hetero.execution import code_bundles
from prefect_hetero.execution.code_pickling import CachedFunction, CodePlan, Pickler
from prefect_hetero.execution.import_graph import ImportGraph
from prefect_hetero.placement.context import PlacementContext
from prefect_hetero.placement.pools import Resources

T = TypeVar("T")

_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()
_NEVER_OWN = {*sys.stdlib_module_names, "__main__", "__mp_main__", "prefect_hetero"}
# A worker that lacks one of these has been named when the run began.
_EVERYWHERE = {
    *_NEVER_OWN,
    *("", "cloudpickle", "dask", "distributed", "fsspec", "numpy", "pandas", "prefect"),
    *("prefect_dask", "pyarrow", "pydantic", "pydantic_core", "typing_extensions", "xgboost"),
}
_UNPICKLABLE = (
    CachedFunction,
    type(threading.Lock()),
    type(threading.RLock()),
    threading.local,
    threading.Condition,
    threading.Event,
    threading.Semaphore,
)

_projects: weakref.WeakKeyDictionary[Client, "weakref.ref[ProjectCode]"] = (
    weakref.WeakKeyDictionary()
)


class ProjectCode:
    """The code of one run: the modules under its working folder, its flow's and its tasks'.

    Args:
        shared_path: The folders from which workers can import what this process can.
    """

    def __init__(self, context: PlacementContext, shared_path: tuple[str, ...]) -> None:
        self.context, self._shared_path = context, shared_path
        self._roots = {Path(context.folder).resolve()}
        self._entries: set[str] = set()
        self._flows: set[str] = set()
        self._unpicklable: frozenset[str] = frozenset()
        self._plan = CodePlan()
        self._planned_for: list[int] = []
        self._specs: list[object] = []
        self._sent: set[str] = set()
        self._lacks: dict[tuple[str, ...], dict[str, list[str]]] = {}
        self._lock = threading.RLock()
        if context.flow_client:
            _projects[context.flow_client] = weakref.ref(self)

    def plan(self, function: Callable[..., Any] | None = None) -> CodePlan | None:
        """Say how the code of the current flow and of this task is to be pickled."""
        if self.context.lineage:
            # Inside a task, all of the project's code has arrived in a form that can go on.
            return None
        run = FlowRunContext.get()
        flows = {_module_of(run.flow.fn)} if run and run.flow else set()
        with self._lock:
            if new := {*flows, _module_of(function)} - self._entries:
                self._entries |= new
                self._flows |= flows
                self._roots.update(filter(None, map(_root_of, new)))
            if self._planned_for != self._imports():
                self._adopt(self._make_plan(self._unpicklable))
            return self._plan

    def pack(
        self, function: Callable[..., Any] | None, needs: set[str], dump: Callable[[Any], T]
    ) -> T:
        """Call `dump` with a plan that works, and add the packages that it needs to `needs`."""
        if (plan := self.plan(function)) is None:
            return dump(None)
        try:
            return dump(replace(plan, needs=needs))
        except Exception:
            unpicklable = {
                name for name, module in plan.modules.items() if _holds_unpicklable(module)
            }
            if unpicklable <= self._unpicklable:
                raise
        with self._lock:
            plan = self._make_plan(self._unpicklable | unpicklable)
            packed = dump(replace(plan, needs=needs))
            self._unpicklable |= unpicklable
            self._adopt(plan)
        return packed

    def refusal(self, what: str, needs: set[str], pool: Resources) -> str | None:
        """Name the workers of a pool that lack one of these packages."""
        needs = {name for name in needs - _EVERYWHERE if not name.startswith(code_bundles.PREFIX)}
        if self._shared_path or not needs:
            return None
        known = self._lacks.setdefault(tuple(sorted(pool)), {})
        if new := sorted(needs - known.keys()):
            names = {worker.address: worker.name for worker in self.context.workers(pool)}
            found = run_on_workers(
                self.context.client, code_bundles.lacking, new, workers=list(names)
            )
            for package in new:
                known[package] = [names[at] for at, lacks in found.items() if package in lacks]
        if missing := sorted(package for package in needs if known[package]):
            workers = sorted({name for package in missing for name in known[package]})
            return (
                f"{what} needs {', '.join(missing)}, which {', '.join(workers[:8])} cannot import. "
                "Install it on those workers. Only modules under the flow's own folder are sent "
                "along with a task."
            )
        return None

    def _make_plan(self, unpicklable: frozenset[str]) -> CodePlan:
        """Send as source what a function imports when it runs, and what cannot go by value."""
        files = {
            name: file
            for name, module in sys.modules.copy().items()
            if (file := _file_of(name, module)) and self._is_own(name, file)
        }
        modules = {name: module for name in files if (module := sys.modules.get(name))}
        script = _file_of("__main__", sys.modules.get("__main__"))
        graph = ImportGraph(self._is_own, files | ({"__main__": script} if script else {}))
        reached = graph.reached_from(self._entries)
        late = {name for each in reached for name in graph.imports_of(each).late}
        # The flow's own module is left for as long as can be: importing it may do anything.
        candidates = (reached.keys() & modules.keys()) - self._flows
        unpicklable |= {name for name in candidates if _holds(modules[name], _UNPICKLABLE)}
        wanted = graph.reached_from((late | unpicklable) - {"__main__"})
        wanted.pop("__main__", None)
        contents = {
            name: (str(file), file.read_bytes() if file.is_file() else b"")
            for name, file in wanted.items()
        }
        return CodePlan(modules, code_bundles.Bundle(contents) if contents else None, unpicklable)

    def _adopt(self, plan: CodePlan) -> None:
        if (bundle := plan.bundle) and bundle.name not in self._sent:
            plugin = code_bundles.BundleOnScheduler(bundle, self.context.annotation.run)
            self.context.client.register_plugin(plugin)
            # A frozen worker fails the run only if it gets some of its work.
            with suppress(WorkerSilent):
                register_on_workers(self.context, code_bundles.BundleOnWorker(bundle), plugin.name)
            self._sent.add(bundle.name)
        # Kept alive, so that no later one has the same id.
        self._specs = [module.__spec__ for module in plan.modules.values()]
        self._plan = plan
        self._planned_for = self._imports()

    def _imports(self) -> list[int]:
        """Return something that changes when modules are imported, replaced or reloaded."""
        entries = (sys.modules.get(name) for name in self._entries)
        specs = (getattr(sys.modules.get(name), "__spec__", None) for name in self._plan.modules)
        return [len(sys.modules), *map(id, entries), *map(id, specs)]

    def _is_own(self, name: str, file: Path) -> bool:
        top = name.partition(".")[0]
        if top in _NEVER_OWN or top.startswith(code_bundles.PREFIX) or file.suffix != ".py":
            return False
        file = file.resolve()
        return (
            not _is_installed(str(file))
            and not file.is_relative_to(_STANDARD_LIBRARY)
            and any(map(file.is_relative_to, self._roots))
            and not _is_found(top, file, self._shared_path)
        )


def share_project(flow_client: Client, other: Client) -> None:
    """Have the graphs of another client of the flow's process carry the run's code too."""
    _projects[other] = _projects[flow_client]


def _module_of(function: Callable[..., Any] | None) -> str:
    return getattr(function, "__module__", None) or ""


def _is_installed(file: str) -> bool:
    return "site-packages" in file or "dist-packages" in file


def _file_of(name: str, module: object) -> Path | None:
    """Return the file of an imported module, unless it is plainly not a project's."""
    if type(module) is not ModuleType:
        return None
    about = vars(module)
    file = about.get("__file__")
    if file is None and getattr(about.get("__spec__"), "origin", "") is None:
        with suppress(KeyError, TypeError, StopIteration):
            file = f"{next(iter(about['__path__']))}/__init__.py"
    is_usable = isinstance(file, str) and not _is_installed(file) and about.get("__name__") == name
    return Path(file) if file and is_usable else None


def _root_of(name: str) -> Path | None:
    """Return the folder that a module was imported from, above its top-level package."""
    if name.startswith("prefect_hetero.") or not (file := _file_of(name, sys.modules.get(name))):
        return None
    above = file.resolve().parents
    return above[min(name.count(".") + (file.stem == "__init__"), len(above) - 1)]


def _is_found(top: str, file: Path, search_path: tuple[str, ...]) -> bool:
    spec = PathFinder.find_spec(top, list(search_path)) if search_path else None
    places = (spec.submodule_search_locations or [spec.origin or ""]) if spec else []
    return any(file.is_relative_to(Path(place).resolve()) for place in places if place)


def _holds(module: ModuleType, kinds: tuple[type, ...]) -> bool:
    return any(
        isinstance(value, kinds)
        and (not isinstance(value, CachedFunction) or value.__module__ == module.__name__)
        for value in _values(module)
    )


def _holds_unpicklable(module: ModuleType) -> bool:
    try:
        cloudpickle.dumps([value for value in _values(module) if not callable(value)])
    except Exception:
        return True
    return _holds(module, _UNPICKLABLE)


def _values(module: ModuleType) -> Iterable[Any]:
    """List a module's globals, and the attributes of the classes that it defines."""
    for name, value in list(vars(module).items()):
        if not name.startswith("__"):
            yield value
            if isinstance(value, type) and value.__module__ == module.__name__:
                inner = [getattr(each, "__func__", each) for each in vars(value).values()]
                yield from (each for each in inner if isinstance(each, _UNPICKLABLE))


def dumps_with_code(
    stock: Callable[..., bytes], value: Any, *, buffer_callback: Any = None, **options: Any
) -> bytes:
    """Pickle a graph that the flow itself computes. Dask would only name the flow's functions."""
    client = current_client.get()
    project = _projects[client]() if client and client in _projects else None
    is_on_loop = project and project.context.client.asynchronous
    if not project or is_on_loop or not (plan := project.plan()) or not plan.modules:
        return stock(value, buffer_callback=buffer_callback, **options)
    buffers: list[pickle.PickleBuffer] = []
    keep = buffer_callback and buffers.append

    def dump(plan: CodePlan) -> bytes:
        buffers.clear()
        Pickler(file := io.BytesIO(), plan, buffer_callback=keep).dump(value)
        return file.getvalue()

    pickled = stock(value, buffer_callback=keep, **options)
    if _mention_of(tuple(plan.modules)).search(pickled):
        pickled = project.pack(None, set(), dump)
    for buffer in buffers:
        buffer_callback(buffer)
    return pickled


@functools.lru_cache(maxsize=4)
def _mention_of(modules: tuple[str, ...]) -> re.Pattern[bytes]:
    """Match a module's name as a pickle has it, after its length."""
    names = (name.encode()[:255] for name in modules)
    return re.compile(b"\x8c(?:%s)" % b"|".join(re.escape(bytes([len(n)]) + n) for n in names))
