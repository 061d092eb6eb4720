"""Draws the flows and their faults. The plan depends on the seed alone."""

import itertools
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import TypeVar

T = TypeVar("T")

STAGES = ("reading", "splitting", "matrix", "training", "scoring", "writing")
# These two are never killed, so that their memory reflects all the runs.
NEVER_KILLED = ("cpu-0", "gpu-0")
# The default of Dask's timeouts for connections. A long fault outlasts it.
DASK_TIMEOUT = 30
# Of each kind of fault that has a length, one in so many is long.
_LONG_EVERY = 10


class Kind(StrEnum):
    KILL_CPU = "kill a CPU worker"
    KILL_GPU = "kill a GPU worker"
    FREEZE_CPU = "freeze a CPU worker"
    FREEZE_GPU = "freeze a GPU worker"
    STALL_FLOW = "stall the flow"
    BUSY_SCHEDULER = "busy scheduler"
    API_OUTAGE = "API outage"


class Unseeded(StrEnum):
    SAMPLE = "sample(frac=1) before the split"
    COLUMN = "a random column before the split"
    SAMPLE_TRAIN = "sample(frac=1) after the split"


KILLS = {Kind.KILL_CPU: "cpu-1", Kind.KILL_GPU: "gpu-1"}
FREEZES = {Kind.FREEZE_CPU: ("cpu-0", "cpu-1"), Kind.FREEZE_GPU: ("gpu-0", "gpu-1")}


@dataclass(frozen=True)
class Fault:
    """One fault, and when it is due.

    Attributes:
        moment: How far into its stage it comes, as a fraction of the stage's usual time.
        in_a_row: Whether it comes `moment` seconds after the previous fault instead.
    """

    number: int
    kind: Kind
    stage: str
    moment: float
    in_a_row: bool
    worker: str | None
    seconds: float


@dataclass(frozen=True)
class FlowPlan:
    """One flow. By default it has no fault.

    Attributes:
        submits_ahead: Whether tasks get futures, or the flow waits for each result.
        min_workers: With 2, the training waits until a killed GPU worker is replaced.
    """

    number: int = 0
    shuffles: bool = True
    unseeded: Unseeded | None = None
    submits_ahead: bool = False
    min_workers: int = 1
    faults: Sequence[Fault] = ()


def flows(seed: int, start: int = 1) -> Iterator[FlowPlan]:
    """Yield flows without end, beginning with the one that has the fault numbered `start`."""
    return itertools.dropwhile(lambda plan: plan.faults[-1].number < start, _all_flows(seed))


def _all_flows(seed: int) -> Iterator[FlowPlan]:
    rng, numbers = random.Random(seed), itertools.count(1)
    pairs = _each_in_turn(rng, list(itertools.product(range(len(STAGES)), Kind)))
    followers = _each_in_turn(rng, list(Kind))
    steps = _each_in_turn(rng, [*Unseeded, *[None] * 4])
    drawn = Counter({kind: rng.randrange(_LONG_EVERY) for kind in Kind})

    def fault(kind: Kind, stage: int, in_a_row: bool = False) -> Fault:
        drawn[kind] += 1
        is_long = drawn[kind] % _LONG_EVERY == 0
        seconds = DASK_TIMEOUT + rng.uniform(2, 5) if is_long else rng.uniform(0.5, 2.5)
        worker = rng.choice(FREEZES[kind]) if kind in FREEZES else KILLS.get(kind)
        seconds *= kind not in KILLS
        return Fault(next(numbers), kind, STAGES[stage], rng.random(), in_a_row, worker, seconds)

    for number in itertools.count(1):
        faults = []
        for stage, kind in sorted(itertools.islice(pairs, rng.randint(2, 5))):
            faults.append(fault(kind, stage))
            if rng.random() < 0.2:
                again = kind in KILLS and rng.random() < 0.5
                faults.append(fault(kind if again else next(followers), stage, in_a_row=True))
        yield FlowPlan(
            number,
            shuffles=rng.random() < 0.6,
            unseeded=next(steps),
            submits_ahead=rng.random() < 0.5,
            min_workers=rng.choice([1, 2]),
            faults=faults,
        )


def _each_in_turn(rng: random.Random, choices: list[T]) -> Iterator[T]:
    """Draw without replacement, again and again, so that no choice is left out for long."""
    while True:
        yield from rng.sample(choices, len(choices))
