"""What Dask work prints and logs, on its way to the run's log. No I/O."""

import logging
from dataclasses import dataclass, field, replace

LINES_PER_SECOND = 10
LINES_AT_ONCE = 100

_LONGEST_LINE = 4000
_MOST_WAITING = 5000
_TOO_FAST = (
    f"This work writes more than {LINES_PER_SECOND} lines a second, so some are left out here. "
    "The workers' own output has them all."
)


@dataclass(frozen=True)
class LogLine:
    """One printed line or log record.

    Attributes:
        task: The Dask key of the Prefect task whose work wrote it; empty for the flow's.
        logger: The logger's name; empty for a print.
    """

    task: str
    worker: str
    logger: str
    level: int
    text: str
    time: float


@dataclass
class Throttle:
    """Lets a burst of one task's lines pass, and then a steady trickle."""

    _credit: float = LINES_AT_ONCE
    _last: float = 0
    _warned: bool = False

    def admit(self, line: LogLine) -> LogLine | None:
        """Return the line, a warning in place of the first one that is dropped, or None."""
        earned = max(line.time - self._last, 0) * LINES_PER_SECOND
        self._credit = min(self._credit + earned, LINES_AT_ONCE)
        self._last = max(self._last, line.time)
        # Chatter must not crowd out the warning or error that follows it, so those may overdraw.
        overdraft = LINES_AT_ONCE if line.level >= logging.WARNING else 0
        if line.text == _TOO_FAST or self._credit + overdraft < 1:
            first, self._warned = not self._warned, True
            notice = replace(line, logger=__name__, level=logging.WARNING, text=_TOO_FAST)
            return notice if first else None
        self._credit -= 1
        if len(line.text) > _LONGEST_LINE:
            return replace(line, text=f"{line.text[:_LONGEST_LINE]}... [cut]")
        return line


@dataclass
class LogBuffer:
    """A run's lines from all workers, until its flow fetches them."""

    _waiting: list[LogLine] = field(default_factory=list)
    _throttles: dict[str, Throttle] = field(default_factory=dict)

    def put(self, line: LogLine) -> None:
        admitted = self._throttles.setdefault(line.task, Throttle()).admit(line)
        if admitted and len(self._waiting) < _MOST_WAITING:
            self._waiting.append(admitted)

    def take(self) -> list[LogLine]:
        lines, self._waiting = self._waiting, []
        return lines
