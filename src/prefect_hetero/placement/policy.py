"""What the scheduler needs to know of a run to place its work. No I/O."""

from dataclasses import dataclass, field

from prefect_hetero.placement.pools import CPU_MARKER, GPU_MARKER, Resources


@dataclass
class RunPolicy:
    """One flow run's terms on the cluster.

    Attributes:
        wait_seconds: How long work may have no fitting worker.
        silence_seconds: How long the scheduler, or a worker that the run needs, may be silent.
        gpus_only: Whether the GPU workers serve as the CPU pool too.
        task_names: The name of each Prefect task, by Dask key, for errors.
    """

    wait_seconds: float
    silence_seconds: float
    gpus_only: bool = False
    task_names: dict[str, str] = field(default_factory=dict)

    def resolve(self, need: Resources) -> Resources:
        """Translate a need into this cluster's pools."""
        if not self.gpus_only:
            return need
        return {GPU_MARKER if name == CPU_MARKER else name: n for name, n in need.items()}
