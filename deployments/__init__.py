"""The deployments, and a script that serves them on this machine."""
