"""`prefect-hetero train`."""

import argparse
from typing import Any

from prefect_hetero.cli.arguments import typed
from prefect_hetero.cli.common import flow_options, placement_table, print_notices, tracking_of
from prefect_hetero.errors import HeteroError
from prefect_hetero.flows import train_flow
from prefect_hetero.training.xgboost.parameters import check_parameters


def run(arguments: argparse.Namespace) -> None:
    params = _parameters(arguments.param)
    check_parameters(params)
    options = flow_options(arguments, arguments.data + (arguments.valid or []))
    print_notices(arguments)
    report = train_flow(
        data=arguments.data,
        label=arguments.label,
        out=arguments.out,
        valid=arguments.valid,
        rounds=arguments.rounds,
        params=params,
        early_stopping_rounds=arguments.early_stopping,
        features=arguments.feature,
        exclude=arguments.exclude,
        weight=arguments.weight,
        group=arguments.group,
        positive=arguments.positive,
        missing=arguments.missing,
        resume=arguments.resume,
        performance_report=arguments.performance_report,
        tracking=tracking_of(arguments.tracking, arguments.experiment),
        model_name=arguments.model_name,
        alias=arguments.alias,
        **options,
    )
    print(f"\n{placement_table(report)}\n")
    device = {"cuda": " on GPU", "cpu": " on CPU"}.get(report["device"], "")
    best = f" (best: {report['best_iteration'] + 1})" if arguments.early_stopping else ""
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
