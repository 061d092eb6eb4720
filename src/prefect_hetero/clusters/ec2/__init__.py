"""A mixed cluster on EC2, through dask-cloudprovider."""
