"""`prefect-hetero sweep`."""

import argparse

from prefect_hetero.cli.common import cluster_of, print_notices
from prefect_hetero.clusters.local import LocalMixedCluster
from prefect_hetero.errors import HeteroError
from prefect_hetero.flows import sweep_results
from prefect_hetero.flows.sweep import sweep_flow
from prefect_hetero.utils.urls import redact

_SETTINGS = (
    *("data", "label", "estimator", "grow", "repeats", "warmups", "trees", "max_depth"),
    *("rows", "features", "format", "storage"),
)


def run(arguments: argparse.Namespace) -> None:
    if bool(arguments.data) != bool(arguments.label):
        raise HeteroError("Your own DATA and its --label go together. Give both, or neither.")
    if arguments.data and (arguments.rows or arguments.features):
        raise HeteroError("--rows and --features describe generated rows. Leave them or DATA out.")
    workers = [count for counts in arguments.workers or () for count in counts]
    cluster = cluster_of(arguments)
    if cluster is None and workers:
        cluster = LocalMixedCluster(gpu_workers=max(workers))
    given = {name: value for name in _SETTINGS if (value := getattr(arguments, name)) is not None}
    print_notices(arguments)
    found = sweep_flow(arguments.out, workers, cluster=cluster, **given)

    taken = [sweep_results.Sample(**each) for each in found]
    header, rows = sweep_results.table(taken)
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    print(f"\n{sweep_results.caption(taken)}\n")
    for row in (header, *rows):
        print(*(cell.rjust(width) for cell, width in zip(row, widths, strict=True)), sep="  ")
    folder = redact(arguments.out).rstrip("/")
    samples, plot = sweep_results.SAMPLES_FILE, sweep_results.PLOT_FILE
    print(f"\nThe samples are in {folder}/{samples}, and the plot in {folder}/{plot}")
