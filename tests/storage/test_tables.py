"""`read_data` and `write_data` on each kind of store."""

import gzip
import secrets
from functools import partial

import dask.dataframe as dd
import pandas as pd
import pytest

from prefect_hetero import HeteroError, read_data, write_data
from prefect_hetero.storage.stores import Store
from tests.data.helpers import read, save, values
from tests.storage.servers import Quiet, closed_port, web_server

ROWS = {"n": list(range(40)), "kind": ["a [1]"] * 20 + ["b"] * 20}

# The `store` fixture asks for its servers only when it runs.
pytestmark = pytest.mark.slow


def frame():
    return dd.from_pandas(pd.DataFrame(ROWS), npartitions=3)


@pytest.fixture(params=["s3", "hdfs"])
def store(request):
    """The URL of a new folder, and the arguments that give access to it."""
    if request.param == "s3":
        owner = request.getfixturevalue("s3").owner
        return f"s3://lake/{secrets.token_hex(4)}", {"storage_options": owner}
    folder, block = request.getfixturevalue("folder"), request.getfixturevalue("block")("alice")
    return f"hdfs://127.0.0.1:{block.port}{folder}", {"storage": block}


@pytest.mark.parametrize("name", ["out", "out.parquet", "out.csv", "out.jsonl.gz"])
def test_write_read_and_replace(store, name):
    url, access = f"{store[0]}/{name}", store[1]
    write_data.fn(frame(), url, **access)
    assert values(read(url, blocksize=100, **access)) == ROWS
    with pytest.raises(HeteroError, match="exists already"):
        write_data.fn(frame(), url, **access)
    write_data.fn(
        read_data.fn(url, filters=[("n", "<", 2)], **access), url, overwrite=True, **access
    )
    assert values(read(f"{store[0]}/*", **access))["n"] == [0, 1]


def test_partitions_patterns_and_truncation(store):
    url, access = store
    write_data.fn(frame(), url, partition_on="kind", **access)
    assert values(read(url, **access)) == ROWS
    assert read(f"{url}/kind=b/*.parquet", **access)["n"].tolist() == ROWS["n"][20:]
    with pytest.raises(HeteroError, match="No file matches"):
        read(f"{url}/*.csv", **access)
    fs, path = Store(access.get("storage"), access.get("storage_options")).open(url)
    fs.pipe_file(f"{path}/kind=b/cut.parquet", b"PAR1\x15\x04")
    with pytest.raises(HeteroError, match=r"cut\.parquet.*truncated"):
        read(url, **access)


def test_a_key_that_may_only_read_one_bucket(s3):
    write_data.fn(frame(), "s3://lake/readable", storage_options=s3.owner)
    assert values(read("s3://lake/readable", storage_options=s3.reader)) == ROWS
    with pytest.raises(HeteroError, match="refused"):
        read("s3://vault/anything", storage_options=s3.reader)
    with pytest.raises(HeteroError, match="refused"):
        write_data.fn(frame(), "s3://lake/readable", storage_options=s3.reader, overwrite=True)
    assert values(read("s3://lake/readable", storage_options=s3.reader)) == ROWS


def test_a_folder_that_may_not_be_listed_is_never_skipped(block, alice, folder):
    url = f"hdfs://127.0.0.1:{block().port}{folder}"
    write_data.fn(frame(), url, partition_on="kind", storage=block("alice"))
    alice.chmod(f"{folder}/kind=b", 0o700)
    with pytest.raises((HeteroError, PermissionError), match="kind=b"):
        read(url, storage=block("bob"))


def test_files_and_folders_on_a_web_server(tmp_path):
    pd.DataFrame(ROWS).to_parquet(tmp_path / "a.parquet")
    for n in (1, 2):
        save(tmp_path / f"days/{n}.csv.gz", gzip.compress(f"n\n{n}\n".encode()))
    with web_server(partial(Quiet, directory=tmp_path)) as site:
        assert values(read(f"{site}/a.parquet")) == ROWS
        assert values(read(f"{site}/days/")) == values(read(f"{site}/days/*.gz")) == {"n": [1, 2]}
        assert values(read(f"{site}/days")) == {"n": [1, 2]}
        signed = read(f"{site}/days/1.csv.gz?signature=hunter2", add_filename=True)
        assert values(signed) == {"n": [1], "filename": [f"{site}/days/1.csv.gz?***"]}
        with pytest.raises(HeteroError, match=r"No file matches .*absent\.csv\?\*\*\*"):
            read(f"{site}/absent.csv?signature=hunter2")
        with pytest.raises(HeteroError, match="Cannot write to"):
            write_data.fn(frame(), f"{site}/out")
    with closed_port() as port, pytest.raises(HeteroError, match="connection failed"):
        read(f"http://127.0.0.1:{port}/a.csv")
