"""A digest of the user's code and all that it refers to, the same in every process. No I/O.

A pickle would not do: it holds file names, line numbers and random ids, and only the names of
whatever can be imported.
"""

import copyreg
import dis
import functools
import hashlib
import sys
from collections.abc import Collection, Iterator, Mapping
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

# These are known by name, and not followed. Their globals hold caches that differ between runs.
_LIBRARIES = {
    *sys.stdlib_module_names,
    *("numpy", "scipy", "pandas", "pyarrow", "sklearn", "xgboost", "cupy", "cudf", "cuml"),
    *("torch", "jax", "dask", "distributed", "prefect", "pydantic", "prefect_hetero"),
}
_RUN_TEXT = {"eval", "exec", "globals", "__import__"}
_MAX_OBJECTS = 100_000


class UnknownCode(Exception):
    """What the code does cannot be told from looking at it. The message says why."""


def fingerprint(value: Any) -> str:
    """Return two digests, joined by a hyphen. Checkpoints of version 1 hold only the first."""
    walk = _Walk()
    try:
        parts = [repr(walk.describe(value)), repr(walk.details)]
    except RecursionError:
        raise UnknownCode("what it refers to is nested too deeply") from None
    return "-".join(hashlib.sha256(part.encode()).hexdigest()[:16] for part in parts)


class _Walk:
    """Describes values in plain data.

    Where version 1 described a value in full, the description has the same form. Anywhere else it
    has another, so that a checkpoint of that version is refused.

    Attributes:
        details: What version 1 left out of every value of a kind, such as the order of a dict.
    """

    def __init__(self) -> None:
        self.details: list[Any] = []
        self._path: list[int] = []
        self._count = 0

    def describe(self, value: Any, names: Collection[str] | None = None) -> Any:
        """Describe a value. If it is a module, the code takes only `names` from it."""
        if value is None or isinstance(value, str | bytes | int | float | np.generic):
            return value
        if id(value) in self._path:
            return "itself", self._path.index(id(value))
        self._count += 1
        if self._count > _MAX_OBJECTS:
            raise UnknownCode(f"it refers to more than {_MAX_OBJECTS:,} objects")
        self._path.append(id(value))
        found = self._module(value, names) if isinstance(value, ModuleType) else self._other(value)
        self._path.pop()
        return found

    def _all(self, *values: Any) -> list[Any]:
        return [self.describe(value) for value in values]

    def _other(self, value: Any) -> Any:
        if type(value) is np.ndarray and not value.dtype.hasobject:
            self.details.append((value.dtype, value.shape))
            return hashlib.sha256(value.tobytes()).hexdigest()
        if isinstance(value, list | tuple | set | frozenset | Mapping):
            return self._collection(value)
        if isinstance(value, CodeType):
            self.details.append((value.co_argcount, value.co_exceptiontable))
            return value.co_code, value.co_names, self._all(*value.co_consts)
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, type):
            return self._class(value)
        if type(value) is functools.partial:
            return self._all(value.func, value.args, value.keywords)
        if isinstance(value, MethodType):
            return tuple(self._all(value.__func__, value.__self__))
        if isinstance(value, staticmethod | classmethod):
            return type(value).__name__, self.describe(value.__func__)
        if isinstance(value, property):
            return self._all(value.fget, value.fset)
        if isinstance(value, functools.cached_property):
            return self.describe(value.func)
        return self._instance(value)

    def _collection(self, value: Any) -> Any:
        if type(value).__module__ != "builtins":
            self.details.append(self._reduced(value))
        if isinstance(value, list | tuple):
            return self._all(*value)
        if isinstance(value, Mapping):
            items = [(repr(self.describe(k)), repr(self.describe(v))) for k, v in value.items()]
            self.details.append([key for key, _ in items])
            return sorted(items)
        # A set's order differs between processes, and so would that of its members' details.
        start, members = len(self.details), sorted(map(repr, self._all(*value)))
        self.details[start:] = sorted(map(repr, self.details[start:]))
        return members

    def _module(self, module: ModuleType, names: Collection[str] | None) -> Any:
        if _is_library(module.__name__):
            return module.__name__
        used = [name for name in sorted(vars(module)) if names is None or name in names]
        return {n: self.describe(vars(module)[n], names) for n in used if not n.startswith("__")}

    def _function(self, function: FunctionType) -> Any:
        name, code = (function.__module__, function.__qualname__), function.__code__
        if _is_in_library(function):
            return name
        # The class that `super()` needs is described with its instance.
        cells = [
            _content(cell).__name__ if variable == "__class__" else _content(cell)
            for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True)
        ]
        values = [code, function.__defaults__, function.__kwdefaults__, *cells]
        home = function.__globals__.get("__name__", "")
        if _is_library(home) and function.__globals__ is vars(sys.modules.get(home, sys)):
            return name, self._all(*values)
        loaded = _globals_of(code)
        used = {each: function.__globals__.get(each) for each in loaded}
        values += [used.pop(each, None) for each in code.co_names]
        # What is left is used by inner functions and comprehensions alone.
        values += [each for _, each in sorted(used.items()) if each is not None]
        values += [vars(function)] if vars(function) else []
        texts = [(*inner.co_names, *inner.co_consts) for inner in _with_inner_code(code)]
        names = {text for each in texts for text in each if isinstance(text, str)}
        return [self.describe(each, names) for each in values]

    def _class(self, kind: type) -> Any:
        if _is_in_library(kind):
            return kind.__name__
        return kind.__name__, self._all(*kind.__bases__, _members(kind))

    def _instance(self, value: Any) -> Any:
        kind = type(value)
        state, reduced = getattr(value, "__dict__", None), _reduce(value)
        is_plain = reduced[:2] == (copyreg.__newobj__, (kind,))  # type: ignore[attr-defined]
        if not (is_plain and all(each is None or each is state for each in reduced[2:])):
            return self._reduced(value)
        members = {} if _is_in_library(kind) else _members(kind)
        methods = {name: each for name, each in members.items() if type(each) is FunctionType}
        found = (kind.__name__, *self._all(methods, state))
        rest: list[Any] = [base for base in kind.__bases__ if not _is_in_library(base)]
        rest += [item for item in members.items() if item[0] not in methods]
        return (*found, self._all(*rest)) if rest else found

    def _reduced(self, value: Any) -> Any:
        if _is_in_library(value):
            return value.__module__, value.__qualname__
        reduced = _reduce(value)
        # A wrapper such as `functools.cache` is pickled as a name, which says too little.
        state = getattr(value, "__dict__", None) if isinstance(reduced[0], str) else None
        return self._all(type(value), *reduced, state)


