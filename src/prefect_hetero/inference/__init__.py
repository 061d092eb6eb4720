"""Prediction, evaluation and metrics on a cluster."""
