"""A sweep's plan, its samples as CSV, and their statistics. No I/O."""

import csv
import io
import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass, fields

from prefect_hetero.errors import HeteroError
from prefect_hetero.report.text import plain

FILE = "samples.csv"
PHASES = ("load", "fit", "predict")
_FORMAT_VERSION = 1


@dataclass(frozen=True)
class Sample:
    """One timed trial, and a line of the file."""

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
    """A mean, and the margin of its 95% confidence interval, which one value does not have."""

    mean: float
    margin: float | None

    @classmethod
    def of(cls, values: Sequence[float]) -> "Interval":
        """Use Student's t, as the samples are few.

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


def usual_counts(most: int) -> list[int]:
    """Double the workers up to the whole pool.

    >>> usual_counts(1), usual_counts(4), usual_counts(6)
    ([1], [1, 2, 4], [1, 2, 4, 6])
    """
    return sorted({most, *(2**power for power in range(most.bit_length()))})


def paths_for(paths: Sequence[str], count: int, most: int) -> list[str]:
    """Return the paths that `count` workers read, when the data grows with the workers.

    >>> paths_for(["a", "b", "c", "d", "e"], count=1, most=2)
    ['a', 'b']
    """
    if len(paths) < most:
        raise HeteroError(
            f"For the data to grow to {most} workers, it must be given as at least {most} paths of "
            f"about the same size, not as {len(paths)}. List the files one by one."
        )
    return list(paths[: len(paths) // most * count])


def appended(earlier: bytes, samples: Iterable[Sample], where: str) -> bytes:
    """Return a file's content with more samples. Refuse a file that is not ours."""
    header = ["format_version", *(field.name for field in fields(Sample))]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    if not earlier.strip():
        earlier = b""
        writer.writerow(header)
    elif next(csv.reader(earlier.decode("utf-8-sig", "replace").splitlines())) != header:
        raise HeteroError(
            f"{FILE} in {where} has other columns than a sweep's, so samples cannot be added to "
            "it. Move it away, or choose another folder."
        )
    elif not earlier.endswith(b"\n"):
        earlier += b"\n"
    writer.writerows([_FORMAT_VERSION, *map(_cell, astuple(sample))] for sample in samples)
    return earlier + text.getvalue().encode()


def intervals(samples: Sequence[Sample], phase: str) -> dict[int, Interval]:
    """Return a phase's seconds by the number of GPU workers, in rising order."""
    return {
        count: Interval.of(
            [getattr(each, f"{phase}_seconds") for each in samples if each.gpu_workers == count]
        )
        for count in sorted({each.gpu_workers for each in samples})
    }


def _cell(value: object) -> object:
    """A spreadsheet must not take text for a formula."""
    if not isinstance(value, str):
        return value
    text = plain(value)
    return "'" * text.lstrip().startswith(("=", "+", "-", "@")) + text
