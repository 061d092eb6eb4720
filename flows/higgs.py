"""Trains on HIGGS shards that are stored on each node's local disk."""

from prefect import flow

from prefect_hetero import (
    HeteroTaskRunner,
    Model,
    make_dmatrix,
    publish_model_card,
    read_data,
    train_xgboost,
    write_report,
)
from prefect_hetero.flows import Cluster, Storage
from tasks.higgs import LABEL, name_columns


@flow(task_runner=HeteroTaskRunner())
def higgs(
    train: str,
    valid: str,
    out: str,
    rounds: int = 100,
    max_depth: int = 6,
    node_local: bool = True,
    cluster: Cluster = None,
    storage: Storage = None,
) -> Model:
    """Classify collisions by whether they produced a Higgs boson.

    Args:
        train: The folder or glob of the training shards: CSV with no header, or Parquet.
        valid: The same for the shards to score after each round.
        out: The folder or URL for the model, its history and the reports.
        rounds: How many boosting rounds to train.
        max_depth: How deep each tree may grow.
        node_local: Each host reads the shards on its own disk. Turn it off for a store's URL.
        cluster: A cluster Block, or its "type-slug/name". Leave empty to use this machine.
        storage: The Block with the store's credentials, or its "type-slug/name".
    """

    def matrix(path: str) -> object:
        shards = read_data.submit(path, node_local=node_local, storage=storage)
        return make_dmatrix.submit(name_columns.submit(shards), label=LABEL)

    sets = {"train": matrix(train), "valid": matrix(valid)}
    params = {"objective": "binary:logistic", "eval_metric": ["logloss", "auc"]}
    params |= {"eta": 0.1, "max_depth": max_depth}
    model = train_xgboost.submit(sets["train"], params=params, rounds=rounds, evals=sets).result()
    model.save(out, storage)
    write_report(out, model, storage=storage)
    publish_model_card(model, key="higgs")
    return model
