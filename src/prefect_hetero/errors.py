"""The errors that this package raises."""


class HeteroError(Exception):
    """The base of our errors. The message says what was needed, what was found and what to do."""


class PlacementError(HeteroError):
    """No worker can take a task, or its tags do not name a place."""


class ScalingError(HeteroError):
    """A pool cannot be given the size that was asked for."""
