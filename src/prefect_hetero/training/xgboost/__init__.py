"""Distributed XGBoost: the matrix, the training loop and checkpoints."""
