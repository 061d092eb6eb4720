"""The annotation that ties Dask work to its run, task and pool. No I/O."""

from dataclasses import asdict, dataclass, field
from typing import Any, Self

from prefect_hetero.placement.pools import CPU_POOL, Resources

# A client sends it under the first name. The scheduler stores it under the second.
SENT = "hetero-sent"
APPLIED = "hetero"

# A worker looks only at the top of its queue, so whatever a running task may wait for has to
# stand above the tasks that wait for its resources.
NESTED_PRIORITY = 1_000_000


@dataclass(frozen=True)
class PlacementAnnotation:
    """Whose work this is, and where it may run.

    Attributes:
        run: The id of the flow's Dask client.
        task: The Dask key of the Prefect task that started the work; empty for the flow itself.
        pool: The workers that may run it.
        held: The resources that this task, or a task waiting for it, already holds.
        what: How an error should name the work, where the task's name does not say enough.
    """

    run: str
    task: str = ""
    pool: Resources = field(default_factory=lambda: CPU_POOL)
    held: tuple[str, ...] = ()
    what: str = ""

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, annotation: dict[str, Any]) -> Self:
        return cls(**annotation)


def borrow(need: Resources, held: tuple[str, ...]) -> Resources:
    """Drop the amounts that a waiting parent holds: asking for them again would deadlock.

    >>> borrow({"GPU": 1, "SSD": 1}, held=("GPU",))
    {'GPU': 0, 'SSD': 1}
    """
    return {name: 0 if name in held else amount for name, amount in need.items()}
