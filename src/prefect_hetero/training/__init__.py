"""Training on a group of GPU workers."""
