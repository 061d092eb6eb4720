"""`prefect-hetero train`."""

import argparse
from typing import Any

from prefect_hetero.cli.common import flow_options, placement_table, print_notices, tracking_of
from prefect_hetero.cli.values import typed
from prefect_hetero.errors import HeteroError
from prefect_hetero.flows import train_flow
from prefect_hetero.training.xgboost.parameters import check_parameters

_SAME_NAME = (
    *("data", "label", "out", "valid", "rounds", "exclude", "weight", "group", "positive"),
    *("missing", "performance_report", "model_name", "alias"),
)


def run(arguments: argparse.Namespace) -> None:
    options = training_options(arguments)
    print_notices(arguments)
    report = train_flow(resume=arguments.resume, **options)
    print(f"\n{placement_table(report)}\n")
    print_model(report, shows_best=bool(arguments.early_stopping))


def training_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the flow's parameters for the flags that `train` and `tune` share."""
    params = _parameters(arguments.param)
    check_parameters(params)
    return {
        **flow_options(arguments, arguments.data + (arguments.valid or [])),
        **{name: getattr(arguments, name) for name in _SAME_NAME},
        "params": params,
        "early_stopping_rounds": arguments.early_stopping,
        "features": arguments.feature,
        "tracking": tracking_of(arguments.tracking, arguments.experiment),
    }


def print_model(report: dict[str, Any], shows_best: bool) -> None:
    device = {"cuda": " on GPU", "cpu": " on CPU"}.get(report["device"], "")
    best = f" (best: {report['best_iteration'] + 1})" if shows_best else ""
    print(f"Trained {report['rounds']} rounds{best} on {report['rows']:,} rows{device}.")
    for name, metrics in report["metrics"].items():
        print(f"{name}: " + ", ".join(f"{m} {float(value):.4f}" for m, value in metrics.items()))
    print(f"Saved the model in {report['model']}")
    if logged := report.get("mlflow"):
        print(f"Logged {logged['model_uri']} to the MLflow run {logged['url'] or logged['run_id']}")


def _parameters(pairs: list[tuple[str, str]]) -> dict[str, Any]:
    params: dict[str, Any] = {}
    for name, text in pairs:
        value = typed(text)
        if name == "eval_metric":
            metrics = value if isinstance(value, list) else text.split(",")
            value = params.get(name, []) + metrics
        elif params.get(name, value) != value:
            raise HeteroError(
                f"--param {name} is given as {params[name]} and as {value}. Keep one."
            )
        elif isinstance(value, list) and name.endswith("_constraints"):
            value = text.replace("[", "(").replace("]", ")") if name[0] == "m" else text
        params[name] = value
    return params
