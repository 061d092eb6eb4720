"""A project's source files, importable on a cluster under a name that is theirs alone.

`tasks.util` becomes `_project_<digest>.tasks.util`. The digest is that of the files, so neither an
edit nor another project's `tasks` can be mistaken for it. The scheduler imports this module too.
"""

import functools
import hashlib
import os
import re
import socket
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder, SourceLoader
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, spec_from_loader
from types import ModuleType
from typing import Any

from distributed import Scheduler, SchedulerPlugin, Worker, WorkerPlugin

from prefect_hetero._compat.python_hooks import import_patch

PREFIX = "_project_"


def _this_process() -> tuple[str, int]:
    return socket.gethostname(), os.getpid()


@dataclass(frozen=True)
class Bundle:
    """Source files, each as its path on the flow's machine and its content, by module name."""

    files: Mapping[str, tuple[str, bytes]] = field(repr=False)
    origin: tuple[str, int] = field(default_factory=_this_process)

    @functools.cached_property
    def name(self) -> str:
        digest = hashlib.sha256(repr(sorted(self.files.items())).encode())
        return PREFIX + digest.hexdigest()[:12]


class BundleOnScheduler(SchedulerPlugin):
    """Keeps a bundle on the scheduler until its run ends."""

    def __init__(self, bundle: Bundle, run: str) -> None:
        # PlacementPlugin removes the worker plugins whose names end in that of a finished run.
        self.name, self._bundle, self._run = f"prefect-hetero{bundle.name}-{run}", bundle, run

    async def start(self, scheduler: Scheduler) -> None:
        self._stack = ExitStack()
        self._stack.enter_context(_importable(self._bundle))

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        if client == self._run:
            scheduler.remove_plugin(self.name)
            self._stack.close()


class BundleOnWorker(WorkerPlugin):
    """Keeps a bundle on a worker. It is registered under the name of the scheduler's plugin."""

    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle

    def setup(self, worker: Worker) -> None:
        self._stack = ExitStack()
        self._stack.enter_context(_importable(self._bundle))

    def teardown(self, worker: Worker) -> None:
        self._stack.close()


def fetch(module: str, attributes: Sequence[str]) -> Any:
    """Return what a pickle names in a bundle."""
    return functools.reduce(getattr, attributes, import_module(module))


def lacking(packages: Iterable[str]) -> list[str]:
    """Return those that this process could not import."""
    return [name for name in packages if name not in sys.modules and not find_spec(name)]


_bundles: dict[str, Bundle] = {}
_users: Counter[str] = Counter()
_lock = threading.Lock()


@contextmanager
def _importable(bundle: Bundle) -> Iterator[None]:
    """Let this process import a bundle. Runs of the same code share its modules."""
    if bundle.origin == _this_process():
        yield
        return
    with _lock:
        if not _users[bundle.name]:
            _forget_modules(bundle.name)
        _bundles[bundle.name] = bundle
        _users[bundle.name] += 1
    try:
        with _redirected_imports:
            yield
    finally:
        with _lock:
            _users[bundle.name] -= 1
            if not _users[bundle.name]:
                del _users[bundle.name], _bundles[bundle.name]
                _forget_modules(bundle.name)


def _forget_modules(top: str) -> None:
    for name in [name for name in sys.modules.copy() if name.partition(".")[0] == top]:
        sys.modules.pop(name, None)


def _redirect_imports(stock: Callable[..., ModuleType]) -> Callable[..., ModuleType]:
    """Have `import tasks` mean the bundle's, in that project's code alone.

    Such code is known by its `__package__`, which also stays with a function that is pickled by
    value, however often Dask passes it on.
    """

    @functools.wraps(stock)
    def redirected(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        package = globals.get("__package__") if type(globals) is dict and not level else None
        bundle = _bundles.get(package.partition(".")[0]) if type(package) is str else None
        if bundle is None or (top := name.partition(".")[0]) not in bundle.files:
            return stock(name, globals, locals, fromlist, level)
        module = stock(f"{bundle.name}.{name}", None, None, fromlist, 0)
        return module if fromlist else sys.modules[f"{bundle.name}.{top}"]

    return redirected


_redirected_imports = import_patch(_redirect_imports)


class _Finder(MetaPathFinder):
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if not name.startswith(PREFIX):
            return None
        top, _, inner = name.partition(".")
        if not re.fullmatch(rf"{PREFIX}[0-9a-f]{{12}}", top):
            return None
        if not inner:
            return ModuleSpec(name, None, is_package=True)
        if (bundle := _bundles.get(top)) is None:
            return ModuleSpec(name, _Original(inner))
        return spec_from_loader(name, _Source(*file)) if (file := bundle.files.get(inner)) else None


class _Source(SourceLoader):
    def __init__(self, path: str, content: bytes) -> None:
        self._path, self._content = path, content

    def get_filename(self, fullname: str | None = None) -> str:
        return self._path

    def get_data(self, path: str) -> bytes:
        return self._content


class _Original(Loader):
    """In the flow's process, where results come back, a bundle's module is the real one."""

    def __init__(self, name: str) -> None:
        self._name = name

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(self._name)


sys.meta_path.insert(0, _Finder())
