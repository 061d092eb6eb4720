"""Where work runs: tags, pools, and the plugins that keep Dask work inside its pool."""
