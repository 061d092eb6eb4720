"""Logs a model, with how it was trained, to MLflow."""
