"""Holds a cluster until it is killed. Its arguments are a Block's class and its fields, as JSON."""

import json
import signal
import sys

import prefect_hetero
from prefect_hetero.clusters.lifecycle import open_cluster

if __name__ == "__main__":
    with open_cluster(getattr(prefect_hetero, sys.argv[1])(**json.loads(sys.argv[2]))):
        print("The cluster is up.", flush=True)
        signal.pause()
