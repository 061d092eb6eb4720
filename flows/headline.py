"""Many Parquet files, read and prepared on CPU workers, and trained on by the GPU pool."""

from prefect import flow

from prefect_hetero import (
    HeteroTaskRunner,
    Model,
    make_dmatrix,
    placement_report,
    read_data,
    train_xgboost,
)
from prefect_hetero.flows import Cluster, Storage
from tasks.preparing import prepare


@flow(task_runner=HeteroTaskRunner())
def headline(
    data: str,
    valid: str | None = None,
    rounds: int = 100,
    max_depth: int = 8,
    show_placement: bool = False,
    cluster: Cluster = None,
    storage: Storage = None,
) -> Model:
    """Train a classifier on the generated data set.

    Args:
        data: The folder, glob or URL of the training files.
        valid: The same for the files to score after each round.
        rounds: How many boosting rounds to train.
        max_depth: How deep each tree may grow.
        show_placement: Print a table of where the work ran.
        cluster: A cluster Block, or its "type-slug/name". Leave empty to use this machine.
        storage: The Block with the store's credentials, or its "type-slug/name".
    """

    def matrix(path: str) -> object:
        rows = prepare.submit(read_data.submit(path, storage=storage))
        return make_dmatrix.submit(rows, label="label")

    params = {"objective": "binary:logistic", "max_depth": max_depth}
    model = train_xgboost.submit(
        matrix(data),
        params=params | ({"eval_metric": "auc"} if valid else {}),
        rounds=rounds,
        evals={"valid": matrix(valid)} if valid else None,
    ).result()
    if show_placement:
        report = placement_report()
        print(f"\n{report}\n", *report.warnings, sep="\n")
    return model
