"""Checks that a partition holds the same rows each time that Dask computes it.

A lost worker's rows are computed again from the source, while the other workers keep theirs. If
the source gives other rows the second time, some are then there twice and others not at all.

The same can happen before a partition is first seen, if partitions share a step such as a shuffle:
some then come from its first computation and the rest from its second. So if a worker leaves while
such a frame is packed, its checksums are computed once more.
"""

from prefect_hetero.errors import HeteroError
from prefect_hetero.placement.context import PlacementContext
from prefect_hetero.run_store.plugin import RunStore


def check_same_rows(context: PlacementContext, name: str, checksum: str, step: str) -> None:
    """Raise unless the checksum is the first one that any worker of the run gave for `name`."""
    if context.ask(RunStore.keep_first, name, checksum.encode()) != checksum.encode():
        raise not_deterministic(step)


def not_deterministic(step: str) -> HeteroError:
    """Return the error for other rows than before. `step` is what they were given to."""
    return HeteroError(
        f"A step before {step} is not deterministic: some rows had to be computed again, as after "
        "a worker is lost, and came out differently. Give each random step a seed, and leave the "
        "source files unchanged during the run. Or save the rows with `write_data` and read them "
        "back."
    )
