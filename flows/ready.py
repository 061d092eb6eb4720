"""The ready-made flows, as `deployments/prefect.yaml` deploys them.

Their `prepare` parameter takes your own feature step from `tasks/`. For more than that, start from
a copy of `headline.py`.
"""

from prefect_hetero.flows import predict_flow, retrain_flow, train_flow, tune_flow

__all__ = ["predict_flow", "retrain_flow", "train_flow", "tune_flow"]
