"""Runs flows on one cluster, under faults that a seeded generator draws.

Exits with 1 if a flow hangs, fails for no reason, gives a wrong model or leaves anything behind,
if a plain Dask client is disturbed, or if memory grows by more than it does in plain Dask.
"""

import argparse
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path

from distributed import Client
from prefect.settings import PREFECT_API_URL

from benchmarks.job import FEATURES
from benchmarks.measuring import Targets, hardware
from benchmarks.services import prefect_server, warm_cluster
from benchmarks.soak import checks, control, pipeline
from benchmarks.soak.bystander import Bystander
from benchmarks.soak.faults import ApiRelay, Hit, Injector
from benchmarks.soak.pipeline import DONE, Markers, Result
from benchmarks.soak.plan import KILLS, STAGES, FlowPlan, flows
from benchmarks.soak.report import Problem, Report
from prefect_hetero.utils.waiting import wait_until

CLUSTER = {"cpu_workers": 2, "gpu_workers": 2, "gpu_threads": 1, "visible_devices": []}
WORKERS = ("cpu-0", "cpu-1", "gpu-0", "gpu-1")
# Beyond the length of its faults. It exceeds the default `silence_seconds`, at which a run fails.
HANG_SECONDS = 240
CLEAN_UP_SECONDS = 30


class Hang(Exception):
    pass


