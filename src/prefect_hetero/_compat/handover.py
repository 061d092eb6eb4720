"""The Dask task that marks where one pool's work ends and another's begins."""

from typing import TypeVar

from dask.task_spec import Task, TaskRef
from dask.typing import Key

from prefect_hetero.placement.annotation import PlacementAnnotation

T = TypeVar("T")


class Handover(Task):
    """Passes a value on. The scheduler gives everything upstream of it the label that it holds."""

    __slots__ = ()

    @property
    def block_fusion(self) -> bool:
        return True


def handover(key: Key, source: Key, annotation: PlacementAnnotation) -> Handover:
    """Return a task whose value is that of `source`, which is computed under `label`."""
    return Handover(key, _pass_on, TaskRef(source), annotation)


def annotation_handed_over(task: object) -> PlacementAnnotation | None:
    """Return a handover's label. It is known by its function, as optimizing may rebuild it."""
    if isinstance(task, Task) and task.func is _pass_on:
        annotation: PlacementAnnotation = task.args[1]
        return annotation
    return None


def _pass_on(value: T, annotation: PlacementAnnotation) -> T:
    return value
