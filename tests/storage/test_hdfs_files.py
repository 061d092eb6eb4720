"""The file system, on a real Kerberized HDFS."""

import multiprocessing
import pickle
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefect_hetero import HeteroError
from prefect_hetero.storage.stores import Store

DATA = random.Random(0).randbytes(5000)


def test_listing(alice, folder):
    alice.pipe({f"{folder}/a.csv": b"1", f"{folder}/day=1/b.csv": b"22", f"{folder}/c.txt": b""})
    assert alice.ls(folder, detail=False) == [f"{folder}/{n}" for n in ("a.csv", "c.txt", "day=1")]
    assert alice.find(folder) == [f"{folder}/{n}" for n in ("a.csv", "c.txt", "day=1/b.csv")]
    assert alice.glob(f"{folder}/**/*.csv") == [f"{folder}/a.csv", f"{folder}/day=1/b.csv"]
    assert alice.du(folder) == 3
    assert alice.info(f"{folder}//day=1/../a.csv")["owner"] == "alice"
    assert alice.isdir(f"{folder}/day=1/")
    assert alice.glob(f"{folder}/absent/*") == []
    assert not alice.exists(f"{folder}/a.csv/below")


@pytest.mark.parametrize("name", ["p#1", "what?.csv", "a b%20c", "année=2", "a[1]", "x@y"])
def test_special_characters_in_names_are_kept(hdfs, block, alice, folder, name):
    fs, path = Store(block("alice")).open(f"{hdfs.url}{folder}/{name}")
    fs.pipe_file(path, b"x")
    assert alice.ls(folder, detail=False) == [f"{folder}/{name}"]
    assert alice.cat_file(fs.unstrip_protocol(path)) == b"x"


@pytest.fixture(scope="module")
def many_blocks(hdfs, block):
    fs, path = Store(block("alice"), {"default_block_size": 1024}).open("hdfs:///many-blocks")
    fs.pipe_file(path, DATA)
    assert fs.info(path)["block_size"] == 1024
    return path


offsets = st.none() | st.integers(-6000, 6000)


@given(start=offsets, end=offsets)
def test_a_byte_range_behaves_like_a_slice(alice, many_blocks, start, end):
    assert alice.cat_file(many_blocks, start, end) == DATA[start:end]


@given(reads=st.lists(st.tuples(st.integers(0, 5500), st.integers(0, 3000)), max_size=4))
def test_seeks_and_reads(alice, many_blocks, reads):
    with alice.open(many_blocks, block_size=700) as file:
        for offset, size in reads:
            file.seek(offset)
            assert file.read(size) == DATA[offset : offset + size]


def test_parquet_from_several_threads(alice, folder):
    random = np.random.default_rng(0)
    table = pa.table({name: random.random(400_000) for name in "abcd"})
    with alice.open(f"{folder}/t.parquet", "wb") as file:
        pq.write_table(table, file, row_group_size=100_000)

    def read(column):
        with alice.open(f"{folder}/t.parquet") as file:
            part = pq.ParquetFile(file, pre_buffer=True).read([column])
            return part, file.cache.total_requested_bytes / file.size

    with ThreadPoolExecutor(4) as pool:
        for column, (part, share) in zip("abcd", pool.map(read, "abcd"), strict=True):
            assert part == table.select([column])
            assert share < 0.6
    assert pq.read_table(f"{folder}/t.parquet", filesystem=alice) == table


def test_users_own_code(alice, folder, tmp_path):
    frame = pd.DataFrame({"a": range(4)})
    frame.to_parquet(tmp_path / "part.parquet")
    alice.put(str(tmp_path), f"{folder}/copy", recursive=True)
    lazy = dd.read_parquet(f"{folder}/copy", filesystem=alice)
    assert lazy.compute(scheduler="sync").equals(frame)
    alice.get(f"{folder}/copy/part.parquet", str(tmp_path / "back"))
    assert pd.read_parquet(tmp_path / "back").equals(frame)


def test_viewfs(hdfs, block, alice, folder):
    alice.pipe_file(f"{folder}/a", b"1")
    table = "fs.viewfs.mounttable.all"
    mounts = {f"{table}.link./data": hdfs.url + folder, f"{table}.linkFallback": f"{hdfs.url}/"}
    fs, path = Store(block("alice", extra_conf=mounts)).open("viewfs://all/data")
    fs.mv(f"{path}/a", f"{path}/b")
    assert fs.cat(fs.find(path)) == {"/data/b": b"1"}


def test_modes(alice, folder):
    path = f"{folder}/new/notes.txt"
    for mode, text in (("x", "gone"), ("w", "één\n"), ("a", "two\n")):
        with alice.open(path, mode, encoding="utf-8") as file:
            file.write(text)
    assert alice.read_text(path, encoding="utf-8") == "één\ntwo\n"
    with pytest.raises(FileExistsError):
        alice.open(path, "xb")


