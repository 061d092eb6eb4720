"""A trained model: its files, its encoding, and scoring in one process.

Loading a local model and scoring rows must import neither Prefect nor Dask.
"""
