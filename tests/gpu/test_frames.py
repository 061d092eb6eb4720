"""Every task takes a cuDF frame, though neither the scheduler nor a CPU worker sees a GPU."""

from importlib.util import find_spec

import numpy as np
import pandas as pd
import pytest
from distributed import get_client
from prefect import task

from flows.taxi import taxi_fares
from prefect_hetero import (
    evaluate,
    find_neighbors,
    make_dmatrix,
    predict,
    read_data,
    split_data,
    to_cpu,
    to_gpu,
    train_forest,
    train_kmeans,
    train_xgboost,
    write_data,
)
from prefect_hetero.models.model import internals_of
from tasks.made_up import write_made_up
from tests.data.helpers import read, save, values
from tests.gpu.helpers import gpu_workers, run
from tests.models.cases import TRAIN, VALID, spread
from tests.witness import pools_of, steps_run
from tests.worked.test_estimators import ASKED, FEATURES, KNOWN, PLACES

pytestmark = pytest.mark.gpu

ROWS = TRAIN[["a", "b", "city", "answer"]].reset_index(drop=True).rename_axis("n").reset_index()


@task(tags=["gpu"])
def kinds(frame):
    return type(frame._meta).__module__[:4], type(frame[["n"]].compute()).__module__[:4]


@task(tags=["gpu"])
def changed(frame):
    return frame[frame["n"] >= 0].assign(b=frame["b"] + 0)


@task(tags=["gpu"])
def persisted(frame):
    return frame.persist()


@task(tags=["gpu"])
def converted_by_hand(frame):
    import dask_cudf  # noqa: F401

    return frame.to_backend("cudf")


