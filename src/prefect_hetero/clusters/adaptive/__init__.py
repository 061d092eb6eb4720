"""Adaptive scaling: each pool grows and shrinks with its own demand.

`policy` decides how large a pool should be. `plugin` runs in the scheduler, measures the demand and
applies the policy. `controller` starts and stops workers from the process that started the cluster,
because only that process may talk to the platform. `requests` is what flows and tasks call.
"""