class Soak:
    """The services of one soak test, which last until `stack` is closed."""

    def __init__(self, stack: ExitStack) -> None:
        enter = stack.enter_context
        self.scratch = Path(enter(tempfile.TemporaryDirectory()))
        self.source, self.outputs = self.scratch / "source", self.scratch / "outputs"
        self.outputs.mkdir()
        self.report, self.models = Report(), checks.ModelCheck(pipeline.generate(self.source))
        enter(prefect_server())
        self.relay = enter(ApiRelay(PREFECT_API_URL.value()))
        self.address = enter(warm_cluster(**CLUSTER))
        self.client = enter(Client(self.address, set_as_default=False))
        self.plain_client = enter(control.plain_cluster())
        self.plain_jobs = enter(ThreadPoolExecutor(1))
        self.flows = enter(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
        self.flow_pid = self.flows.submit(pipeline.start_process).result()
        stack.callback(os.kill, self.flow_pid, signal.SIGKILL)
        self.injector = Injector(self.client, self.relay, self.flow_pid)
        self.bystander = enter(Bystander(self.address))
        # The shortest time that each stage has taken, so that a fault seldom comes too late.
        self.stage_seconds = dict.fromkeys(STAGES, float("inf"))
        self.known_leftovers: set[str] = set()
        self.ended: list[tuple[FlowPlan, Result]] = []

    def run(self, plan: FlowPlan) -> None:
        """Run one flow under its faults, with the control's job beside it, and check it."""
        markers, output = Markers(self.scratch / str(plan.number)), self.outputs / str(plan.number)
        markers.folder.mkdir()
        job = (str(self.source), str(self.scratch / "plain"), FEATURES, pipeline.PARAMS)
        plain_job = self.plain_jobs.submit(
            control.plain_job, self.plain_client, *job, pipeline.ROUNDS
        )
        start = time.monotonic()
        result, hits = self._run_flow(plan, markers, output)
        took = time.monotonic() - start
        if not wait_until(lambda: all(map(self.injector.pid_of, WORKERS)), HANG_SECONDS):
            raise Hang("A killed worker was not replaced.")
        self._check(plan, result, hits, output)
        plain_job.result(HANG_SECONDS)
        memory, plain = control.memory(self.client), control.memory(self.plain_client)
        if plan.faults:
            self.report.flows += 1
            self.report.unseeded += bool(plan.unseeded)
            self.report.memory.append(memory)
            self.report.control.append(plain)
        elif result.error:
            raise RuntimeError("A flow failed without any fault.")
        if not result.error:
            for stage, following in pairwise((*STAGES, DONE)):
                seconds = markers.began(following) - markers.began(stage)
                self.stage_seconds[stage] = min(self.stage_seconds[stage], seconds)
        ours, others = (
            ", ".join(f"{name} {size:.0f}" for name, size in sorted(each.items()))
            for each in (memory, plain)
        )
        print(f"  {took:.1f} s. MB: {ours}; in plain Dask: {others}", flush=True)

    def _run_flow(self, plan: FlowPlan, markers: Markers, output: Path) -> tuple[Result, list[Hit]]:
        deadline = time.monotonic() + HANG_SECONDS + sum(each.seconds for each in plan.faults)
        arguments = (self.relay.url, self.address, plan, str(self.source), str(output), markers)
        running, hits = self.flows.submit(pipeline.run_flow, *arguments), []

        def has_ended() -> bool:
            if not running.done() and time.monotonic() > deadline:
                # The flow's process prints the stack of each of its threads.
                os.kill(self.flow_pid, signal.SIGUSR1)
                print(*self.client.run_on_scheduler(checks.unfinished_tasks), sep="\n")
                raise Hang(f"In {markers.current()}. Workers run: {self.client.call_stack()}")
            return running.done()

        for hit in self.injector.run(plan, markers, self.stage_seconds, has_ended):
            print(f"  {hit}", flush=True)
            hits.append(hit)
            self.report.hits.append(hit)
        wait_until(has_ended)
        return running.result(), hits

    def _check(self, plan: FlowPlan, result: Result, hits: list[Hit], output: Path) -> None:
        note = self.report.note
        may_refuse = plan.unseeded and any(hit.fault.kind in KILLS for hit in hits)
        if not result.error:
            for problem in self.models.problems(plan, result, output):
                note(Problem.WRONG, problem)
        elif may_refuse and "is not deterministic" in result.error:
            self.report.refused += 1
            print("  It said that a step is not deterministic.")
            if output.exists():
                note(Problem.WRONG, "The flow failed, but its output is there.")
        else:
            note(Problem.FAILED, result.error)

        def left() -> set[str]:
            return checks.left_behind(self.client, self.outputs) - self.known_leftovers

        if not wait_until(lambda: not left(), CLEAN_UP_SECONDS, interval=0.3):
            note(Problem.LEFT, str(sorted(found := left())))
            self.known_leftovers |= found
            for event in self.client.story(*(name.partition(": ")[2] for name in found)):
                print(f"    {event}")
        self.ended.append((plan, result))
        while self.bystander.problems:
            note(Problem.BYSTANDER, self.bystander.problems.pop(0))

    def check_states(self) -> None:
        """This comes last, because states that an outage held back reach Prefect late."""

        def wrong() -> list[str]:
            self.ended = [each for each in self.ended if checks.wrong_states(*each)]
            return [f"flow {each[0].number}: {checks.wrong_states(*each)}" for each in self.ended]

        wait_until(lambda: not wrong(), CLEAN_UP_SECONDS, interval=1)
        for states in wrong():
            self.report.note(Problem.STATE, states)


def describe(plan: FlowPlan) -> str:
    traits = [plan.shuffles and "a shuffle", plan.unseeded, plan.submits_ahead and "submits ahead"]
    traits.append(f"min_workers={plan.min_workers}")
    faults = f"faults {plan.faults[0].number} to {plan.faults[-1].number}"
    return f"flow {plan.number}, {faults}: {', '.join(filter(None, traits))}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=150, help="how many must hit a running flow")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--start", type=int, default=1, metavar="N", help="begin with the flow that has fault N"
    )
    given = parser.parse_args()
    print(hardware(), flush=True)
    start, targets, plans = time.monotonic(), Targets(), flows(given.seed, given.start)
    with ExitStack() as stack:
        soak = Soak(stack)
        report, plan = soak.report, next(plans)
        try:
            print("Two flows with no fault", flush=True)
            soak.run(FlowPlan(-1, shuffles=False))
            soak.run(FlowPlan(0, submits_ahead=True))
            while len(report.hits) < given.faults:
                print(describe(plan), flush=True)
                soak.run(plan)
                plan = next(plans)
            soak.check_states()
        except Hang as hang:
            report.note(Problem.HANG, str(hang))
        finally:
            print(f"To continue: --seed {given.seed} --start {plan.faults[0].number}")
            report.print(targets)
        targets.at_least("Jobs of the plain Dask client", soak.bystander.jobs, report.flows)
        aucs, usual = soak.models.aucs or [float("nan")], soak.models.usual_auc
        print(f"AUC: {min(aucs):.4f} to {max(aucs):.4f}. In one process: {usual:.4f}.")
        print(f"It took {(time.monotonic() - start) / 60:.1f} minutes.", flush=True)
    return targets.missed


if __name__ == "__main__":
    sys.exit(main())
