"""Listing, reading and writing tables, wherever they are stored."""