def _reduce(value: Any) -> tuple[Any, ...]:
    """Return what pickle would make the value again from."""
    try:
        reducer = copyreg.dispatch_table.get(type(value))
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    except Exception:
        raise UnknownCode(f"it refers to a {type(value).__name__}, whose state is hidden") from None
    if isinstance(reduced, str):
        return (reduced,)
    return (*reduced[:3], *(items and list(items) for items in reduced[3:5]))


def _members(kind: type) -> dict[str, Any]:
    """Return a class's own methods and attributes, without those that Python keeps for it."""
    return {
        name: each
        for name, each in sorted(vars(kind).items())
        if (type(each) is FunctionType or not name.startswith(("__", "_abc_")))
        and not isinstance(each, MemberDescriptorType)
    }


def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


def _is_in_library(value: Any) -> bool:
    """Return whether a library has this very object under its name, or it is a type made in C."""
    module, path = getattr(value, "__module__", None), getattr(value, "__qualname__", "")
    if not _is_library(module):
        return False
    found = functools.reduce(
        lambda owner, name: getattr(owner, name, None),
        path.split("."),
        sys.modules.get(str(module)),
    )
    return found is value or (isinstance(value, type) and module == "builtins")


def _content(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _with_inner_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner_code(constant)


def _globals_of(code: CodeType) -> set[str]:
    """Return the global names that code reads. Raise if it gets more code as it runs."""
    names = set()
    for inner in _with_inner_code(code):
        for instruction in dis.get_instructions(inner):
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                names.add(instruction.argval)
            elif instruction.opname == "IMPORT_NAME" and not _is_library(instruction.argval):
                raise UnknownCode(f"{code.co_name} imports {instruction.argval or '.'} as it runs")
    for name in sorted(names & _RUN_TEXT):
        raise UnknownCode(f"{code.co_name} calls `{name}`")
    return names
