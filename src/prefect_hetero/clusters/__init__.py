"""Cluster Blocks, and the GPU settings of their workers."""

# If set, local workers are forked from a process that has imported the modules which this names.
PRELOAD = "PREFECT_HETERO_PRELOAD"
# A folder that is a launcher's alone.
SCRATCH = "PREFECT_HETERO_SCRATCH"
