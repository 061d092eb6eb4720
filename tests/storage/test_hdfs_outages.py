"""A real HDFS that is down, frozen or restarting."""

import os
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import pytest

from prefect_hetero import HDFS, HeteroError
from prefect_hetero.data.staging import StagedWrite
from prefect_hetero.storage.stores import Store
from tests.hdfs.pair import PairedHDFS
from tests.storage.servers import closed_port, silent_port
from tests.support import wait_until

DATA = random.Random(0).randbytes(30_000)


@contextmanager
def frozen(hdfs, name):
    os.kill(hdfs.pid(name), signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(hdfs.pid(name), signal.SIGCONT)


def test_a_wrong_port_is_never_reported_as_an_empty_folder(block):
    with closed_port() as port:
        fs = block("alice", port=port, timeout_seconds=0.2).filesystem()
        for method in (fs.glob, fs.find, fs.exists, fs.isdir):
            with pytest.raises(HeteroError, match=f"127.0.0.1:{port} refuses connections.*port"):
                method("/trips/*.parquet")


def test_the_web_port_is_distinguished_from_the_rpc_port(hdfs, block):
    fs = block("alice", port=hdfs.web_port, timeout_seconds=2).filesystem()
    with pytest.raises(HeteroError, match="must be the RPC port"):
        fs.ls("/")


def test_a_frozen_namenode(hdfs, block, alice, folder):
    fs = block("alice", timeout_seconds=1).filesystem()
    with frozen(hdfs, "namenode"), pytest.raises(HeteroError, match="does not answer"):
        fs.rm(folder, recursive=True)
    assert alice.exists(folder), "a call that was given up on must not take effect later"


def test_a_failed_write_does_not_wait_for_a_frozen_namenode(hdfs, block, alice, folder):
    store = Store(block("alice", timeout_seconds=600))
    output = StagedWrite(f"{hdfs.url}{folder}/out", store, is_file=False, overwrite=False)
    with ExitStack() as outage:
        with suppress(ZeroDivisionError), output:
            outage.enter_context(frozen(hdfs, "namenode"))
            raise ZeroDivisionError
        assert "tidy" in [thread.name for thread in threading.enumerate()]
    wait_until(lambda: not alice.ls(folder), "the hidden folder to be removed after all")


def test_a_frozen_datanode(hdfs, block, alice, folder):
    alice.pipe_file(f"{folder}/a", DATA)
    fs = block("alice", timeout_seconds=1).filesystem()
    with frozen(hdfs, "datanode"):
        with pytest.raises(HeteroError, match=r"NameNode answers.*DataNodes"):
            fs.cat_file(f"{folder}/a")
        with pytest.raises(HeteroError, match=r"NameNode answers.*DataNodes"):
            fs.pipe_file(f"{folder}/b", DATA)


def test_a_restart_costs_a_retry_and_a_keytab_outlives_its_ticket(
    hdfs, block, alice, folder, tmp_path, monkeypatch
):
    brief = tmp_path / "krb5.conf"
    brief.write_text("[libdefaults]\nticket_lifetime = 4s\n")
    monkeypatch.setenv("KRB5_CONFIG", f"{brief}:{hdfs.env['KRB5_CONFIG']}")
    fs = block("alice", timeout_seconds=120).filesystem()
    fs.pipe_file(f"{folder}/a", DATA)
    fs.pipe_file(f"{folder}/b", DATA)
    later_ticket = block(kerb_ticket=hdfs.kinit("alice", lifetime=5)).filesystem()
    reading = fs.open(f"{folder}/a", block_size=1000)
    start = reading.read(2000)

    def expired():
        try:
            later_ticket.ls("/")
        except HeteroError as error:
            return "expired" in str(error)

    wait_until(expired, "the keytab's first ticket to expire")
    hdfs.stop_namenode()
    with ThreadPoolExecutor() as pool:
        try:
            rest = pool.submit(reading.read)
            other = pool.submit(fs.cat_file, f"{folder}/b")
            made = pool.submit(fs.mkdir, f"{folder}/c")
            with pytest.raises(HeteroError, match="refuses connections"):
                block("alice", timeout_seconds=0.5).filesystem().ls("/")
            assert not other.done()
        finally:
            hdfs.start_namenode()
        assert start + rest.result() == other.result() == DATA
        made.result()
    assert alice.isdir(f"{folder}/c")


def test_a_read_survives_a_datanode_restart_but_never_mixes_two_versions(
    hdfs, block, alice, folder
):
    alice.pipe({f"{folder}/kept": DATA, f"{folder}/replaced": DATA})
    fs = block("alice", timeout_seconds=120).filesystem()
    kept, replaced = fs.open(f"{folder}/kept"), fs.open(f"{folder}/replaced")
    alice.pipe_file(f"{folder}/replaced", DATA[::-1])
    hdfs.stop_datanode()
    with ThreadPoolExecutor() as pool:
        try:
            waiting = pool.submit(kept.read)
            with pytest.raises(HeteroError, match="changed while it was being read"):
                replaced.read()
        finally:
            hdfs.start_datanode()
        assert waiting.result() == DATA


@pytest.mark.parametrize("first", [closed_port, silent_port], ids=["dead", "frozen"])
def test_a_name_service_skips_an_unavailable_first_namenode(
    hdfs, folder, tmp_path, monkeypatch, first
):
    with first() as port:
        conf = {
            "fs.defaultFS": "hdfs://lake",
            "dfs.ha.namenodes.lake": "one, two",
            "dfs.namenode.rpc-address.lake.one": f"127.0.0.1:{port}",
            "dfs.namenode.rpc-address.lake.two": f"${{machine}}:{hdfs.port}",
            "machine": "127.0.0.1",
        }
        pairs = [
            f"<property><name>{k}</name><value>{v}</value></property>" for k, v in conf.items()
        ]
        (tmp_path / "hdfs-site.xml").write_text(f"<configuration>{''.join(pairs)}</configuration>")
        monkeypatch.setenv("HADOOP_CONF_DIR", str(tmp_path))
        store = Store(HDFS(keytab=hdfs.keytab("alice"), timeout_seconds=5))
        fs, path = store.open(f"hdfs://lake{folder}/a")
        fs.pipe_file(path, DATA)
        fs, path = store.open(f"hdfs://{folder}/a")
        assert fs.cat_file(path) == DATA


def test_a_real_failover(hadoop_home, tmp_path, monkeypatch):
    with PairedHDFS(hadoop_home, tmp_path) as pair, ThreadPoolExecutor() as pool:
        monkeypatch.setenv("KRB5_CONFIG", pair.env["KRB5_CONFIG"])
        login = {"keytab": pair.keytab("hdfs"), "conf_dir": pair.env["HADOOP_CONF_DIR"]}
        fs = HDFS(host="lake", timeout_seconds=120, **login).filesystem()
        fs.pipe_file("/before", DATA)
        pair.kill("b")
        waiting = pool.submit(fs.cat_file, "/before")
        with pytest.raises(HeteroError, match=r"No NameNode is ready.*Check that one is active"):
            HDFS(timeout_seconds=1, **login).filesystem().ls("/")
        pair.activate("a")
        assert waiting.result() == DATA
        fs.mv("/before", "/after")
        assert fs.ls("/", detail=False) == ["/after"]
