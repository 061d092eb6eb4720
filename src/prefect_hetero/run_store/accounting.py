"""Notes, from the scheduler's own events, where a run's work went."""

from typing import Any

from distributed import Scheduler
from distributed.scheduler import TaskState, WorkerState

from prefect_hetero.placement.annotation import PlacementAnnotation
from prefect_hetero.placement.pools import GPU
from prefect_hetero.placement.restrictions import annotation_of
from prefect_hetero.run_store.records import Run, Usage, WorkerLog


def note_start(run: Run, annotation: PlacementAnnotation, ts: TaskState) -> None:
    """Count the inputs that must cross from one pool to the other."""
    assert ts.processing_on is not None
    pool = _pool(ts.processing_on)
    _usage(run, annotation).moved += sum(
        source.get_nbytes()
        for source in ts.dependencies
        if all(_pool(ws) != pool for ws in source.who_has or ())
    )


def note_finish(
    run: Run,
    annotation: PlacementAnnotation,
    ts: TaskState,
    ws: WorkerState,
    startstops: list[dict[str, Any]],
) -> None:
    usage, log = _usage(run, annotation), _log(run, ws)
    spans = [(span["start"], span["stop"]) for span in startstops if span["action"] == "compute"]
    start, stop = spans[-1] if spans else (0, 0)
    note_memory(usage, ws)
    if ts.key == annotation.task:
        if usage.worker:
            return
        usage.worker, usage.start, usage.stop = ws.address, start, stop
    else:
        usage.steps[ws.address] += 1
        usage.work += stop - start
        usage.stages[str(ts.key[0]) if isinstance(ts.key, tuple) else ts.prefix.name] += 1
    # A task that started Dask work spent its own time waiting for it.
    if spans and (ts.key != annotation.task or not usage.steps):
        log.add(start, stop)


def note_memory(usage: Usage, ws: WorkerState) -> None:
    usage.peak_host_memory = max(usage.peak_host_memory, ws.metrics.get("memory", 0))
    if _pool(ws) == "gpu":
        # Dask's metric "gpu" is there only if the process had used NVML before its worker began.
        used = ws.metrics.get("gpu_memory_used") or 0
        usage.peak_gpu_memory = max(usage.peak_gpu_memory, used)


def sample_memory(scheduler: Scheduler, run: Run) -> None:
    """Long work would otherwise be measured only when it ends, and has freed its memory."""
    for ws in scheduler.workers.values():
        for ts in ws.executing:
            if (annotation := annotation_of(ts)) and annotation.task in run.usage:
                note_memory(run.usage[annotation.task], ws)


def note_workers(scheduler: Scheduler, run: Run) -> None:
    """A worker that was given nothing to do belongs in the report too."""
    for ws in scheduler.workers.values():
        _log(run, ws)


def _usage(run: Run, annotation: PlacementAnnotation) -> Usage:
    return run.usage.get(annotation.task) or run.usage.setdefault("", Usage("(the flow)"))


def _log(run: Run, ws: WorkerState) -> WorkerLog:
    return run.workers.setdefault(ws.address, WorkerLog(str(ws.name), _pool(ws)))


def _pool(ws: WorkerState) -> str:
    return "gpu" if ws.resources.get(GPU) else "cpu"
