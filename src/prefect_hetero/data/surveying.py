"""Looking at many files at once, on the workers that can open them."""

import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from prefect_hetero.data.formats import delimited, frames, jsonfiles, parquet
from prefect_hetero.data.formats.detection import detect, is_json_lines
from prefect_hetero.data.options import Options
from prefect_hetero.data.sources import Source, opened
from prefect_hetero.data.survey import Survey
from prefect_hetero.placement.annotation import PlacementAnnotation
from prefect_hetero.placement.context import PlacementContext, current_context
from prefect_hetero.storage.stores import Store, is_local

T = TypeVar("T")

READERS: dict[str, Any] = {
    "parquet": parquet,
    "csv": delimited,
    "json": jsonfiles,
    "pickle": frames,
    "reader": frames,
}
# Up to this much, asking other workers would take longer than doing it here.
_FEW_FILES, _FEW_BYTES = 32, 8 * 2**20
_REMOTE_THREADS = 8


@dataclass(frozen=True, slots=True)
class Surveyed:
    source: Source
    format: str
    survey: Survey


def survey_files(
    sources: Sequence[Source],
    store: Store,
    options: Options,
    places: dict[Source, PlacementAnnotation],
) -> list[Surveyed]:
    """Survey each file, in order. Those in `places` can be opened only under that label."""
    context = current_context()
    small = len(sources) <= _FEW_FILES and sum(source.size for source in sources) <= _FEW_BYTES
    if context is None or (not places and (small or len(sources) == 1)):
        return _survey_batch(sources, store, options)
    by_pool: dict[tuple[str, ...], list[Source]] = {}
    for source in sources:
        by_pool.setdefault(tuple(places.get(source, context.annotation).pool), []).append(source)
    jobs = []
    for group in by_pool.values():
        label = places.get(group[0], context.annotation)
        count = min(len(group), 2 * count_threads(context, label))
        for batch in (group[i::count] for i in range(count)):
            job = partial(_survey_batch, batch, store, options)
            jobs.append((places.get(batch[0], label), job))
    found = {one.source: one for batch in run_jobs(context, "survey", jobs) for one in batch}
    return _sharing([found[source] for source in sources])


def count_threads(context: PlacementContext, label: PlacementAnnotation) -> int:
    workers = context.workers(label.pool) or context.workers()
    return sum(worker.threads for worker in workers) or 1


def run_jobs(
    context: PlacementContext,
    name: str,
    jobs: Sequence[tuple[PlacementAnnotation, Callable[[], T]]],
) -> list[T]:
    """Run each function on a worker of its label's pool."""
    futures = []
    try:
        for label, job in jobs:
            with replace(context, annotation=label).entered():
                futures.append(context.client.submit(job, key=f"{name}-{uuid.uuid4().hex}"))
        return list(context.client.gather(futures))
    finally:
        for future in futures:
            future.release()


def _survey_batch(sources: Sequence[Source], store: Store, options: Options) -> list[Surveyed]:
    def one(source: Source) -> Surveyed:
        name = source.url.removesuffix("?***")
        own = replace(options, lines=True) if is_json_lines(name) else options
        with opened(source, store) as file:
            format = "reader" if options.reader else options.format
            format = format or detect(file, name)
            return Surveyed(source, format, READERS[format].survey(file, own))

    # Only the task's own thread can fetch credentials, which the first file does for the rest.
    first, rest = one(sources[0]), sources[1:]
    if first.format != "parquet" or any(s.secret or is_local(s.url) for s in sources):
        return _sharing([first, *map(one, rest)])
    threads = ThreadPoolExecutor(_REMOTE_THREADS)
    try:
        return _sharing([first, *threads.map(one, rest)])
    finally:
        # After an outage's first error, each file that was begun since would take as long again.
        threads.shutdown(wait=False, cancel_futures=True)


def _sharing(files: list[Surveyed]) -> list[Surveyed]:
    """Let files that are alike share one description, which is then pickled and unified once."""
    by_value: dict[Any, Any] = {}
    by_id: dict[int, Any] = {}

    def shared(value: T) -> T:
        if id(value) not in by_id:
            by_id[id(value)] = by_value.setdefault(value, value)
        same: T = by_id[id(value)]
        return same

    return [
        replace(one, survey=replace(one.survey, columns=shared(s.columns), layout=shared(s.layout)))
        for one in files
        for s in [one.survey]
    ]
