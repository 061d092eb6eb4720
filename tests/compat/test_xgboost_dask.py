"""The private method through which `xgboost.dask` gets a worker's partitions."""

import dask.array as da
import numpy as np
import xgboost.dask
from distributed import Client

from prefect_hetero._compat.xgboost_dask import PreparingDaskDMatrix


def test_xgboost_trains_on_the_prepared_partitions() -> None:
    class Relabelled(PreparingDaskDMatrix):
        def prepare_partitions(self, futures, worker):
            return client.map(lambda each: each | {"label": each["label"] + 5}, futures)

    options = {"n_workers": 1, "threads_per_worker": 2, "dashboard_address": None}
    with Client(processes=True, **options) as client:
        matrix = Relabelled(client, da.zeros((8, 2)), da.zeros(8))
        booster = xgboost.dask.train(client, {}, matrix, 1)["booster"]
    np.testing.assert_allclose(booster.inplace_predict(np.zeros((1, 2))), 5)