MAKERS = {
    "read": lambda path: read_data.submit(path, backend="cudf", files_per_partition=1),
    "to_gpu": lambda path: to_gpu.submit(read_data.submit(path, files_per_partition=1)),
    "called": lambda path: to_gpu(read_data(path, files_per_partition=1)),
    "changed": lambda path: changed.submit(MAKERS["read"](path)),
    "persisted": lambda path: persisted.submit(MAKERS["to_gpu"](path)),
    "by-hand": lambda path: converted_by_hand.submit(read_data.submit(path)),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("rows")
    for index in range(3):
        ROWS.iloc[1000 * index :].head(1000).to_parquet(path / f"{index}.parquet", index=False)
    return path


def test_the_scheduler_and_the_cpu_worker_see_no_gpu(gpus):
    def count():
        from prefect_hetero.clusters.gpus import visible_gpus

        return len(visible_gpus())

    seen = {gpus.workers()[at]: found for at, found in gpus.client.run(count).items()}
    assert gpus.client.run_on_scheduler(count) == seen.pop("cpu-0") == 0
    assert set(seen.values()) == {1}


@pytest.mark.parametrize("maker", MAKERS)
def test_every_task_gives_on_a_cudf_frame_what_it_gives_on_pandas(gpus, folder, tmp_path, maker):
    def body():
        frame = MAKERS[maker](folder)
        train, test = split_data.submit(frame).result()
        matrix = make_dmatrix.submit(train, label="answer", exclude="n")
        model = train_xgboost.submit(matrix, rounds=3)
        write_data.submit(predict.submit(model, test, keep="n"), tmp_path / "scores").result()
        write_data.submit(frame, tmp_path / "copy").result()
        assert kinds.submit(frame).result() == kinds.submit(test).result() == ("cudf", "cudf")
        counted = task(lambda rows: len(rows.compute()), name="count").submit(test)
        assert (matrix.result().num_row(), counted.result()) == (2400, 600)
        back = to_cpu.submit(test).result().compute()
        return model.result(), evaluate.submit(model, test).result(), back

    model, scores, test = run(gpus, body)
    assert type(test) is pd.DataFrame
    assert list(test["n"]) == list(split_data.fn(ROWS)[1].compute()["n"])
    assert scores == pytest.approx(evaluate.fn(model, test), rel=1e-3)
    assert values(read(tmp_path / "scores")) == values(predict.fn(model, test, keep="n").compute())
    assert values(read(tmp_path / "copy")) == values(read(folder))


@pytest.mark.parametrize("backend", ["pandas", "cudf"])
def test_the_other_estimators_train_on_either_kind_of_frame(gpus, backend):
    if not find_spec("cuml"):
        pytest.skip("this needs the `cuml` extra")

    def body():
        frames = [spread(each) for each in (TRAIN, KNOWN, ASKED)]
        rows, known, asked = map(to_gpu.submit, frames) if backend == "cudf" else frames
        options = {"label": "band", "features": FEATURES, "params": {"n_estimators": 10}}
        forest = train_forest.submit(rows, **options).result()
        centres = train_kmeans.submit(known, clusters=3, features=PLACES)
        zones = predict.submit(centres, asked, keep="spot").result().compute()
        near = find_neighbors.submit(known, asked, k=1, features=PLACES, keep=["spot"])
        return forest, zones, near.result().compute()

    forest, zones, near = run(gpus, body)
    assert internals_of(forest).metadata.device == "cuda"
    assert evaluate.fn(forest, VALID)["accuracy"] > 0.7
    assert len(zones.drop_duplicates()) == 3
    apart = np.linalg.norm(ASKED[PLACES].values[:, None] - KNOWN[PLACES].values, axis=2)
    assert list(near["spot"]) == list(ASKED["spot"])
    np.testing.assert_allclose(near["distance_0"], apart.min(axis=1), atol=1e-5)
    named = apart[np.arange(len(ASKED)), near["neighbor_0"]]
    np.testing.assert_allclose(named, apart.min(axis=1), atol=1e-5)


def test_a_cudf_frame_is_scored_where_it_lies(gpus, folder):
    def body():
        frame = MAKERS["persisted"](folder)
        model = train_xgboost.submit(make_dmatrix.submit(frame, label="answer"), rounds=1).result()
        with steps_run(gpus) as steps:
            evaluate.submit(model, frame).result()
        return steps

    assert pools_of(run(gpus, body), "pack") == {"gpu"}


def test_a_task_can_return_one_cudf_frame_to_a_flow_or_a_cpu_task(gpus, folder):
    def body():
        rows = task(lambda frame: frame.compute(), name="rows", tags=["gpu"])
        rows = rows.submit(MAKERS["read"](folder))
        return task(lambda frame: type(frame).__module__[:6], name="kind").submit(rows).result()

    assert run(gpus, body) == "pandas"


def test_files_of_different_types_read_as_they_do_with_pandas(gpus, tmp_path):
    columns = {"n": [1, 2], "x": [0.5, None], "s": ["a", None]}
    save(tmp_path / "day=1/1.parquet", columns)
    save(tmp_path / "day=2/2.parquet", {**columns, "x": [1, 2]})

    def count_decodes():
        import cudf

        plain, cudf.decoded = cudf.read_parquet, []

        def read_parquet(*args, columns, **options):
            cudf.decoded.append(columns)
            return plain(*args, columns=columns, **options)

        read_parquet.plain, cudf.read_parquet = plain, read_parquet

    def decoded():
        import cudf

        cudf.read_parquet = cudf.read_parquet.plain
        return cudf.decoded

    def body():
        frame = read_data.submit(tmp_path, backend="cudf", add_filename=True)
        return values(to_cpu.submit(frame).result().compute())

    workers = [*gpu_workers(gpus).values()]
    gpus.client.run(count_decodes, workers=workers)
    try:
        assert run(gpus, body) == values(read(tmp_path, add_filename=True))
    finally:
        found = gpus.client.run(decoded, workers=workers).values()
    assert sorted(each for lists in found for each in lists) == [["n", "s"], ["n", "x", "s"]]


def test_a_file_that_is_cut_into_partitions_keeps_its_rows_together(gpus, tmp_path):
    rows = ROWS.assign(when=pd.to_datetime(ROWS["n"], unit="s"))
    rows.to_parquet(tmp_path / "rows.parquet", row_group_size=500)

    def body():
        frame = read_data.submit(tmp_path, backend="cudf", blocksize="30kB")
        return frame.result().npartitions, values(to_cpu.submit(frame).result().compute())

    partitions, found = run(gpus, body)
    assert partitions > 1
    assert found == values(read(tmp_path))


def test_work_on_a_cpu_may_name_cupy(gpus):
    @task(tags=["cpu"])
    def look():
        import cupy

        return get_client().submit(lambda rows: isinstance(rows, cupy.ndarray), [1]).result()

    assert run(gpus, lambda: look.submit().result()) is False


def test_the_taxi_flow_gives_the_same_on_cudf(gpus, tmp_path):
    write_made_up(tmp_path)
    on_pandas, on_cudf = (
        taxi_fares(str(tmp_path / "taxi"), "xgboost", 20, 4, backend, cluster=gpus.block())
        for backend in ("pandas", "cudf")
    )
    assert on_cudf.pop("dropped") == on_pandas.pop("dropped")
    assert on_cudf == pytest.approx(on_pandas, rel=0.02)
