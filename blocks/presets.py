"""Blocks to start from. `python -m blocks.save` saves them; after that, edit them in the UI."""

from collections.abc import Callable

from prefect.blocks.core import Block

from prefect_hetero import HDFS, ExistingCluster, LocalMixedCluster, MLflowTracking, RMMConfig


def save_presets(save: Callable[[str, Block], Block]) -> None:
    """Pass each preset to `save`, which returns the Block that ends up stored under that name."""
    # For a GPU that other programs use too: memory is released as soon as it is free.
    shared_gpu = save("shared-card", RMMConfig(async_alloc=True, maximum_pool_size=0.5))
    # A pool makes cuDF and CuPy faster, but XGBoost allocates outside it and needs the rest.
    dedicated_gpu = save("dedicated-card", RMMConfig(pool_size=0.25, maximum_pool_size=0.5))

    # With no GPU, the GPU pool falls back to a CPU process.
    save("laptop", LocalMixedCluster(cpu_workers=2, gpu_workers=1))
    save("gpu-box", LocalMixedCluster(rmm=dedicated_gpu, require_gpu=True))
    save(
        "prod",
        ExistingCluster(
            address="tcp://127.0.0.1:8786", rmm=shared_gpu, require_gpu=True, wait_seconds=120
        ),
    )

    # It takes the NameNode from each URL, and the rest from the workers' Hadoop settings.
    save("lake", HDFS())

    # Where `mlflow server` listens by default.
    save("team", MLflowTracking(tracking_uri="http://127.0.0.1:5000", experiment="hetero"))
