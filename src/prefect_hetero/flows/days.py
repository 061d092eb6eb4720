"""The days that nightly retraining reads, and their paths and filters. No I/O."""

import datetime
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from prefect_hetero.data.filters import Condition, parse_filters
from prefect_hetero.data.formats.output import names_a_file
from prefect_hetero.errors import HeteroError
from prefect_hetero.utils.urls import redact

# The keys in `Model.notes` that record the days of a window.
TRAINING_DAYS_NOTE, VALIDATION_DAYS_NOTE = "training days", "validation days"
_DATE = re.compile(r"\{date(?::([^{}]+))?\}")
_DAY = datetime.timedelta(days=1)
_WEEK_DAYS = 7

Days = Sequence[datetime.date]


def day_of(
    given: datetime.date | None, scheduled: datetime.datetime, now: datetime.datetime, timezone: str
) -> datetime.date:
    """Return the day to train for: the one given, or else the day before the scheduled start."""
    try:
        zone = ZoneInfo(timezone)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise HeteroError(
            f"There is no time zone {timezone!r}. Name one such as 'UTC' or 'Europe/Berlin'."
        ) from None
    day = given or scheduled.astimezone(zone).date() - _DAY
    if day > (today := now.astimezone(zone).date()):
        # `latest` never moves to an earlier day, so a mistyped year would block all later runs.
        raise HeteroError(f"The date {day} is in the future: in {timezone} it is {today}.")
    return day


@dataclass(frozen=True)
class Window:
    """Consecutive days, of which the latest may be held out for validation.

    Attributes:
        column: The column that holds each row's date. Without one, each day has its own paths.
        timezone: The zone in which the days of that column are counted.
    """

    training: Days
    validation: Days
    column: str | None = None
    timezone: str = "UTC"

    @classmethod
    def ending(
        cls,
        day: datetime.date,
        window_days: int | None,
        valid_days: int | None,
        column: str | None = None,
        timezone: str = "UTC",
    ) -> Self:
        """Return the window of `window_days` days, which include the `valid_days` latest ones."""
        length, held_out = window_days or 1, valid_days or 0
        if held_out >= length:
            raise HeteroError(
                f"valid_days={held_out} leaves no day to train on, as the validation days are the "
                f"latest of the window, and it has {length}. Give `window_days` as "
                f"{held_out + 1} or more."
            )
        days = _days_up_to(day, length)
        return cls(days[: length - held_out], days[length - held_out :], column, timezone)

    @property
    def days(self) -> Days:
        return [*self.training, *self.validation]

    def check_paths(self, paths: Sequence[str]) -> None:
        """Raise unless these paths tell the window's days apart."""
        if self.column:
            return
        if not any(map(has_date, paths)):
            raise HeteroError(
                "A window of days needs {date} in `data`, as in trips/day={date}. For a table, or "
                "other data that has no path for each day, name its `date_column`."
            )
        # A short window may happen to cross the end of a month or a week.
        days = _days_up_to(self.days[-1], max(len(self.days), _WEEK_DAYS))
        for path in filter(has_date, paths):
            if len({dated(path, day) for day in days}) < len(days):
                raise HeteroError(
                    f"A window needs a path for each day, but {redact(path)} is the same on "
                    "several days. Use a format such as {date:%Y/%m/%d}, or name a `date_column`."
                )

    def paths(self, paths: Sequence[str]) -> list[str]:
        """Fill in each day of the window or, if a column tells the days apart, the last one."""
        days = self.days[-1:] if self.column else self.days
        return list(dict.fromkeys(dated(path, day) for day in days for path in paths))

    def filters(self, days: Days, others: Any, has_zone: bool) -> list[list[Condition]]:
        """Return `read_data`'s filters for the rows of these days that also pass the others."""
        assert self.column
        start, end = (
            datetime.datetime.combine(day, datetime.time(), ZoneInfo(self.timezone))
            if has_zone
            # A filter compares this with text, with a date, and with a time that has no zone.
            else day.isoformat()
            for day in (days[0], days[-1] + _DAY)
        )
        within = [(self.column, ">=", start), (self.column, "<", end)]
        return [[*group, *within] for group in parse_filters(others) or [()]]


def show_days(days: Days) -> str:
    """Describe consecutive days.

    >>> show_days([datetime.date(2026, 3, day) for day in (1, 2, 3)])
    '2026-03-01 to 2026-03-03'
    """
    return f"{days[0]} to {days[-1]}" if len(days) > 1 else str(days[0])


def has_date(path: str) -> bool:
    return bool(_DATE.search(path))


def dated(path: str, day: datetime.date) -> str:
    """Fill in `{date}`, or `{date:FORMAT}` as `strftime` takes it.

    >>> dated("s3://lake/{date:%Y/%m}/day={date}/", datetime.date(2026, 3, 1))
    's3://lake/2026/03/day=2026-03-01/'
    """
    filled = _DATE.sub(lambda found: day.strftime(found[1] or "%Y-%m-%d"), path)
    if re.search(r"\{\s*date\b", filled, re.IGNORECASE):
        raise HeteroError(
            f"{redact(path)} has a placeholder that is neither {{date}} nor {{date:FORMAT}}."
        )
    return filled


def marker_folder(path: str) -> str:
    """Return the folder whose `_SUCCESS` file marks a file, folder or glob as complete.

    >>> marker_folder("lake/day=1/*/part-*.csv"), marker_folder("a/b.csv.gz"), marker_folder("a/")
    ('lake/day=1', 'a', 'a')
    """
    if wildcard := re.search(r"[*?[]", path):
        path = path[: wildcard.start()]
    elif path.endswith("/") or not names_a_file(path):
        return path.rstrip("/") or "/"
    return path.rpartition("/")[0] or ("/" if path.startswith("/") else ".")


def _days_up_to(last: datetime.date, count: int) -> list[datetime.date]:
    return [last - _DAY * before for before in reversed(range(count))]
