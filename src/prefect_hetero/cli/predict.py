"""`prefect-hetero predict`."""

import argparse

from prefect_hetero.cli.common import flow_options, placement_table, print_notices, tracking_of
from prefect_hetero.flows import predict_flow
from prefect_hetero.models.model import Model, internals_of
from prefect_hetero.models.registry import is_model_uri
from prefect_hetero.models.scoring import check_output
from prefect_hetero.storage.stores import is_local


def run(arguments: argparse.Namespace) -> None:
    options = flow_options(arguments, arguments.data)
    if is_local(arguments.model) and not is_model_uri(arguments.model):
        # So that a wrong folder or output is refused before a server and a cluster have started.
        check_output(internals_of(Model.load(arguments.model)), arguments.output)
    print_notices(arguments)
    report = predict_flow(
        model=arguments.model,
        data=arguments.data,
        out=arguments.out,
        keep=arguments.keep,
        overwrite=arguments.overwrite,
        output=arguments.output,
        escape_formulas=arguments.escape_formulas,
        missing=arguments.missing,
        tracking=tracking_of(arguments.tracking),
        **options,
    )
    print(f"\n{placement_table(report)}\n\nWrote the predictions to {report['predictions']}")
