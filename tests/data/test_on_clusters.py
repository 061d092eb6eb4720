"""Reading and writing in flows, on workers that are processes of their own."""

import pickle
import time
from functools import partial

import pandas as pd
import pytest
from distributed import WorkerPlugin, get_worker
from prefect import flow, task

from prefect_hetero import HeteroError, PlacementError, read_data, to_cpu, to_gpu, write_data
from prefect_hetero._compat.provenance import bookkeeping_columns
from tests.clusters import ProcessCluster
from tests.data.helpers import command, read, save, values
from tests.storage.servers import Quiet, web_server


def run(cluster, body, **settings):
    return flow(body, name="data", task_runner=cluster.runner(**settings))()


def stamping_reader():
    """Return a CSV reader that adds the name of the worker which ran it."""
    return lambda file: pd.read_csv(file).assign(reader=get_worker().name)


def collector(tag):
    """Return a task that computes a frame, and adds the name of the worker with each partition."""

    def collect(frame):
        meta = frame._meta.assign(holder="")
        stamped = frame.map_partitions(lambda df: df.assign(holder=get_worker().name), meta=meta)
        return stamped.compute()

    return task(collect, tags=[tag])


def test_files_are_read_on_cpu_workers_whoever_uses_them(cluster, tmp_path, monkeypatch):
    for n in range(40):
        save(tmp_path / f"in/day={n % 2}/{n}.csv", f"n\n{n}\n")
    monkeypatch.chdir(tmp_path)

    def body():
        frame = read_data.submit("in", reader=stamping_reader())
        persisted = task(lambda df: df[df.n >= 0].persist(), name="keep").submit(frame)
        keys = task(lambda df: bookkeeping_columns(df), name="keys", tags=["gpu"]).submit(persisted)
        write_data.submit(persisted, "out", partition_on="day").result()
        with pytest.raises(HeteroError, match=r"No file matches .*absent on worker cpu-0"):
            read_data.submit("absent").result()
        return collector("gpu").submit(frame).result(), keys.result()

    rows, keys = run(cluster, body)
    assert sorted(rows["n"]) == sorted(read(tmp_path / "out")["n"]) == list(range(40))
    assert set(rows["reader"]) == {"cpu-0"}
    assert set(rows["holder"]) <= {"gpu-0", "gpu-1"}
    assert keys == {"day"}


def test_without_a_gpu_frames_change_pool_but_stay_pandas(cluster, tmp_path):
    path = save(tmp_path / "a.csv", "n\n1\n")

    def body():
        options = {"reader": stamping_reader()}
        there = to_gpu.submit(read_data.submit(path, **options))
        direct = read_data.submit(path, backend="cudf", **options)
        frames = [("gpu", there), ("cpu", to_cpu.submit(there)), ("cpu", to_cpu.submit(direct))]
        found = [collector(tag).submit(frame).result() for tag, frame in frames]
        return [(rows["reader"][0][:3], rows["holder"][0][:3]) for rows in found]

    assert run(cluster, body) == [("cpu", "gpu"), ("cpu", "cpu"), ("gpu", "cpu")]
    with pytest.raises(PlacementError, match="require_gpu"):
        run(cluster, lambda: read_data.submit(path, backend="cudf").result(), require_gpu=True)


def test_a_signed_url_is_read_but_stays_out_of_the_frame(cluster, tmp_path):
    save(tmp_path / "a.csv", "n\n1\n")

    def body():
        frame = read_data.submit(f"{site}/a.csv?signature=" + "hunter2"[::-1]).result()
        return pickle.dumps(frame), frame.compute()

    with web_server(partial(Quiet, directory=tmp_path)) as site:
        pickled, rows = run(cluster, body)
    assert values(rows) == {"n": [1]}
    assert b"a.csv" in pickled
    assert b"2retnuh" not in pickled


@pytest.fixture(scope="module")
def hosts(prefect_api, tmp_path_factory):
    """Each host is an address and a folder. `c` has only a GPU worker, and `d` has no shards."""
    root = tmp_path_factory.mktemp("hosts")
    shards = {"a/shards/0": 1, "a/shards/1": 2, "a/shards/2": 3, "b/shards/0": 4, "c/shards/0": 5}
    for name, n in shards.items():
        save(root / f"{name}.csv", "n,x\n" + f"{n},0.5\n" * n)
    (root / "d").mkdir()
    workers = {"cpu-a0": 1, "cpu-a1": 1, "gpu-a": 1, "cpu-b": 2, "gpu-c": 3, "cpu-d": 4}
    with ProcessCluster(root / "cluster", cpu=0, gpu=0) as cluster:
        for name, host in workers.items():
            cluster.add_worker(name, cwd=root / name[4], host=f"127.0.0.{host}", wait=False)
        cluster.wait_for(*workers)

        class SlowToRejoin(WorkerPlugin):
            def setup(self, worker):
                time.sleep(2 * (worker.status.name == "init"))

        # Plugins are set up in order, so this one holds up ours.
        cluster.client.register_plugin(SlowToRejoin())
        yield cluster


def test_each_row_is_read_once_on_the_host_that_holds_it(hosts, tmp_path):
    def body():
        frame = read_data.submit("shards", node_local=True, reader=stamping_reader())
        named = read_data.submit("shards/*.csv", node_local=True, add_filename=True)
        write_data.submit(named, tmp_path / "out", by_filename=True).result()
        shared = read_data.submit(hosts.folder.parent / "a/shards", node_local=True)
        assert sorted(shared.result().n.compute()) == [1, 2, 2, 3, 3, 3]
        with pytest.raises(HeteroError, match=r"No host has a file .*'127\.0\.0\.4'"):
            read_data.submit("absent", node_local=True).result()
        return collector("gpu").submit(frame).result()

    rows = run(hosts, body)
    assert sorted(rows["n"]) == [n for n in range(1, 6) for _ in range(n)]
    readers = {n: reader[:5] for n, reader in zip(rows["n"], rows["reader"], strict=True)}
    assert readers == {1: "cpu-a", 2: "cpu-a", 3: "cpu-a", 4: "cpu-b", 5: "gpu-c"}
    assert sorted(len(read(path)) for path in tmp_path.rglob("*.parquet")) == [1, 2, 3, 4, 5]


def test_the_command_trains_on_every_hosts_shards(hosts, tmp_path):
    options = ["--label", "n", "--rounds", 1, "--out", tmp_path, "--cluster", hosts.address]
    code, printed = command("train", "shards", "--node-local", *options)
    assert (code, "on 15 rows" in printed) == (0, True), printed


def test_losing_a_shards_only_host_names_the_shard_until_the_host_is_back(hosts):
    def body():
        frame = read_data.submit("shards", node_local=True)
        frame.wait()
        hosts.kill("cpu-b")
        try:
            with pytest.raises(PlacementError, match=r"b/shards/0\.csv' of host 127\.0\.0\.2"):
                collector("cpu").submit(frame).result()
        finally:
            hosts.add_worker("cpu-b", cwd=hosts.folder.parent / "b", host="127.0.0.2")
        # The new worker has joined, but has not yet reported its site.
        listed_meanwhile = read_data.submit("shards", node_local=True)
        listed_meanwhile.wait()
        return [len(collector("cpu").submit(one).result()) for one in (frame, listed_meanwhile)]

    assert run(hosts, body, wait_seconds=2) == [1 + 2 + 3 + 4 + 5] * 2
