"""Pools that grow and shrink by their own demand.

`policy` decides, `sizer` feeds it from inside the scheduler, and `scaler` carries its orders out
from the process that started the cluster, which alone may talk to the platform.
"""
