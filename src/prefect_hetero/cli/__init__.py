"""The `prefect-hetero` command. Nothing heavy is imported until the arguments are known good."""

import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from prefect_hetero.cli.arguments import build_parser
from prefect_hetero.cli.hints import flag_hint
from prefect_hetero.errors import HeteroError


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return the exit code."""
    arguments = build_parser().parse_args(argv)
    # The first temporary server creates its database, which takes long on a small machine.
    os.environ.setdefault("PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS", "120")
    if not arguments.verbose:
        os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
        os.environ.setdefault("DASK_LOGGING__DISTRIBUTED", "critical")
    try:
        return int(import_module(f"{__name__}.{arguments.command}").run(arguments) or 0)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 128 + signal.SIGINT
    except Exception as error:
        if arguments.verbose:
            raise
        print(f"Error: {_explain(error)}", file=sys.stderr)
        return 1


def _explain(error: Exception) -> str:
    if isinstance(error, HeteroError):
        return f"{error}{flag_hint(str(error))}"
    if str(error).startswith("Failed to reach API"):
        return f"{error} Start that Prefect server, or unset PREFECT_API_URL to run without one."
    lines = str(error).strip().splitlines()[:6]
    return "\n".join([f"{type(error).__name__}:", *lines, "Run with --verbose for the traceback."])
