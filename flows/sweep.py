"""The scaling benchmark, which `prefect-hetero sweep` runs too. It tunes no parameters."""

from prefect_hetero.flows import sweep_flow

__all__ = ["sweep_flow"]
