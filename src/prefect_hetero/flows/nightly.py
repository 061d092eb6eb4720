"""The decisions of nightly retraining: which day, and whether `latest` moves. No I/O."""

import json
import math
import re
from dataclasses import asdict, dataclass
from datetime import date, datetime, timedelta
from typing import Self
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from prefect_hetero.data.encoding import names_a_file
from prefect_hetero.errors import HeteroError
from prefect_hetero.utils.urls import redact

FORMAT_VERSION = 1

_DATE = re.compile(r"\{date(?::([^{}]+))?\}")


@dataclass(frozen=True)
class Latest:
    """The content of the file `latest`.

    Attributes:
        folder: The current model's folder, from the folder that holds this file.
        day: The day that it was trained for.
        started: When its run began. Of two runs for one day, the later one counts.
    """

    folder: str
    day: date
    started: datetime

    def follows(self, other: "Latest") -> bool:
        return (self.day, self.started) >= (other.day, other.started)

    def to_bytes(self) -> bytes:
        content = {"format_version": FORMAT_VERSION, **asdict(self)}
        return json.dumps(content, indent=1, default=lambda when: when.isoformat()).encode()

    @classmethod
    def from_bytes(cls, stored: bytes, where: str) -> Self:
        try:
            content = json.loads(stored)
            if content["format_version"] > FORMAT_VERSION:
                raise HeteroError(f"{where} is from a newer release. Upgrade prefect-hetero.")
            started = datetime.fromisoformat(content["started"]).astimezone()
            return cls(str(content["folder"]), date.fromisoformat(content["day"]), started)
        except (ValueError, KeyError, TypeError) as error:
            raise HeteroError(
                f"{where} is not the file that nightly retraining writes ({error!r}). "
                "Move it away, or choose another output folder."
            ) from None


def day_of(given: date | None, scheduled: datetime, now: datetime, timezone: str) -> date:
    """Return the day to train for: the one given, or else the day before the scheduled start."""
    try:
        zone = ZoneInfo(timezone)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise HeteroError(
            f"There is no time zone {timezone!r}. Name one such as 'UTC' or 'Europe/Berlin'."
        ) from None
    day = given or scheduled.astimezone(zone).date() - timedelta(days=1)
    if day > (today := now.astimezone(zone).date()):
        # As `latest` never moves back, a mistyped year would hold it for good.
        raise HeteroError(f"The date {day} is still to come: in {timezone} it is {today}.")
    return day


def dated(path: str, day: date) -> str:
    """Fill in `{date}`, or `{date:FORMAT}` as `strftime` takes it.

    >>> dated("s3://lake/{date:%Y/%m}/day={date}/", date(2026, 3, 1))
    's3://lake/2026/03/day=2026-03-01/'
    """
    filled = _DATE.sub(lambda found: day.strftime(found[1] or "%Y-%m-%d"), path)
    if re.search(r"\{\s*date\b", filled, re.IGNORECASE):
        raise HeteroError(
            f"{redact(path)} has a placeholder that is neither {{date}} nor {{date:FORMAT}}."
        )
    return filled


def marker_folder(path: str) -> str:
    """Return the folder in which `_SUCCESS` says that a file, folder or glob is complete.

    >>> marker_folder("lake/day=1/*/part-*.csv"), marker_folder("a/b.csv.gz"), marker_folder("a/")
    ('lake/day=1', 'a', 'a')
    """
    if wildcard := re.search(r"[*?[]", path):
        path = path[: wildcard.start()]
    elif path.endswith("/") or not names_a_file(path):
        return path.rstrip("/") or "/"
    return path.rpartition("/")[0] or ("/" if path.startswith("/") else ".")


def is_good_enough(metric: str, new: float, current: float, tolerance: float) -> bool:
    """Say whether a score is no worse than the current one, give or take a share of it."""
    if not math.isfinite(new) or not math.isfinite(current):
        return math.isfinite(new)
    loss = current - new if metric in ("auc", "accuracy") else new - current
    return loss <= tolerance * abs(current)
