"""Batch scoring: a model from a bucket, Parquet in, and partitioned Parquet out."""

from prefect import flow, tags

from prefect_hetero import HeteroTaskRunner, predict, read_data, write_data
from prefect_hetero.flows import Cluster, Storage


@flow(task_runner=HeteroTaskRunner())
def batch_scoring(
    model: str,
    data: str,
    out: str,
    partition_on: list[str],
    keep: list[str] | None = None,
    on_gpus: bool = False,
    overwrite: bool = False,
    cluster: Cluster = None,
    storage: Storage = None,
) -> str:
    """Score Parquet files, and write the predictions into folders such as `day=2026-03-01/`.

    Args:
        model: The URL or folder of a saved model, or of an XGBoost file.
        data: The folder, glob or URL of the Parquet files to score.
        out: The folder or URL for the predictions.
        partition_on: The columns whose values name the folders.
        keep: Further columns to copy beside each prediction, such as an id.
        on_gpus: Score on the GPU workers. The CPU workers still read and write.
        overwrite: Replace earlier predictions, once the new ones are completely written.
        cluster: A cluster Block, or its "type-slug/name". Leave empty to use this machine.
        storage: The Block with the store's credentials, or its "type-slug/name".
    """
    rows = read_data.submit(data, format="parquet", storage=storage)
    with tags("gpu" if on_gpus else "cpu"):
        scored = predict.submit(model, rows, keep=[*(keep or ()), *partition_on], storage=storage)
    options = {"partition_on": partition_on, "overwrite": overwrite, "storage": storage}
    return write_data.submit(scored, out, format="parquet", **options).result()
