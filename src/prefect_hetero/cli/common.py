"""What the commands share."""

import argparse
import logging
import os
import sys
from typing import Any

from prefect.blocks.fields import SecretDict

from prefect_hetero.cli.values import typed
from prefect_hetero.clusters.base import ClusterBlock
from prefect_hetero.clusters.choice import cluster_in_text
from prefect_hetero.clusters.existing import ExistingCluster
from prefect_hetero.diagnostics.monitor import news
from prefect_hetero.errors import HeteroError
from prefect_hetero.report.placement import PlacementReport, TaskRow
from prefect_hetero.storage.mlflow.block import MLflowTracking, tracking_block
from prefect_hetero.storage.stores import is_local

# These look like numbers now and then, but are always text.
_TEXT_OPTIONS = ("key", "secret", "token", "user", "username", "password")


def cluster_of(arguments: argparse.Namespace) -> ClusterBlock | str | None:
    """Return the Block, or the Block's name, that --cluster stands for."""
    given: str | None = arguments.cluster
    if given is None:
        return None
    found = cluster_in_text(given) or (ExistingCluster(address=given) if ":" in given else None)
    if found is None:
        raise HeteroError(
            f"--cluster needs an address such as tcp://head:8786, or a Block's name such as "
            f"hetero-existing-cluster/prod, but is {given!r}."
        )
    return found if isinstance(found, str) else found.model_copy(update={"wait_seconds": 20})


def tracking_of(given: str | None, experiment: str | None = None) -> MLflowTracking | str | None:
    """Return the Block, or the Block's name, that --tracking and --experiment stand for."""
    if given and ":" in given:
        block = tracking_block(given, "--tracking")
        return block.model_copy(update={"experiment": experiment}) if experiment else block
    if experiment:
        raise HeteroError("--experiment needs a URI as --tracking. A Block names its own.")
    return given


def flow_options(arguments: argparse.Namespace, paths: list[str]) -> dict[str, Any]:
    """Return the parameters that both ready-made flows take, once the data is known to be there."""
    if arguments.cluster is None and arguments.catalog is None:
        # A mistyped path need not wait for a cluster to start.
        for path in paths:
            plain = is_local(path) and "://" not in path and not set(path) & set("*?[")
            if plain and not os.path.exists(os.path.expanduser(path)):
                raise HeteroError(f"There is no file or folder {path!r} (in {os.getcwd()}).")
    secrets = {k: v if k in _TEXT_OPTIONS else typed(v) for k, v in arguments.storage_option}
    reading = {
        "format": arguments.format,
        "version": arguments.version,
        "catalog": arguments.catalog,
        "escapechar": arguments.escapechar,
        "quoting": arguments.quoting,
        "sep": arguments.sep and arguments.sep.replace("\\t", "\t"),
        "encoding": arguments.encoding,
        "header": arguments.header_after or arguments.header,
        "names": arguments.name or None,
        "decimal": arguments.decimal,
        "thousands": arguments.thousands,
        "na_values": arguments.na_value or None,
        "skip_footer": arguments.skip_footer,
        "dtypes": dict(arguments.dtype) or None,
        "node_local": arguments.node_local or None,
    }
    return {
        "cluster": cluster_of(arguments),
        "prepare": arguments.prepare,
        "storage": arguments.storage,
        "storage_options": SecretDict(secrets) if secrets else None,
        "read_options": {name: value for name, value in reading.items() if value is not None},
    }


def print_notices(arguments: argparse.Namespace) -> None:
    """Print the run's notices. With --verbose, the full log shows them already."""
    if not arguments.verbose:
        news.setLevel(logging.INFO)
        news.addHandler(_Printer())


def placement_table(report: dict[str, Any]) -> str:
    return str(PlacementReport([TaskRow(**row) for row in report["placement"]["tasks"]], [], []))


class _Printer(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        # The stream is looked up each time, as progress bars replace it while they show.
        print(prefix + record.getMessage(), file=sys.stderr)
