"""Cluster Blocks, and the GPU settings of their workers."""

# Environment variables for `launcher`. If the first is set, local workers are forked from a process
# that has imported the modules which it names. The second is the launcher's own temporary folder.
PRELOAD = "PREFECT_HETERO_PRELOAD"
SCRATCH = "PREFECT_HETERO_SCRATCH"
