"""The scaling sweep, which `prefect-hetero sweep` runs too."""

from prefect_hetero.flows import sweep_flow

__all__ = ["sweep_flow"]
