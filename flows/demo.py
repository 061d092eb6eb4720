"""Runs the headline flow on generated data and a local cluster: `python -m flows.demo`."""

import os
import tempfile
from pathlib import Path

# Prefect reads these when it is imported.
os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "ERROR")
# On a new database, the telemetry of a temporary server can fail, and print a traceback.
os.environ.setdefault("PREFECT_SERVER_ANALYTICS_ENABLED", "false")
os.environ.setdefault("PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS", "120")

from flows.headline import headline
from tasks.generated import generate


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        train, valid = Path(scratch, "train"), Path(scratch, "valid")
        print("Generating a data set: 200 Parquet files of 1,000 synthetic rows each.", flush=True)
        generate(train, files=200, rows=1_000)
        generate(valid, files=4, rows=5_000, seed=1)
        print("Starting a mixed cluster on this machine, and running the flow.", flush=True)
        model = headline(str(train), str(valid), rounds=30, max_depth=6, show_placement=True)
    print(f"AUC on 20,000 other generated rows: {model.history['valid']['auc'][-1]:.4f}")


if __name__ == "__main__":
    main()
