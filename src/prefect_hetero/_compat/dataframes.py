"""The `_meta` of a Dask collection.

Dask documents `_meta` but offers no public name for it: `dtypes` and `columns` say nothing of
the index or of the backend (pandas or cuDF). This module does not import Dask.
"""

from typing import Any


def meta_of(frame: Any) -> Any:
    """Return the empty pandas or cuDF object that describes a Dask collection or expression."""
    return frame._meta
