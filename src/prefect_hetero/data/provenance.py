"""Which columns of a frame came from its files' paths and not from their content."""

from typing import Any


def bookkeeping_columns(frame: Any) -> set[str]:
    """Return the partition keys and the file name column of the reads behind a frame."""
    return set(frame._meta.attrs.get("hetero-bookkeeping", ())) & set(frame.columns)
