"""`prefect-hetero predict`."""

import argparse

from prefect_hetero.cli.common import flow_options, placement_table, print_notices
from prefect_hetero.flows import predict_flow
from prefect_hetero.models.model import Model
from prefect_hetero.storage.stores import is_local


def run(arguments: argparse.Namespace) -> None:
    options = flow_options(arguments, arguments.data)
    if is_local(arguments.model):
        # So that a wrong folder is refused before a server and a cluster have started.
        Model.load(arguments.model)
    print_notices(arguments)
    report = predict_flow(
        model=arguments.model,
        data=arguments.data,
        out=arguments.out,
        keep=arguments.keep,
        overwrite=arguments.overwrite,
        **options,
    )
    print(f"\n{placement_table(report)}\n\nWrote the predictions to {report['predictions']}")
