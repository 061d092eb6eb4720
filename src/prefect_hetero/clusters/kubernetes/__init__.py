"""A mixed cluster on Kubernetes, through the Dask operator."""
