"""The ready-made flows, which the command line runs and which can be deployed unchanged."""

from prefect_hetero.flows.prediction import predict_flow
from prefect_hetero.flows.retraining import retrain_flow
from prefect_hetero.flows.settings import Cluster, Storage
from prefect_hetero.flows.sweep import sweep_flow
from prefect_hetero.flows.training import train_flow
from prefect_hetero.flows.tuning import tune_flow

__all__ = [
    "Cluster",
    "Storage",
    "predict_flow",
    "retrain_flow",
    "sweep_flow",
    "train_flow",
    "tune_flow",
]
