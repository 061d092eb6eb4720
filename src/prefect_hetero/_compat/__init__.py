"""Every private name and every patch of Prefect, Dask, XGBoost and Python that we rely on.

Each module gives its reason, and declares its names to `verify.require`.
"""
