"""Runs the headline flow from a Kerberized HDFS that it starts on this machine."""

import os
import sys
import tempfile
from pathlib import Path

# Prefect reads these when it is imported.
os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "ERROR")
os.environ.setdefault("PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS", "120")

from flows.headline import headline
from prefect_hetero import HDFS
from tasks.generated import generate
from tests.hdfs.home import Unavailable, fetch
from tests.hdfs.minihdfs import MiniHDFS
from tests.hdfs.upload import upload


def main():
    print("Starting a KDC, a NameNode and a DataNode. They are downloaded once.", flush=True)
    try:
        home = fetch()
    except Unavailable as error:
        sys.exit(str(error))
    with tempfile.TemporaryDirectory() as scratch, MiniHDFS(home, Path(scratch, "hdfs")) as hdfs:
        os.environ.update(hdfs.env)
        lake = HDFS(host="127.0.0.1", port=hdfs.port, keytab=hdfs.keytab("alice"))
        print("Writing 200 Parquet files of 1,000 made-up rows each, as alice.", flush=True)
        generate(Path(scratch, "train"), files=200, rows=1_000)
        generate(Path(scratch, "valid"), files=4, rows=5_000, seed=1)
        for name in ("train", "valid"):
            upload(lake.filesystem(), Path(scratch, name), f"/{name}")
        print(f"Running the flow on {hdfs.url}/train, with alice's keytab.", flush=True)
        train, valid = f"{hdfs.url}/train", f"{hdfs.url}/valid"
        model = headline(train, valid, rounds=30, max_depth=6, show_placement=True, storage=lake)
    print(f"AUC on 20,000 other generated rows: {model.history['valid']['auc'][-1]:.4f}")


if __name__ == "__main__":
    main()
