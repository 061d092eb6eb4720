"""The reports of a run: the placement table, the model card and the HTML page."""
