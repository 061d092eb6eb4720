"""Hive partition keys in folder names, as in `year=2024/month=1/`. No I/O."""

import re
from collections.abc import Sequence
from itertools import takewhile
from urllib.parse import quote, unquote

import pyarrow as pa

from prefect_hetero.data.cells import CellCounts
from prefect_hetero.data.conversion import conform
from prefect_hetero.data.filters import apply_filters
from prefect_hetero.data.metadata import TEXT, ColumnStats, UnreadableFile
from prefect_hetero.data.options import FileOptions
from prefect_hetero.data.schema import unify
from prefect_hetero.data.sources import SourceFile
from prefect_hetero.errors import HeteroError

_NULL = "__HIVE_DEFAULT_PARTITION__"


def is_key(folder: str) -> bool:
    return "=" in folder[1:]


def keys_of(root: str, relative: str) -> tuple[tuple[str, str | None], ...]:
    """Return the keys in the path below `root`, and those at the end of `root` itself.

    >>> keys_of("/runs/id=7/trips/year=2024", "city=S%C3%A3o/a=b.csv")
    (('year', '2024'), ('city', 'São'))
    """
    above = list(takewhile(is_key, reversed(root.rstrip("/").split("/"))))
    folders = [*reversed(above), *filter(is_key, relative.split("/")[:-1])]
    pairs = (folder.split("=", 1) for folder in folders)
    return tuple({unquote(k): None if v == _NULL else unquote(v) for k, v in pairs}.items())


def folder_for(name: str, value: object) -> str:
    """Return a key's folder name, quoted so that no value can escape the output folder.

    >>> folder_for("city", "../a b")
    'city=..%2Fa%20b'
    """
    return f"{quote(name, safe='')}={_NULL if value is None else quote(str(value), safe='')}"


def key_stats(sources: Sequence[SourceFile]) -> dict[str, ColumnStats]:
    """Infer each key's type from all its values."""
    values: dict[str, set[str | None]] = {}
    for source in sources:
        for name, value in source.keys:
            values.setdefault(name, set()).add(value)
    stats = {}
    for name, seen in values.items():
        counts = CellCounts()
        # 01 is a month, day or hour, and so a number. Longer values with leading zeros are codes.
        cells = [value and re.sub(r"^0(\d)$", r"\1", value) for value in seen]
        counts.add(pa.chunked_array([cells], TEXT), FileOptions())
        found = counts.stats(name)
        stats[name] = (ColumnStats(name, TEXT) if found.problem or found.empty else found)._replace(
            bookkeeping=True
        )
    return stats


def prune(
    sources: Sequence[SourceFile], stats: dict[str, ColumnStats], options: FileOptions
) -> list[SourceFile]:
    """Drop the files whose keys rule out all their rows."""
    everywhere = set(stats).intersection(*(dict(source.keys) for source in sources))
    filters = tuple(tuple(c for c in group if c[0] in everywhere) for group in options.filters)
    if not filters or not all(filters):
        return list(sources)
    columns = unify([("", tuple(stats[name] for name in everywhere))], options.dtypes)
    cells = {name: pa.array([dict(s.keys)[name] for s in sources], TEXT) for name in everywhere}
    try:
        table = conform(pa.table(cells), list(columns.values()), {}, FileOptions())
    except UnreadableFile as error:
        raise HeteroError(f"Cannot read the partition keys of {sources[0].name}. {error}") from None
    kept = apply_filters(table.append_column("", pa.array(range(len(sources)))), filters)
    return [sources[i] for i in kept[""].to_pylist()]
