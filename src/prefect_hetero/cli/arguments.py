"""The arguments of each command."""

import argparse
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

from prefect_hetero.cli.values import count, number_or_text, pair, port, whole

_TRACKING = "this MLflow server, or that of a hetero-mlflow Block"


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="prefect-hetero",
        description="Read on CPU workers and train on GPU workers, as Prefect flows on Dask.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=version("prefect-hetero"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, purpose: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        added.add_argument(
            "-v", "--verbose", action="store_true", help="show all logs and tracebacks"
        )
        return added

    _train(command("train", "train an XGBoost model, and save it with a report"))
    _tune(command("tune", "search for XGBoost's best parameters, and save the best model"))
    _predict(command("predict", "score rows with a saved model"))
    purpose = (
        "the scaling benchmark: time loading, fitting and predicting for each number of GPU "
        "workers (for a hyperparameter search, see `tune`)"
    )
    _sweep(sweep := command("sweep", purpose))
    _cluster_option(sweep)
    _cluster_option(
        doctor := command("doctor", "show a cluster's workers, and what does not match")
    )
    purpose = "also try each GPU worker's libraries, and train a small model across all of them"
    doctor.add_argument("--train", action="store_true", help=purpose)
    init = command("init", "write a Prefect project of flows, tasks, Blocks and deployments")
    init.add_argument("folder", nargs="?", default=".", metavar="DIR", help="(default: here)")
    _worker(command("worker", "join this machine's cores and GPUs to a cluster"))
    purpose = "start a cluster on this machine, print its address, and run until stopped"
    cluster = commands.add_parser("cluster", help="`cluster up`: " + purpose, allow_abbrev=False)
    actions = cluster.add_subparsers(required=True, metavar="ACTION")
    _cluster_up(actions.add_parser("up", help=purpose, description=purpose, allow_abbrev=False))
    return parser


def _train(parser: argparse.ArgumentParser) -> None:
    _training_options(parser, "rows to score after each round", "a parameter of XGBoost")
    purpose = "go on from an interrupted run's checkpoint in DIR"
    parser.add_argument("--resume", action="store_true", help=purpose)


def _tune(parser: argparse.ArgumentParser) -> None:
    def number(flag: str, purpose: str, default: int, kind: Callable[[str], int] = count) -> None:
        add(flag, type=kind, default=default, metavar="N", help=f"{purpose} (default: {default})")

    add = parser.add_argument_group("search").add_argument
    valid = "the rows that score each trial (default: a random fifth of DATA)"
    _training_options(parser, valid, "a parameter of XGBoost that is the same in all trials")
    add(
        "--space",
        metavar="JSON|FILE",
        help="""what to tune, such as '{"max_depth": {"low": 3, "high": 10}, "max_bin": [64, """
        "256]}' (default: the depth, learning rate, sampling and regularization, but for what "
        "--param fixes)",
    )
    number("--trials", "how many trials to run", 50)
    add("--no-prune", dest="prune", action="store_false", help="let poor trials run to their end")
    purpose = "start no trial after this time"
    add("--timeout", dest="timeout_seconds", type=count, metavar="SECONDS", help=purpose)
    purpose = "keep the search there for a later run to continue; a Secret Block may hold the URL"
    add("--study", metavar="DIR|URL|secret/NAME", help=purpose)
    add("--study-name", metavar="NAME", help="tells this search from others in the same --study")
    number("--workers-per-trial", "GPU workers that share each trial", 1)
    number("--seed", "another seed gives other trials", 0, whole)


