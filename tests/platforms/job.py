"""The script that every host of a test job runs. Its argument is the Block's fields, as JSON."""

import json
import os
import sys

from prefect import flow, task

from prefect_hetero import HeteroTaskRunner, SageMakerCluster, read_data, run_on_hosts


@task
def fail():
    raise ValueError("the task failed on purpose")


@flow
def failing():
    fail.submit().result()


@flow(task_runner=HeteroTaskRunner())
def everything(data):
    """Count the rows of each channel, then run the headline flow on them."""
    from flows.headline import headline

    counts = {
        "sharded": len(read_data.submit(f"{data}/train").result()),
        "replicated": len(read_data.submit(f"{data}/valid").result()),
        "replicated, as shards": len(read_data.submit(f"{data}/valid", node_local=True).result()),
    }
    print("COUNTS", json.dumps(counts))
    runner = HeteroTaskRunner(cluster)
    return headline.with_options(task_runner=runner)(f"{data}/train", f"{data}/valid", rounds=5)


if __name__ == "__main__":
    cluster = SageMakerCluster(**json.loads(sys.argv[1]))
    if cluster.hosts:
        run_on_hosts(cluster, failing)
    else:
        run_on_hosts(cluster, everything, data=os.path.join(cluster.root, "input", "data"))
    print("The script goes on.")
