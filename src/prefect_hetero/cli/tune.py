"""`prefect-hetero tune`."""

import argparse
import json
from pathlib import Path
from typing import Any

from prefect_hetero.cli.common import print_notices
from prefect_hetero.cli.train import print_model, training_options
from prefect_hetero.errors import HeteroError
from prefect_hetero.flows import tune_flow
from prefect_hetero.flows.search_settings import space_for
from prefect_hetero.report import search as searches
from prefect_hetero.report.current import TRIALS_FILE

_SETTINGS = (
    "trials",
    "prune",
    "timeout_seconds",
    "study",
    "study_name",
    "workers_per_trial",
    "seed",
)


def run(arguments: argparse.Namespace) -> None:
    options = training_options(arguments)
    # The flow checks it too, but only once a Prefect server has started.
    space = space_for(_read_space(arguments.space), options["params"])
    print_notices(arguments)
    settings = {name: getattr(arguments, name) for name in _SETTINGS}
    report = tune_flow(space=dict(space), **settings, **options)
    best = searches.best_parameters(report["search"])
    print(f"\n{searches.summary(report['search'])}")
    print("Its parameters: " + " ".join(f"{name}={value}" for name, value in best.items()))
    print_model(report, shows_best=bool(arguments.early_stopping))
    print(f"The trials are in {report['model'].rstrip('/')}/{TRIALS_FILE}")


def _read_space(given: str | None) -> dict[str, Any] | None:
    if given is None:
        return None
    needed = """--space needs JSON such as '{"max_depth": {"low": 3, "high": 9}}', or its file"""
    is_inline = given.lstrip().startswith(("{", "["))
    try:
        text = given if is_inline else Path(given).expanduser().read_bytes()
        space = json.loads(text, object_pairs_hook=_without_repeats)
    except OSError as error:
        raise HeteroError(f"{needed}, but {given!r} cannot be read ({error.strerror}).") from None
    except ValueError as error:
        raise HeteroError(f"{needed}, but this is not valid JSON ({error}).") from None
    if not (isinstance(space, dict) and space):
        raise HeteroError(f"{needed}, but this names no parameters.")
    return space


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    names = [name for name, _ in pairs]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise HeteroError(f"--space gives {repeated[0]!r} twice. Keep one.")
    return dict(pairs)
