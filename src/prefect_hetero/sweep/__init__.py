"""The parts of the scaling sweep: its data, one timed trial, its samples and their plot."""