def _training_options(parser: argparse.ArgumentParser, valid: str, param: str) -> None:
    add = parser.add_argument
    add("data", nargs="+", metavar="DATA", help="a file, folder, glob or URL of rows to train on")
    add("--label", required=True, metavar="COL", help="the column to predict")
    add("--out", required=True, metavar="DIR", help="the folder or URL for the model and report")
    add("--valid", nargs="+", metavar="DATA", help=valid)
    add("--rounds", type=count, default=100, metavar="N", help="boosting rounds (default: 100)")
    _repeated(parser, "--param", "K=V", param, pair)
    add(
        "--early-stopping",
        type=count,
        metavar="N",
        help="stop after N rounds with no better score",
    )
    _repeated(parser, "--feature", "COL", "a column to predict from (default: all others)")
    _repeated(parser, "--exclude", "COL", "a column that is not a feature")
    add("--weight", metavar="COL", help="the column of row weights")
    add("--group", metavar="COL", help="for ranking, the column that names each row's query")
    add("--positive", metavar="CLASS", help="the class of a two-class label that counts as 1")
    _missing_option(parser, "a value of the features that means 'missing', such as -999")
    add("--performance-report", action="store_true", help="also write Dask's report to DIR")
    add = parser.add_argument_group("MLflow").add_argument
    add("--tracking", metavar="URI|BLOCK", help=f"log the run and the model to {_TRACKING}")
    add("--experiment", metavar="NAME", help="the experiment, if --tracking is a URI")
    add("--model-name", metavar="NAME", help="register the model under this name")
    add("--alias", metavar="NAME", help="point this alias at the new version")
    _cluster_option(parser)
    _reading_options(parser)


def _predict(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL_DIR", help="what `train` wrote, or a URI like models:/NAME@ALIAS")
    add("data", nargs="+", metavar="DATA", help="a file, folder, glob or URL of rows to score")
    add("--out", required=True, metavar="PATH", help="where to write; its ending picks the format")
    _repeated(parser, "--keep", "COL", "a column to copy beside the prediction")
    add("--overwrite", action="store_true", help="replace earlier output, once the new is whole")
    add(
        "--output",
        choices=["class", "probability", "margin", "contributions"],
        help="what to predict (default: the model's usual prediction)",
    )
    add(
        "--escape-formulas",
        action="store_true",
        help="in CSV and TSV, put an apostrophe before text that a spreadsheet would run",
    )
    _missing_option(parser, "the value that means 'missing' to a model trained elsewhere")
    purpose = f"find models:/... on {_TRACKING} (default: MLFLOW_TRACKING_URI)"
    add("--tracking", metavar="URI|BLOCK", help=purpose)
    _cluster_option(parser)
    _reading_options(parser)


def _missing_option(parser: argparse.ArgumentParser, purpose: str) -> None:
    parser.add_argument("--missing", type=number_or_text, metavar="VALUE", help=purpose)


def _cluster_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cluster",
        metavar="ADDRESS|BLOCK",
        help="a Dask scheduler, or a cluster Block's type-slug/name (default: this machine)",
    )


def _reading_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("reading")
    add = group.add_argument
    add("--storage", metavar="BLOCK", help="type-slug/name of an HDFS or credentials Block")
    _repeated(group, "--storage-option", "K=V", "an option of the store, as fsspec takes it", pair)
    formats = "parquet, csv, json, jsonl, pickle, delta or iceberg"
    add("--format", help=f"{formats} (default: found from the content)")
    add("--version", metavar="N", help="the Delta version or Iceberg snapshot id of DATA")
    add("--catalog", metavar="NAME", help="the Iceberg catalog in which DATA names a table")
    add("--sep", help="the separator of a text file (default: found from the content)")
    add("--encoding", help="the encoding of a text file (default: found from the content)")
    add("--header", action=argparse.BooleanOptionalAction, help="whether the first row holds names")
    add("--header-after", type=count, metavar="N", help="how many lines lie above the header")
    _repeated(group, "--name", "COL", "a name for the next column, in place of any header")
    add("--decimal", metavar="MARK", help="the decimal mark: '.' or ','")
    add("--thousands", metavar="MARK", help="the mark between groups of digits")
    _repeated(group, "--na-value", "TEXT", "a cell that means 'missing'")
    add("--skip-footer", type=int, metavar="N", help="lines to drop from the end of each file")
    add("--escapechar", metavar="MARK", help="the character before a literal quote, such as \\")
    add("--quoting", action=argparse.BooleanOptionalAction, help="whether quotes enclose fields")
    _repeated(group, "--dtype", "COL=TYPE", "a column's type, such as float64 or string", pair)
    add("--prepare", metavar="MODULE:FUNCTION", help="your feature step, from frame to frame")
    add("--node-local", action="store_true", help="each host reads its own files under DATA")


