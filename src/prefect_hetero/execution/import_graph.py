"""Which of a project's own modules another one imports. Nothing is imported to find out."""

import ast
import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib.util import find_spec, resolve_name
from pathlib import Path


@dataclass(frozen=True)
class Imports:
    """The names that a file's import statements may mean as modules.

    Attributes:
        late: Those of statements inside functions, which run only where the function does.
    """

    every: frozenset[str]
    late: frozenset[str]


def imports_in(source: bytes | str, package: str) -> Imports:
    """Read a module's import statements.

    >>> found = imports_in("import a.b\\ndef f():\\n    from . import c", package="p")
    >>> sorted(found.every), sorted(found.late)
    (['a.b', 'p', 'p.c'], ['p', 'p.c'])
    """
    every: set[str] = set()
    late: set[str] = set()
    pending: list[tuple[ast.AST, bool]] = [(ast.parse(source), False)]
    while pending:
        node, is_late = pending.pop()
        names = _names_in(node, package)
        every.update(names)
        late.update(names if is_late else ())
        is_late |= isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
        inner = (child for child in ast.iter_child_nodes(node) if not isinstance(child, ast.expr))
        pending += ((child, is_late) for child in inner)
    return Imports(frozenset(every), frozenset(late))


class ImportGraph:
    """The files of a project's own modules, by name."""

    def __init__(self, is_own: Callable[[str, Path], bool], loaded: dict[str, Path]) -> None:
        self._is_own = is_own
        self._files: dict[str, Path | None] = dict(loaded)

    def file_of(self, name: str) -> Path | None:
        """Return a module's file if it is the project's. A package may lack its `__init__.py`."""
        if name not in self._files:
            found = self._locate(name)
            self._files[name] = found if found and self._is_own(name, found) else None
        return self._files[name]

    def imports_of(self, name: str) -> Imports:
        file = self.file_of(name)
        if file is None or not file.is_file():
            return Imports(frozenset(), frozenset())
        package = name if file.name == "__init__.py" else name.rpartition(".")[0]
        return _read(file, package, file.stat().st_mtime_ns)

    def reached_from(self, names: Iterable[str]) -> dict[str, Path]:
        """Return the own modules among these, with their packages and all that they import."""
        reached: dict[str, Path] = {}
        pending = list(names)
        while pending:
            if (name := pending.pop()) and name not in reached:
                pending.append(name.rpartition(".")[0])
                if file := self.file_of(name):
                    reached[name] = file
                    pending += self.imports_of(name).every
        return reached

    def _locate(self, name: str) -> Path | None:
        parent, _, last = name.rpartition(".")
        if not parent:
            try:
                spec = find_spec(name)
            except (ImportError, ValueError):
                return None
            if spec and spec.origin is None and spec.submodule_search_locations:
                return Path(next(iter(spec.submodule_search_locations)), "__init__.py")
            return Path(spec.origin) if spec and spec.origin and spec.has_location else None
        above = self.file_of(parent)
        if above is None or above.name != "__init__.py":
            return None
        package, module = above.parent / last / "__init__.py", above.parent / f"{last}.py"
        if module.is_file() and not package.is_file():
            return module
        return package if package.parent.is_dir() else None


@functools.lru_cache(maxsize=2048)
def _read(file: Path, package: str, _modified: int) -> Imports:
    try:
        return imports_in(file.read_bytes(), package)
    except (SyntaxError, ValueError):
        # Whoever imports it is told.
        return Imports(frozenset(), frozenset())


def _names_in(node: ast.AST, package: str) -> list[str]:
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if not isinstance(node, ast.ImportFrom):
        return []
    try:
        base = resolve_name("." * node.level + (node.module or ""), package)
    except ImportError:
        return []
    return [base, *(f"{base}.{alias.name}" for alias in node.names)]
