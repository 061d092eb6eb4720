"""What the scheduler keeps for each flow run: shared values, results, checkpoints and logs."""
