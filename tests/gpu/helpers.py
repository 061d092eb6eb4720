"""What the tests on GPUs share."""

from collections import Counter

from prefect import flow


def run(cluster, body, **settings):
    """Run a function as a flow on a cluster that must have GPUs."""
    return flow(body, name="on-gpus", task_runner=cluster.runner(require_gpu=True, **settings))()


def gpu_workers(cluster):
    """Return the GPU workers' addresses by name."""
    named = {name: address for address, name in cluster.workers().items()}
    return {name: named[name] for name in sorted(named) if name.startswith("gpu")}


def layout(cluster, matrix):
    """Count a matrix's rows by their worker, and by the type of the arrays that hold them."""

    def look(keys, dask_worker):
        arrays = [dask_worker.data[key]["data"] for key in keys]
        return [(dask_worker.name, type(each).__module__, len(each)) for each in arrays]

    rows, places = Counter(), {"cupy": "gpu", "numpy": "host", "prefect_hetero": "disk"}
    for address, futures in matrix.worker_map.items():
        found = cluster.client.run(look, [future.key for future in futures], workers=[address])
        for worker, module, count in found[address]:
            rows[worker, places[module.partition(".")[0]]] += count
    return dict(rows)
