"""How rows get from files to the GPU workers: Arrow, shared memory and back-pressure."""

import mmap
import os
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xgboost.dask
from distributed import Event, get_client
from hypothesis import given, settings
from hypothesis import strategies as st
from prefect import flow, task

from prefect_hetero import HeteroError, make_dmatrix, read_data, train_xgboost
from prefect_hetero.data.columns import dtypes_of
from prefect_hetero.data.loading import without_pandas
from prefect_hetero.dataset import disk, packing, partitions, transfer
from prefect_hetero.dataset.pipeline import independent_graphs
from prefect_hetero.models.columns import choose_columns
from prefect_hetero.placement.annotation import PlacementAnnotation
from prefect_hetero.placement.pinning import pin
from prefect_hetero.training.xgboost import binning
from tests.support import wait_until

VALUES = {
    pa.float32(): st.floats(width=32, allow_infinity=False),
    pa.float64(): st.floats(-1e30, 1e30),
    pa.int64(): st.integers(-(2**40), 2**40),
    pa.uint8(): st.integers(0, 255),
    pa.bool_(): st.booleans(),
    pa.string(): st.sampled_from(["a", "b", "c"]),
}


def first_partition(frame):
    return frame.__dask_graph__()[frame.__dask_keys__()[0]]()


@settings(max_examples=25)
@given(st.lists(st.integers(1, 5), min_size=1, max_size=3), st.data())
def test_rows_packed_from_arrow_are_those_packed_from_pandas(sizes, data):
    with tempfile.TemporaryDirectory() as folder:
        for index, size in enumerate(sizes):
            table = {
                str(kind): pa.array([data.draw(st.none() | values) for _ in range(size)], kind)
                for kind, values in VALUES.items()
            }
            pq.write_table(pa.table(table | {"y": range(size)}), f"{folder}/{index}.parquet")
        frame = read_data.fn(folder, files_per_partition=3)
        columns = choose_columns(dtypes_of(frame), "y")
        direct, rows = without_pandas(frame, columns.all)
        ours, theirs = (packing.pack(first_partition(each), columns) for each in (direct, frame))
    assert rows == sum(sizes)
    assert ours["statistics"] == theirs["statistics"]
    np.testing.assert_array_equal(ours["data"], theirs["data"])
    np.testing.assert_array_equal(ours["label"], theirs["label"])


def test_only_a_plain_read_skips_pandas(tmp_path):
    for index, size in enumerate((3000, 5000)):
        x = np.arange(size) + 0.5
        made = pd.DataFrame({f"x{at}": x + at for at in range(130)} | {"y": 1, "bad": np.inf})
        made.to_parquet(tmp_path / f"{index}.parquet")
    frame = read_data.fn(tmp_path, files_per_partition=2)
    columns = choose_columns(dtypes_of(frame), "y", exclude=["bad"])
    direct, _ = without_pandas(frame[columns.all[::-1]], columns.all)
    expected = frame[list(columns.features)].compute(scheduler="sync").to_numpy("float32")
    np.testing.assert_array_equal(packing.pack(first_partition(direct), columns)["data"], expected)

    for changed in (frame[frame.x0 > 9], frame.assign(x0=1), frame.partitions[0].optimize()):
        assert without_pandas(changed, ["x0", "y"]) is None
    assert without_pandas(read_data.fn(tmp_path, filters=[("x0", ">", 9)]), ["y"])[1] is None
    columns = choose_columns(dtypes_of(frame), "y")
    with pytest.raises(HeteroError, match="'bad' must be finite"):
        packing.pack(first_partition(without_pandas(frame, columns.all)[0]), columns)


def numbered(index, rows=10, folder=None):
    if folder:
        Path(folder, str(index)).touch()
    x = np.random.default_rng(index).integers(0, 4, (rows, 50), dtype="int8")
    return pd.DataFrame(x).add_prefix("x").assign(y=x[:, 0] > 1)


def test_partitions_are_submitted_separately_only_if_they_share_no_task():
    frame = dd.from_map(numbered, range(4))
    assert [key[1] for key, _ in independent_graphs((frame * 2).optimize())] == [0, 1, 2, 3]
    for dependent in (
        frame.shuffle("x0", shuffle_method="tasks"),
        frame.repartition(npartitions=8),
    ):
        assert independent_graphs(dependent.optimize()) == []

    hosts = [
        pin(dd.from_map(numbered, own), PlacementAnnotation("run", "task", {f"host-{own[0]}": 0}))
        for own in (range(3), range(3, 5))
    ]
    assert [key[1] for key, _ in independent_graphs(dd.concat(hosts).optimize())] == [0, 3, 1, 4, 2]


