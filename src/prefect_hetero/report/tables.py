"""The placement report in words and cells, the same for the UI and for `report.html`. No I/O."""

from collections import defaultdict
from collections.abc import Sequence

from dask.utils import format_bytes

from prefect_hetero.report.placement import PlacementReport, TaskRow
from prefect_hetero.report.text import count, plain

_MOST_ROWS = 40
_MOST_NAMES = 2


def placement_rows(report: PlacementReport) -> list[dict[str, str]]:
    """Return a row for each task. Where there are many, the runs of one task share a row."""
    groups = defaultdict(list)
    for index, row in enumerate(report.tasks):
        alike = (row.task, *row.tags, row.pool)
        groups[alike if len(report.tasks) > _MOST_ROWS else index].append(row)
    has_gpus = any(worker.pool == "gpu" for worker in report.workers)
    return [_row(group, has_gpus) for group in groups.values()]


def overview(report: PlacementReport) -> str:
    """Sum up a run in a sentence or two."""
    pools = [worker.pool for worker in report.workers]
    text = (
        f"{count(len(report.tasks), 'task')} took {report.seconds:,.1f} s on "
        f"{count(pools.count('cpu'), 'CPU worker')} and {count(pools.count('gpu'), 'GPU worker')}."
    )
    if "gpu" in pools and report.seconds:
        share = report.gpu_idle_seconds / report.seconds
        text += f" The GPU pool stood idle for {report.gpu_idle_seconds:,.1f} s ({share:.0%})."
    return text


def _row(runs: Sequence[TaskRow], has_gpus: bool) -> dict[str, str]:
    first = runs[0]
    workers = sorted({name for row in runs for name in (row.worker, *row.workers) if name})
    pools = {
        pool
        for row in runs
        for pool in (row.pool, "cpu" * bool(row.cpu_steps), "gpu" * bool(row.gpu_steps))
    }
    cells = {
        "Task": first.task + f" ({len(runs):,} runs)" * (len(runs) > 1),
        "Tags": ", ".join(first.tags),
        "Pool": ", ".join(sorted(pools - {""})).upper(),
        "Workers": ", ".join(workers) if len(workers) <= _MOST_NAMES else f"{len(workers)} workers",
        "Partitions": f"{n:,}" if (n := sum(row.partitions for row in runs)) else "",
        "Seconds": f"{sum(row.seconds for row in runs):,.1f}",
        "Moved": _size(sum(row.bytes_moved for row in runs)),
        "Peak host": _size(max(row.peak_host_memory for row in runs)),
        "Peak GPU": _size(max(row.peak_gpu_memory for row in runs)),
        "GPUs idle": f"{sum(row.gpu_idle_seconds for row in runs):,.1f} s" if has_gpus else "",
    }
    return {title: plain(cell) or "\N{EN DASH}" for title, cell in cells.items()}


def _size(size: int) -> str:
    number, unit = format_bytes(size).split()
    return f"{float(number):.3g} {unit}" if size else ""
