"""Gets graphs that hold cuDF or CuPy objects through processes that have no GPU.

The scheduler unpickles every graph, and would need a GPU for that. So such a graph is expanded
where it is made, and each of those objects is pickled apart. It stays bytes until it reaches a
worker that has a GPU.
"""

import io
import pickle
import sys
from contextlib import suppress
from types import ModuleType
from typing import Any

import cloudpickle

from prefect_hetero._compat.cudf_expressions import PickledGraph, ToCudf
from prefect_hetero.clusters.gpus import current_gpu
from prefect_hetero.errors import HeteroError

_GPU_PACKAGES = frozenset(["cudf", "cupy", "cupyx", "dask_cudf", "pylibcudf", "rmm"])

# Set by our worker plugin. A scheduler may see a GPU too, but must not take memory on it.
in_worker = False


def for_scheduler(expression: Any) -> Any:
    """Return the expression, or if it holds objects of the GPU, its graph with those sealed."""
    if not holds_gpu_objects(expression):
        return expression
    return PickledGraph(
        pickle_graph(expression.__dask_graph__()), expression.__dask_annotations__()
    )


def holds_gpu_objects(value: Any) -> bool:
    if not any(name in sys.modules for name in _GPU_PACKAGES):
        return False
    try:
        _GPUObjectFinder(io.BytesIO(), protocol=5, buffer_callback=lambda _: False).dump(value)
    except _Found:
        return True
    except Exception:
        # Whoever pickles it in earnest has the better message.
        return False
    return False


def pickle_graph(graph: Any) -> bytes:
    _DeferringPickler(file := io.BytesIO()).dump(dict(graph))
    return file.getvalue()


def _is_gpu_object(value: Any) -> bool:
    module_name = (
        value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    )
    return str(module_name or type(value).__module__).partition(".")[0] in _GPU_PACKAGES


class _Found(Exception):
    pass


class _GPUObjectFinder(cloudpickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, ToCudf) or _is_gpu_object(obj):
            raise _Found
        return super().reducer_override(obj)


class _DeferringPickler(cloudpickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        if _is_gpu_object(obj):
            is_code = isinstance(obj, ModuleType) or callable(obj)
            return _load_deferred, (cloudpickle.dumps(obj), is_code)
        return super().reducer_override(obj)


def _load_deferred(data: bytes, is_code: bool) -> Any:
    if in_worker and current_gpu():
        return pickle.loads(data)
    if in_worker and is_code:
        # Work on a CPU may name CuPy too, as in `cupy.get_array_module(rows)`.
        with suppress(ImportError):
            return pickle.loads(data)
    return _Deferred(data, is_code)


class _Deferred:
    def __init__(self, data: bytes, is_code: bool) -> None:
        self._arguments = data, is_code

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_deferred, self._arguments

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise HeteroError(
            "This Dask work uses cuDF or CuPy, but runs on a worker that has no GPU. Start it from "
            "a task that is tagged `gpu`."
        )
