"""The domain tasks of the worked flows."""
