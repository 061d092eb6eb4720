"""Imported by the process that local CPU workers are forked from, so that they import nothing.

A worker that starts as a new interpreter spends seconds on Prefect, Dask and pandas.
"""

import gc
import os
from importlib import import_module

from prefect_hetero.clusters import PRELOAD

gc.disable()
for _name in os.environ.get(PRELOAD, "").split():
    import_module(_name)
# Otherwise each worker's first collection would copy every page that it shares with the others.
gc.freeze()
gc.enable()
