"""Records what a release offers and stores, as `VERSION.json` and `VERSION.zip` in this folder.

Run it once for each release, with that release's checkout first on the path:

    PYTHONPATH=CHECKOUT/src python -m tests.released.record
"""

import json
import shutil
import tempfile
from contextlib import chdir
from datetime import date
from importlib.metadata import version
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
from prefect import flow, get_client, task
from prefect.testing.utilities import prefect_test_harness

import prefect_hetero as hetero
from prefect_hetero.cli import main as command
from prefect_hetero.flows import retrain_flow, sweep_flow
from tests.clusters import ProcessCluster
from tests.released.surface import surface

HERE = Path(__file__).resolve().parent
CHECKPOINTED = {"params": {"max_depth": 2}, "checkpoint_rounds": 1}
SWEPT = {"workers": [1], "repeats": 1, "warmups": 0, "trees": 2, "rows": 200, "features": 2}


def made_up():
    random = np.random.default_rng(0)
    a, b = random.standard_normal((2, 300))
    kind = random.choice(["north", "süd", "west"], 300)
    answer = np.where(a + b * (kind == "süd") > 0, "yes", "no")
    return pd.DataFrame({"a": np.where(b > 1.5, np.nan, a), "b": b, "kind": kind, "answer": answer})


def blocks():
    rmm = hetero.RMMConfig(pool_size="1GB", maximum_pool_size=0.5)
    return [
        rmm,
        hetero.LocalMixedCluster(cpu_workers=3, rmm=rmm, tag_resources={"big": {"MEMORY": 1e9}}),
        hetero.ExistingCluster(address="tcp://head:8786", wait_seconds=5, gpu_workers=2),
        hetero.KubernetesCluster(image="team/flows:1", max_gpu_workers=2),
        hetero.EC2Cluster(
            image="team/flows:1",
            region="eu-west-1",
            ami="ami-0123456789abcdef0",
            instance_profile="dask",
            env={"TOKEN": "made-up"},
        ),
        hetero.SageMakerCluster(),
        hetero.HDFS(host="lake", port=8020, principal="etl@EXAMPLE.COM", keytab="/etc/etl.keytab"),
    ]


def record_blocks():
    documents = {}
    for block in blocks():
        saved = block.save("released")
        with get_client(sync_client=True) as client:
            documents[block.get_block_type_slug()] = client.read_block_document(saved).data
    Path("blocks.json").write_text(json.dumps(documents, indent=1))


def record_models(cluster):
    (rows := made_up()).to_parquet("rows.parquet", index=False)
    frame, folder = dd.from_pandas(rows, npartitions=2), Path.cwd()

    @flow(task_runner=cluster.runner())
    def train():
        matrix = hetero.make_dmatrix.submit(frame, label="answer")
        saved = {"checkpoint": folder / "checkpoints", **CHECKPOINTED}
        forest = {"n_estimators": 3, "max_depth": 3}
        models = {
            "xgboost": hetero.train_xgboost.submit(matrix, rounds=4, **saved),
            "forest": hetero.train_forest.submit(frame, label="answer", params=forest),
            "kmeans": hetero.train_kmeans.submit(frame, clusters=3, features=["b"]),
        }
        for kind, future in models.items():
            (model := future.result()).notes["source"] = "made-up rows"
            model.save(folder / kind)
            hetero.predict.fn(model, rows).compute().to_parquet(folder / f"{kind}.parquet")
        hetero.write_data.submit(frame, folder / "written", partition_on="answer").result()
        return models["xgboost"].result()

    model = train()
    stored = {"result_storage": folder / "results", "result_storage_key": "model"}
    task(lambda: model, name="persisted", persist_result=True, **stored)()
    options = {"rounds": 2, "date": date(2026, 3, 1), "cluster": cluster.block()}
    retrain_flow(str(folder / "rows.parquet"), "answer", "nightly", **options)
    sweep_flow("sweep", cluster=cluster.block(), **SWEPT)
    shutil.rmtree("sweep/generated")
    for page in folder.rglob("*.html"):
        page.unlink()


def main():
    name = version("prefect-hetero")
    (HERE / f"{name}.json").write_text(json.dumps(surface(), indent=1, sort_keys=True) + "\n")
    with tempfile.TemporaryDirectory() as scratch, prefect_test_harness(120):
        (folder := Path(scratch, "stored")).mkdir()
        with chdir(folder), ProcessCluster(Path(scratch, "cluster"), fresh=True) as cluster:
            assert command(["init", "project"]) == 0
            record_blocks()
            record_models(cluster)
        shutil.make_archive(str(HERE / name), "zip", folder)


if __name__ == "__main__":
    main()
