"""Runs Prefect tasks on Dask workers, and brings their states back."""
