"""The results of a scaling sweep: its samples as CSV, their statistics and their plot. No I/O."""

import base64
import csv
import io
import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass, fields

from prefect_hetero.errors import HeteroError
from prefect_hetero.report.charts import interval_curve
from prefect_hetero.report.page import as_page
from prefect_hetero.report.text import (
    as_html,
    as_markdown,
    count,
    html_table,
    markdown_table,
    sanitize,
)

SAMPLES_FILE = "samples.csv"
PLOT_FILE = "sweep.html"
PHASES = ("load", "fit", "predict")
_FORMAT_VERSION = 1
_ESTIMATOR_NAMES = {"xgboost": "XGBoost", "forest": "A random forest"}


@dataclass(frozen=True)
class Sample:
    """One timed trial: a line of `samples.csv`."""

    sweep: str
    time: str
    hardware: str
    device: str
    pool: str
    cpu_workers: int
    gpu_workers: int
    estimator: str
    trees: int
    max_depth: int
    data: str
    scaling: str
    rows: int
    features: int
    repeat: int
    load_seconds: float
    fit_seconds: float
    predict_seconds: float


@dataclass(frozen=True)
class Interval:
    """A mean, and the margin of its 95% confidence interval (None for a single value)."""

    mean: float
    margin: float | None

    @classmethod
    def of(cls, values: Sequence[float]) -> "Interval":
        """Compute the interval with Student's t distribution, because there are few samples.

        >>> print(Interval.of([1, 2, 3]), "|", Interval.of([2]))
        2.00 ± 2.48 | 2.00
        """
        from scipy.special import stdtrit

        mean, count = statistics.fmean(values), len(values)
        if count < 2:
            return cls(mean, None)
        error = statistics.stdev(values) / math.sqrt(count)
        return cls(mean, float(stdtrit(count - 1, 0.975)) * error)

    def __str__(self) -> str:
        return f"{self.mean:.2f}" + ("" if self.margin is None else f" ± {self.margin:.2f}")


def default_counts(maximum: int) -> list[int]:
    """Return the powers of two up to the size of the pool, and that size.

    >>> default_counts(1), default_counts(4), default_counts(6)
    ([1], [1, 2, 4], [1, 2, 4, 6])
    """
    return sorted({maximum, *(2**power for power in range(maximum.bit_length()))})


def paths_for(paths: Sequence[str], count: int, maximum: int) -> list[str]:
    """Return the paths that `count` workers read, when the data grows with the workers.

    >>> paths_for(["a", "b", "c", "d", "e"], count=1, maximum=2)
    ['a', 'b']
    """
    if len(paths) < maximum:
        raise HeteroError(
            f"For the data to grow to {maximum} workers, it must be given as at least {maximum} "
            f"paths of about the same size, not as {len(paths)}. List the files one by one."
        )
    return list(paths[: len(paths) // maximum * count])


def appended(earlier: bytes, samples: Iterable[Sample], where: str) -> bytes:
    """Return a file's content with samples appended. Raise if it has other columns."""
    header = ["format_version", *(field.name for field in fields(Sample))]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    if not earlier.strip():
        earlier = b""
        writer.writerow(header)
    elif next(csv.reader(earlier.decode("utf-8-sig", "replace").splitlines())) != header:
        raise HeteroError(
            f"{SAMPLES_FILE} in {where} has other columns than a sweep's, so samples cannot be "
            "added to it. Move it away, or choose another folder."
        )
    elif not earlier.endswith(b"\n"):
        earlier += b"\n"
    writer.writerows([_FORMAT_VERSION, *map(_cell, astuple(sample))] for sample in samples)
    return earlier + text.getvalue().encode()


def intervals(samples: Sequence[Sample], phase: str) -> dict[int, Interval]:
    """Return a phase's seconds by the number of GPU workers, in ascending order."""
    return {
        count: Interval.of(
            [getattr(each, f"{phase}_seconds") for each in samples if each.gpu_workers == count]
        )
        for count in sorted({each.gpu_workers for each in samples})
    }


def _cell(value: object) -> object:
    """Escape text that a spreadsheet would interpret as a formula."""
    if not isinstance(value, str):
        return value
    text = sanitize(value)
    return "'" * text.lstrip().startswith(("=", "+", "-", "@")) + text


def caption(samples: Sequence[Sample]) -> str:
    first, hardware = samples[0], dict.fromkeys(each.hardware for each in samples)
    data = "the same data" if first.scaling == "fixed" else "data that grows with the workers"
    return (
        f"{_ESTIMATOR_NAMES[first.estimator]} with {count(first.trees, 'tree')} of depth "
        f"{first.max_depth}, on {data} ({first.data}). Hardware: {'; '.join(hardware)}. "
        f"Times are means in seconds with 95% confidence intervals."
    )


def table(samples: Sequence[Sample]) -> tuple[list[str], list[list[str]]]:
    by_phase, rows = [intervals(samples, phase) for phase in PHASES], []
    for workers in by_phase[0]:
        group = [each for each in samples if each.gpu_workers == workers]
        times = [str(phase[workers]) for phase in by_phase]
        rows.append([str(workers), f"{group[0].rows:,}", str(len(group)), *times])
    return ["GPU workers", "Rows", "Samples", *map(str.capitalize, PHASES)], rows


def chart_svgs(samples: Sequence[Sample]) -> dict[str, str]:
    axis = "GPU workers" if samples[0].device == "cuda" else "GPU-pool workers, with no GPU"
    return {
        phase: interval_curve(
            f"Seconds to {phase}",
            axis,
            {at: (each.mean, each.margin or 0) for at, each in intervals(samples, phase).items()},
        )
        for phase in PHASES
    }


def markdown(samples: Sequence[Sample]) -> str:
    encoded = {phase: base64.b64encode(svg.encode()) for phase, svg in chart_svgs(samples).items()}
    images = [
        f"![Seconds to {phase}](data:image/svg+xml;base64,{svg.decode()})"
        for phase, svg in encoded.items()
    ]
    return "\n\n".join([as_markdown(caption(samples)), markdown_table(*table(samples)), *images])


def page(samples: Sequence[Sample]) -> str:
    body = [
        f"<h1>Scaling sweep</h1><p>{as_html(caption(samples))}</p>",
        f'<div class="grid">{"".join(chart_svgs(samples).values())}</div>',
        f'<h2>Seconds</h2><div class="box">{html_table(*table(samples))}</div>',
    ]
    return as_page("Scaling sweep", body)
