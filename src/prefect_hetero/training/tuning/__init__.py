"""Hyperparameter search for XGBoost, on Optuna's ask-and-tell interface."""