def _repeated(parser: Any, flag: str, metavar: str, purpose: str, kind: Any = str) -> None:
    text = f"{purpose}; may be repeated"
    parser.add_argument(flag, action="append", default=[], type=kind, metavar=metavar, help=text)


def _sweep(parser: argparse.ArgumentParser) -> None:
    def counts(text: str) -> list[int]:
        return [count(each) for each in text.split(",")]

    def warmups(text: str) -> int:
        return 0 if text == "0" else count(text)

    def number(flag: str, purpose: str, default: int, kind: Callable[[str], int] = count) -> None:
        add(flag, type=kind, metavar="N", help=f"{purpose} (default: {default:,})")

    add = parser.add_argument
    add("data", nargs="*", metavar="DATA", help="your own rows (default: generated ones)")
    add("--label", metavar="COL", help="the column to predict in your own rows")
    add("--out", required=True, metavar="DIR", help="the folder or URL for samples and the plot")
    add(
        "--workers",
        type=counts,
        nargs="+",
        metavar="N",
        help="the numbers of GPU workers (default: 1, 2, 4 and so on, up to all)",
    )
    add("--estimator", choices=["xgboost", "forest"], help="what to fit (default: xgboost)")
    add("--grow", action="store_true", help="let the data grow with the workers")
    number("--repeats", "trials to record for each number of workers", 5)
    number("--warmups", "trials to run before those", 1, warmups)
    number("--trees", "boosting rounds, or the forest's trees", 100)
    number("--max-depth", "how deep each tree may grow", 8)
    number("--rows", "rows to generate; with --grow, for each worker", 100_000)
    number("--features", "features to generate", 20)
    add("--format", choices=["parquet", "csv"], help="of the files (default: generate parquet)")
    add("--storage", metavar="BLOCK", help="type-slug/name of an HDFS or credentials Block")


def _cluster_up(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-v", "--verbose", action="store_true", help="show all logs and tracebacks")
    add("--port", type=port, default=8786, help="the scheduler's; 0 for any (default: 8786)")
    add("--scheduler-file", metavar="FILE", help="write the address there, once the cluster is up")
    add("--no-workers", action="store_true", help="run only the scheduler here")
    add(
        "--idle-timeout",
        type=whole,
        metavar="SECONDS",
        help="stop when no flow has been connected for so long (default: never)",
    )
    add("--status-port", type=port, metavar="PORT", help="answer health checks there, over HTTP")
    _host_options(parser, "127.0.0.1")


def _worker(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "address",
        nargs="?",
        metavar="ADDRESS",
        help="the scheduler's, or the name of a hetero-existing-cluster Block",
    )
    add("--scheduler-file", metavar="FILE", help="read the address there; the file may appear late")
    add("--name", help="what the workers' names begin with (default: from the host's name)")
    add(
        "--wait",
        dest="wait_seconds",
        type=whole,
        metavar="SECONDS",
        help="how long to wait for the scheduler (default: the Block's wait_seconds, or 60)",
    )
    _host_options(parser, "the one that leads to the scheduler")


def _host_options(parser: argparse.ArgumentParser, host: str) -> None:
    add = parser.add_argument_group("workers").add_argument
    add("--block", metavar="BLOCK", help="type-slug/name of a hetero-local-cluster Block")
    add("--settings", default="{}", metavar="JSON", help="fields of that Block, which win over it")
    add("--cpu-workers", type=whole, metavar="N", help="default: as many as fill the cores")
    add("--gpu-workers", type=whole, metavar="N", help="default: one for each GPU")

    network = parser.add_argument_group("network")
    place = network.add_mutually_exclusive_group().add_argument
    place("--host", help=f"the address to listen on (default: {host})")
    place("--interface", help="or that of this network interface, such as eth0")
    add = network.add_argument
    add("--tls-ca-file", metavar="FILE", help="the cluster's certificate authority")
    add("--tls-cert-file", metavar="FILE", help="this machine's certificate")
    add("--tls-key-file", metavar="FILE", help="its key, unless the certificate's file holds it")
    add(
        "--insecure",
        action="store_true",
        help="listen beyond loopback without TLS, so that anybody there can run code",
    )
