"""Sizes of GPU memory, as dask-cuda reads them. No I/O."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any

from pydantic import BeforeValidator, Field
from pydantic.json_schema import SkipJsonSchema

_SMALLEST = 256
_OPTIONS = (
    "rmm_pool_size",
    "rmm_maximum_pool_size",
    "rmm_release_threshold",
    "device_memory_limit",
)


def parse_size(size: str | float) -> int | float:
    """Return a number of bytes as an int, or a fraction of the card as a float.

    >>> parse_size("10GB"), parse_size("0.5"), parse_size(1.0), parse_size(2e9)
    (10000000000, 0.5, 1.0, 2000000000)
    """
    from dask.utils import parse_bytes

    hint = "Give a size such as '10GB', or a fraction of the card such as 0.5 (1.0 is all of it)."
    try:
        number = float(size)
    except ValueError:
        try:
            number = parse_bytes(size) if any(c.isdigit() for c in str(size)) else math.nan
        except ValueError:
            number = math.nan
    else:
        if 0 < number <= 1 and not (isinstance(size, int) or size == "1"):
            return number
    if not math.isfinite(number):
        raise ValueError(f"{size!r} is not a size. {hint}")
    if number < _SMALLEST:
        raise ValueError(f"{size!r} means {number:g} bytes, which dask-cuda would ignore. {hint}")
    return int(number)


def in_bytes(size: str | float, card_memory: int) -> int:
    parsed = parse_size(size)
    return parsed if isinstance(parsed, int) else int(parsed * card_memory)


def with_bytes(options: Mapping[str, Any], gpu_memory: int) -> dict[str, Any]:
    """Turn the fractions in dask-cuda's options into bytes. It would take them of GPU 0.

    >>> with_bytes({"rmm_pool_size": "0.25", "device_memory_limit": "auto"}, 8000)
    {'rmm_pool_size': 2000, 'device_memory_limit': 'auto'}
    """
    options = dict(options)
    for name in _OPTIONS:
        # dask-cuda also takes words, such as "auto".
        with suppress(ValueError):
            if gpu_memory and options.get(name) and isinstance(parse_size(options[name]), float):
                options[name] = in_bytes(options[name], gpu_memory)
    return options


def _checked(size: object) -> object:
    if size is None or size == "":
        return None
    if isinstance(size, bool) or not isinstance(size, str | int | float):
        raise ValueError(f"{size!r} is not a size. Give one such as '10GB', or a fraction.")
    parse_size(size)
    return size


# The titles name the tabs of the UI's form.
Size = Annotated[
    Annotated[str, Field(title="Size")]
    | Annotated[float, Field(title="Fraction")]
    | SkipJsonSchema[int]
    | None,
    BeforeValidator(_checked),
]