def test_reading_waits_for_busy_gpu_workers(cluster, tmp_path):
    client, gate = cluster.client, Event("gpus-are-free", cluster.client)
    gpus = [at for at, name in cluster.workers().items() if name.startswith("gpu")]
    busy = [client.submit(Event.wait, gate, workers=[at], pure=False) for at in gpus]
    read = []

    def is_stalled(dask_scheduler):
        going = [t for t in dask_scheduler.tasks.values() if t.state in ("waiting", "processing")]
        return {ts.prefix.name for ts in going} == {"wait", "scatter"}

    def free_them_once_stalled():
        try:
            wait_until(lambda: client.run_on_scheduler(is_stalled), "the reads to stop")
            read.append(len(list(tmp_path.iterdir())))
        finally:
            gate.set()

    @flow(task_runner=cluster.runner())
    def run():
        meta = numbered(0)[:0]
        frame = dd.from_map(numbered, range(40), folder=str(tmp_path), meta=meta)
        return make_dmatrix(frame, label="y").num_row()

    thread = threading.Thread(target=free_them_once_stalled)
    thread.start()
    rows = run()
    thread.join()
    client.gather(busy)
    gate.clear()
    # They are scattered a quarter at a time. One quarter waits, and the next is read meanwhile.
    assert 10 <= read[0] <= 20
    assert rows == 400


def shared_memory_files():
    """Return a function that lists shared memory files. Workers cannot import the tests."""

    def look():
        links = []
        for descriptor in os.listdir("/proc/self/fd"):
            with suppress(OSError):
                links.append(os.readlink(f"/proc/self/fd/{descriptor}"))
        return [link for link in links if "memfd:prefect-hetero-" in link]

    return look


def test_partitions_go_through_shared_memory_or_else_through_the_socket(start_cluster):
    cluster = start_cluster(cpu=2, gpu=0)
    client, (sender, receiver) = cluster.client, sorted(cluster.workers())

    def make_partition(seed):
        rows = np.random.default_rng(seed).random((2**18, 4), "float32")
        return transfer.shareable({"data": rows, "label": rows[:, 0].copy()})

    def seen(partition):
        return partition["data"].tobytes(), partition["label"].tobytes(), len(look())

    def used_shared_memory(seed):
        made = client.submit(make_partition, seed, workers=[sender])
        *contents, shared = client.submit(seen, made, workers=[receiver]).result(60)
        assert contents == [array.tobytes() for array in make_partition(seed).values()]
        return bool(shared)

    def refuse():
        def map_shared(*_):
            raise PermissionError

        transfer._map_shared = map_shared

    look = shared_memory_files()
    assert used_shared_memory(0)
    wait_until(lambda: not any(client.run(look).values()), "the memory to be given back")
    client.run(refuse, workers=[receiver])
    assert not used_shared_memory(1)
    assert not used_shared_memory(2)
    assert cluster.log(cluster.workers()[receiver]).count("stream died") == 1


def test_a_cpu_fallback_keeps_large_partitions_in_files_that_any_training_can_read(cluster):
    @task(tags=["gpu"])
    def look_and_train(matrix):
        client, held = get_client(), [f for fs in matrix.worker_map.values() for f in fs]
        kinds = client.gather(
            client.map(lambda partition: type(partition["data"].base).__name__, held)
        )
        sets = {"evals": [(matrix, "train")], "verbose_eval": False}
        return set(kinds), xgboost.dask.train(client, params, matrix, 1, **sets)["history"]

    @flow(task_runner=cluster.runner())
    def run():
        large = task(lambda: dd.from_map(numbered, range(4), rows=45_000), name="large")
        matrix = make_dmatrix.submit(large.submit(), label="y")
        ours = train_xgboost.submit(matrix, params=params, rounds=1).result()
        return ours.history, *look_and_train.submit(matrix).result()

    params = {"objective": "binary:logistic", "max_depth": 1, "max_bin": 8}
    ours, kinds, stock = run()
    assert kinds == {mmap.mmap.__name__}
    assert ours["train"]["logloss"] == pytest.approx(stock["train"]["logloss"])
    assert ours["train"]["logloss"][0] < 0.5
    assert not any(cluster.client.run(shared_memory_files()).values())


def test_rows_on_disk_reach_xgboost_in_small_batches_and_all_once(cluster):
    def stream():
        rows = np.random.default_rng(0).random((2**18 + 9, 64), "float32")
        seen, partition = [], disk.store({"data": rows, "label": rows[:, 0].copy()})
        batches = binning._Batches([partition], {}, on_gpu=False, cache_prefix=None)
        while batches.next(lambda data, label: seen.append((data, label))):
            pass
        data, labels = map(np.concatenate, zip(*seen, strict=True))
        return len(seen), (data == rows).all(), (labels == rows[:, 0]).all()

    assert cluster.client.submit(stream).result() == (2, True, True)


def test_a_ranking_in_batches_has_the_queries_and_weights_of_the_whole(cluster):
    def stream():
        random = np.random.default_rng(0)
        queries = random.integers(40, size=1000).astype("uint64")
        arrays = {"data": random.random((1000, 3), "float32"), "label": queries % 2}
        arrays |= {
            "query": queries,
            "weight": 1 + queries,
            "statistics": partitions.Statistics(rows=1000),
        }
        partition, found = disk.store(partitions.join([arrays], on_gpu=False)), []
        for size in (12 * 1000, 12 * 70):
            matrix = xgboost.QuantileDMatrix(binning._Batches([partition], {}, False, None, size))
            found.append([matrix.get_group().tolist(), matrix.get_weight().tolist()])
        return found, np.bincount(queries.astype(int)).tolist()

    (whole, batched), sizes = cluster.client.submit(stream).result()
    assert whole == batched == [sizes, list(range(1, 41))]
