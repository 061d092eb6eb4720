"""Which modules the local workers get already imported, by being forked after the import."""

import sys

# Given by name, so that a process that only starts workers does not have to import them.
_TASK_ENTRY_POINT = "prefect_hetero.execution.worker"
_TASK_PACKAGES = tuple(
    f"prefect_hetero.{layer}." for layer in ("data", "models", "dataset", "training", "inference")
)


def worker_preload() -> list[str]:
    """List the module that runs tasks, and the task modules that this process has imported."""
    imported = [name for name in list(sys.modules) if name.startswith(_TASK_PACKAGES)]
    return [_TASK_ENTRY_POINT, *imported]