def test_a_transaction_shows_nothing_until_it_ends(block, alice, folder):
    fs = block("alice").filesystem()
    with fs.transaction:
        fs.pipe_file(f"{folder}/a", b"1")
        assert not alice.exists(f"{folder}/a")
    assert alice.cat(alice.find(folder)) == {f"{folder}/a": b"1"}


def test_move_replaces_a_file_and_renames_a_folder(alice, folder):
    alice.pipe({f"{folder}/new/a": b"new", f"{folder}/new/b": b"old", f"{folder}/full/c": b"c"})
    alice.mv(f"{folder}/new/a", f"{folder}/new/b")
    alice.mv(f"{folder}/new", f"{folder}/deep/done", recursive=True)
    with pytest.raises(OSError, match="not empty"):
        alice.mv(f"{folder}/deep/done", f"{folder}/full", recursive=True)
    alice.mv(f"{folder}/full/c", f"{folder}/deep")
    expected = {f"{folder}/deep/c": b"c", f"{folder}/deep/done/b": b"new"}
    assert alice.cat(alice.find(folder)) == expected


def test_copy(alice, folder):
    alice.pipe({f"{folder}/from/a": DATA, f"{folder}/from/sub/b": b"b"})
    alice.cp(f"{folder}/from", f"{folder}/to", recursive=True)
    expected = {f"{folder}/to/a": DATA, f"{folder}/to/sub/b": b"b"}
    assert alice.cat(alice.find(f"{folder}/to")) == expected


def test_remove(alice, folder):
    for name in ("a1", "a[1]", "b", "c.tmp", "sub/d"):
        alice.touch(f"{folder}/{name}")
    with pytest.raises(OSError, match="not empty"):
        alice.rm(f"{folder}/sub")
    alice.rm([f"{folder}/a[1]", f"{folder}/b", f"{folder}/*.tmp"])
    alice.rm([f"{folder}/sub", f"{folder}/sub/d"], recursive=True)
    assert alice.ls(folder, detail=False) == [f"{folder}/a1"]


@pytest.mark.parametrize(
    ("method", "names", "expected"),
    [
        ("info", ["absent"], FileNotFoundError),
        ("ls", ["absent"], FileNotFoundError),
        ("open", ["absent"], FileNotFoundError),
        ("rm", ["absent"], FileNotFoundError),
        ("mv", ["absent", "new"], FileNotFoundError),
        ("open", [""], IsADirectoryError),
        ("touch", [""], IsADirectoryError),
        ("makedirs", [""], FileExistsError),
        ("touch", ["file/below"], NotADirectoryError),
        ("touch", ["no:colons"], HeteroError),
    ],
)
def test_mistaken_paths(alice, folder, method, names, expected):
    alice.touch(f"{folder}/file")
    with pytest.raises(expected) as caught:
        getattr(alice, method)(*(f"{folder}/{name}" for name in names))
    assert "org.apache" not in str(caught.value)


@pytest.mark.parametrize(
    "url", ["hdfs://elsewhere/", "hdfs://127.0.0.1:1/", "s3://bucket/", "file:///"]
)
def test_another_store_s_url_is_not_looked_up_here(alice, url):
    with pytest.raises(HeteroError, match=r"This file system is for hdfs://127\.0\.0\.1"):
        alice.ls(url)


def test_a_used_file_system_pickles(alice, folder):
    alice.pipe_file(f"{folder}/a", b"1")
    copy = pickle.loads(pickle.dumps(alice))
    assert copy == alice
    assert copy.cat_file(f"{folder}/a") == b"1"


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_connects_afresh(alice, folder):
    alice.pipe_file(f"{folder}/a", DATA)
    with alice.open(f"{folder}/a") as reading, alice.open(f"{folder}/b", "wb") as writing:
        writing.write(b"the parent's")

        def work():
            alice.pipe_file(f"{folder}/copy", reading.read())
            with pytest.raises(HeteroError, match="opened before a fork"):
                writing.close()

        child = multiprocessing.get_context("fork").Process(target=work, daemon=True)
        child.start()
        child.join(60)
    assert child.exitcode == 0
    assert alice.cat_file(f"{folder}/copy") == DATA
    assert alice.cat_file(f"{folder}/b") == b"the parent's"


def test_imports_are_light_and_leave_hdfs_urls_alone():
    script = """
import sys, fsspec
before = dict(fsspec.registry), dict(sys.modules["fsspec.registry"].known_implementations)
from prefect_hetero import HDFS
assert not {"dask", "distributed", "hdfs_native"} & set(sys.modules)
HDFS(host="lake").filesystem()
assert fsspec.registry.get("hdfs") is before[0].get("hdfs")
assert sys.modules["fsspec.registry"].known_implementations == before[1]
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
