"""Watches the ranks of an attempt, and finds out what went wrong with them."""

import logging
import os
import pickle
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from distributed import Future, wait
from xgboost.core import XGBoostError

from prefect_hetero.clusters.versions import run_on_workers
from prefect_hetero.diagnostics.progress import log_notice
from prefect_hetero.errors import HeteroError
from prefect_hetero.placement.context import PlacementContext
from prefect_hetero.placement.scheduler import PlacementPlugin
from prefect_hetero.run_store.plugin import RunStore
from prefect_hetero.run_store.records import Notice
from prefect_hetero.training.worker_group import Crew, own_worker, pause
from prefect_hetero.training.xgboost import rank
from prefect_hetero.training.xgboost.parameters import first_line

# A dead worker shows first as its peers' broken connections, and only then to the scheduler.
_VERDICT_POLLS = 20


class WorkerLost(HeteroError):
    """A worker left in the middle of a training."""

    remedy = "If the worker's log speaks of memory, raise its limit or add GPU workers."


class Stalled(WorkerLost):
    """The ranks gave up waiting for each other, though none was lost."""

    remedy = "If a step of it can take that long on one worker, raise silence_seconds."


def await_earlier_ranks(crew: Crew, context: PlacementContext) -> None:
    """A rank whose peer was lost holds its GPU until NCCL times out, and may hang even then."""
    silence = context.ask(PlacementPlugin.silence)
    deadline, told = time.monotonic() + silence, False
    while True:
        answers = run_on_workers(context.client, rank.is_training, workers=list(crew))
        if not (stuck := [address for address, is_training in answers.items() if is_training]):
            return
        names = ", ".join(crew[address][0].name for address in stuck)
        if time.monotonic() > deadline:
            break
        if not told:
            log_notice(
                f"Training waits up to {silence:g} s for an earlier attempt to end on {names}."
            )
        told = True
        pause(context)
    found = f"An earlier attempt at training has held the GPU of {names} for over {silence:g} s"
    known = context.client.scheduler_info(n_workers=-1)["workers"]
    if not all(known[address]["nanny"] for address in stuck if address in known):
        raise HeteroError(f"{found}, and no nanny is there to end it. Restart that worker.")
    # The flow's process logs this, as this one may be about to end.
    text = f"{found}, so that worker is restarted."
    context.ask(RunStore.put_notice, Notice(logging.WARNING, text))
    own = own_worker(context)
    if others := [address for address in stuck if address not in own]:
        context.client.restart_workers(others, raise_for_error=False)
    if others != stuck:
        # Closing in good order would fail this very task. After a death it starts again instead.
        os._exit(1)
    raise WorkerLost(f"The worker {names} was restarted.")


def until_finished(
    futures: Mapping[str, Future[Any]], crew: Crew, context: PlacementContext
) -> Iterator[list[Future[Any]]]:
    """Give the unfinished futures a few times a second. Raise if a worker is lost meanwhile."""
    while pending := [future for future in futures.values() if future.status != "finished"]:
        context.check_cancelled()
        _check_alive(crew, context)
        yield pending
        with suppress(TimeoutError):
            wait(pending, timeout=0.2)


def has_failed(future: Future[Any]) -> bool:
    return future.done() and future.status != "finished"


def _check_alive(crew: Crew, context: PlacementContext) -> None:
    alive = {worker.address for worker in context.workers()}
    if lost := [worker.name for address, (worker, _) in crew.items() if address not in alive]:
        raise WorkerLost(f"The worker {lost[0]} was lost during training.")


def blame(
    futures: Mapping[str, Future[Any]], failure_note: str, crew: Crew, context: PlacementContext
) -> tuple[BaseException, str]:
    """Find the cause among the ranks' errors, most of which only report that a peer is gone."""
    for _ in range(_VERDICT_POLLS):
        _check_alive(crew, context)
        errors = [(f.exception(), at) for at, f in futures.items() if f.status == "error"]
        if causes := [(error, at) for error, at in errors if not rank.is_peers_fault(error)]:
            return causes[0]
        pause(context)
    if note := context.ask(RunStore.get_note, context.annotation.task, failure_note):
        number, text = pickle.loads(note)
        address = list(crew)[number]
        return HeteroError(f"Training failed on {crew[address][0].name}. {text}"), address
    return errors[0] if errors else (HeteroError("Training broke off: it was cancelled."), "")


def explain(error: BaseException, timeout: int | None) -> BaseException:
    if not isinstance(error, XGBoostError):
        return error
    if not rank.is_peers_fault(error):
        return HeteroError(f"XGBoost stopped: {first_line(error)}")
    if timeout and "timeout" in str(error).partition("Stack trace:")[0].lower():
        return Stalled(f"The GPU workers waited over {timeout} s for each other.")
    return HeteroError(
        f"Training broke off: {first_line(error)}. The GPU workers must be able to reach each "
        "other on any port; `prefect-hetero doctor` shows their interfaces."
    )
