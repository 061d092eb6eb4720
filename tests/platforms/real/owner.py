"""Holds a cluster until it is killed. Its arguments are a Block's class and its fields, as JSON."""

import json
import signal
import sys

import prefect_hetero

if __name__ == "__main__":
    with getattr(prefect_hetero, sys.argv[1])(**json.loads(sys.argv[2]))._open():
        print("The cluster is up.", flush=True)
        signal.pause()
