"""The placement report, built from the scheduler's records. No I/O."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from prefect_hetero.placement.records import Notice, Usage, WorkerLog, merge_spans


@dataclass(frozen=True)
class TaskRow:
    """Where one task ran, and the Dask work that it started or left lazy.

    Attributes:
        worker: The worker that ran the task's own function; empty if none did.
        cpu_steps: How many Dask tasks it had CPU workers run. `gpu_steps` likewise.
        workers: The workers that ran those steps.
        bytes_moved: What this work fetched from the other pool.
    """

    task: str
    tags: list[str]
    worker: str
    pool: str
    start: float
    seconds: float
    cpu_steps: int
    gpu_steps: int
    workers: list[str]
    bytes_moved: int
    peak_host_memory: int
    peak_gpu_memory: int


@dataclass(frozen=True)
class WorkerRow:
    """One worker, and the spans in which it computed, in seconds from the run's first task."""

    name: str
    pool: str
    busy: list[tuple[float, float]]


@dataclass(frozen=True)
class PlacementReport:
    """Where a run's work has gone so far. Printing it gives a table."""

    tasks: list[TaskRow]
    workers: list[WorkerRow]
    warnings: list[str]

    def __str__(self) -> str:
        rows = [("Task", "Tags", "Ran on", "CPU steps", "GPU steps", "Seconds")] + [
            (
                row.task,
                ",".join(row.tags) or "-",
                row.worker or "-",
                f"{row.cpu_steps:,}",
                f"{row.gpu_steps:,}",
                f"{row.seconds:.1f}",
            )
            for row in self.tasks
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join(
            "  ".join(map("{:{}{}}".format, row, "<<<>>>", widths)).rstrip() for row in rows
        )


def build_report(
    usage: Sequence[Usage], logs: Mapping[str, WorkerLog], notices: Sequence[Notice]
) -> PlacementReport:
    zero = min((each.start for each in usage if each.start), default=0)

    def steps(each: Usage, pool: str) -> int:
        return sum(count for address, count in each.steps.items() if logs[address].pool == pool)

    tasks = [
        TaskRow(
            task=each.name,
            tags=list(each.tags),
            worker=logs[each.worker].name if each.worker else "",
            pool=logs[each.worker].pool if each.worker else "",
            start=round(max(each.start - zero, 0), 3),
            seconds=round(each.stop - each.start, 3),
            cpu_steps=steps(each, "cpu"),
            gpu_steps=steps(each, "gpu"),
            workers=sorted(logs[address].name for address in each.steps),
            bytes_moved=each.moved,
            peak_host_memory=each.peak_host_memory,
            peak_gpu_memory=each.peak_gpu_memory,
        )
        for each in usage
    ]
    workers = [
        WorkerRow(
            log.name,
            log.pool,
            [(round(a - zero, 3), round(b - zero, 3)) for a, b in merge_spans(log.spans)],
        )
        for log in sorted(logs.values(), key=lambda log: (log.pool, log.name))
    ]
    warnings = [notice.text for notice in notices if notice.level >= logging.WARNING]
    return PlacementReport(tasks, workers, warnings)
