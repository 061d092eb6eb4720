"""Listing, reading, writing and splitting tables, on any storage."""
