"""What the soak test has seen, and the tables and targets that it prints."""

import statistics
from collections import Counter
from dataclasses import dataclass, field
from enum import StrEnum

from benchmarks.measuring import Targets
from benchmarks.soak.faults import Hit
from benchmarks.soak.plan import DASK_TIMEOUT, NEVER_KILLED, STAGES, Kind

# Smaller changes in a process's memory are allocator noise.
FLAT_MB = 30


class Problem(StrEnum):
    HANG = "Flows that hung"
    FAILED = "Healthy flows that failed"
    WRONG = "Faults in a model or in its output"
    LEFT = "Things left behind"
    STATE = "Wrong states in Prefect"
    BYSTANDER = "Disturbances of the plain Dask client"


@dataclass
class Report:
    """The counts of a whole soak test.

    Attributes:
        refused: Flows with an unseeded step that lost a worker, and said "is not deterministic".
        memory: MB by process after each flow, and in `control` after each plain Dask job.
    """

    hits: list[Hit] = field(default_factory=list)
    problems: Counter[Problem] = field(default_factory=Counter)
    flows: int = 0
    unseeded: int = 0
    refused: int = 0
    memory: list[dict[str, float]] = field(default_factory=list)
    control: list[dict[str, float]] = field(default_factory=list)

    def note(self, problem: Problem, details: str) -> None:
        self.problems[problem] += 1
        print(f"  {problem.name}: {details}", flush=True)

    def print(self, targets: Targets) -> None:
        columns = [*STAGES, "all", f"over {DASK_TIMEOUT} s", "in a row", "ran the task"]
        print(f"\n| Fault | {' | '.join(columns)} |\n|{'---|' * (1 + len(columns))}")
        rows = {kind: [hit for hit in self.hits if hit.fault.kind is kind] for kind in Kind}
        for name, hits in (rows | {"all": self.hits}).items():
            counts = [sum(hit.stage == stage for hit in hits) for stage in STAGES]
            counts += [len(hits), sum(hit.fault.seconds > DASK_TIMEOUT for hit in hits)]
            counts += [sum(hit.fault.in_a_row for hit in hits), sum(hit.on_task for hit in hits)]
            print(f"| {name} | {' | '.join(map(str, counts))} |")
        print(
            f"\n{self.flows} flows. Of the {self.unseeded} with an unseeded step, {self.refused} "
            "lost a worker and said that a step is not deterministic."
        )
        for problem in Problem:
            targets.at_most(problem, self.problems[problem], 0)
        if not self.memory:
            return
        ours, plain = _growth(self.memory), _growth(self.control)
        plain_scheduler = plain.pop("scheduler")
        for name in (*NEVER_KILLED, "scheduler"):
            allowed = plain_scheduler if name == "scheduler" else max(plain.values())
            what = f"{name} grew by {ours[name]:.0f} MB, and in plain Dask by {allowed:.0f} MB"
            targets.at_most(f"{what}. MB more", ours[name] - max(allowed, 0), FLAT_MB)


def _growth(samples: list[dict[str, float]]) -> dict[str, float]:
    """Compare the last fifth of the samples with the second, by when all code has been loaded."""
    fifth = max(len(samples) // 5, 1)
    early, late = samples[fifth : 2 * fifth] or samples, samples[-fifth:]
    return {
        name: statistics.median(each[name] for each in late)
        - statistics.median(each[name] for each in early)
        for name in samples[0]
    }
