"""Where the work of a run went."""
