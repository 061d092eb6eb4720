"""Which parts of which files make up each partition. No I/O."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from prefect_hetero.data.sources import Source
from prefect_hetero.data.survey import Span, join_spans
from prefect_hetero.data.surveying import Surveyed

_LARGEST = 128 * 2**20
_MOST_FILES = 64
# Two for each thread even out the load, and more would only add tasks.
_PER_THREAD = 2


@dataclass(frozen=True, slots=True)
class Piece:
    """The parts of one file that a partition holds."""

    source: Source
    format: str
    layout: Any
    spans: tuple[Span, ...]


Partition = tuple[Piece, ...]


def group_files(files: Sequence[Surveyed], count: int) -> list[Partition]:
    """Put `count` whole files in each partition."""
    pieces = [_piece(file, file.survey.spans) for file in files]
    return [tuple(pieces[i : i + count]) for i in range(0, len(pieces), count)]


def group_bytes(files: Sequence[Surveyed], blocksize: int | None, threads: int) -> list[Partition]:
    """Fill partitions in order. With no size given, make enough to keep all threads busy."""
    parts = [(i, span) for i, file in enumerate(files) for span in file.survey.spans if span.rows]
    total = sum(span.size for _, span in parts)
    wanted = max(_PER_THREAD * threads, -(-total // _LARGEST), -(-len(files) // _MOST_FILES))
    # A whole number of rounds leaves no thread idle at the end.
    share = total / (-(-wanted // threads) * threads)
    groups: list[list[tuple[int, Span]]] = []
    filled = before = 0
    last = -1.0
    for i, span in parts:
        if blocksize:
            is_full = filled + span.size > blocksize
        else:
            slot = (before + span.size / 2) // (share or 1)
            is_full, last = slot != last, slot
        if is_full or not groups:
            groups.append([])
            filled = 0
        groups[-1].append((i, span))
        filled, before = filled + span.size, before + span.size
    return [
        tuple(
            _piece(files[i], [span for _, span in spans])
            for i, spans in groupby(group, key=lambda part: part[0])
        )
        for group in groups
    ]


def _piece(file: Surveyed, spans: Sequence[Span]) -> Piece:
    filled = [span for span in join_spans(spans) if span.rows]
    return Piece(file.source, file.format, file.survey.layout, tuple(filled))
