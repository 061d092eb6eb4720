"""Progress, log forwarding and the monitor of a run."""
