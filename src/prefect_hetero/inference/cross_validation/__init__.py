"""Cross-validation: the task, its checks, and the training and scoring of each fold."""
