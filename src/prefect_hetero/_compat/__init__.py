"""Private names of Prefect, Dask and XGBoost that we rely on, each with its reason."""
