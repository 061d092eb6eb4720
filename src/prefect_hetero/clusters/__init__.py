"""Cluster Blocks, and the GPU settings of their workers."""
