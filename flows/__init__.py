"""Worked flows."""
