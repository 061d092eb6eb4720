"""Clusters on machines that are already running. Pods and instances run this code too."""
