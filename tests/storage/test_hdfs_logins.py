"""Logins to a real Kerberized HDFS."""

import base64
import os
import stat
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from prefect_hetero import HDFS, HeteroError
from prefect_hetero.storage.hadoop.logins import kerberos_login
from prefect_hetero.storage.stores import Store
from tests.hdfs.minihdfs import MiniHDFS
from tests.support import wait_until


@pytest.fixture
def who(alice, folder):
    """Return a function that gives the user whom a file system writes as."""
    alice.chmod(folder, 0o777)

    def owner(fs):
        path = f"{folder}/{os.urandom(4).hex()}"
        fs.pipe_file(path, b"x")
        return alice.info(path)["owner"]

    return owner


def failure(action):
    try:
        action()
    except HeteroError as error:
        return str(error)
    return None


@pytest.mark.parametrize("option", ["kerb_ticket", "ticket_cache", "kerberos_cache"])
def test_a_ticket_cache_under_each_of_its_names(hdfs, who, option):
    fs, _ = Store(None, {"user": "bob", option: hdfs.kinit("bob")}).open(hdfs.url)
    assert who(fs) == "bob"


@pytest.mark.parametrize("settings", [True, False], ids=["HADOOP_CONF_DIR", "no-settings"])
def test_the_default_ticket_cache(hdfs, who, monkeypatch, settings):
    if settings:
        monkeypatch.setenv("HADOOP_CONF_DIR", hdfs.env["HADOOP_CONF_DIR"])
    fs, _ = Store().open("hdfs:///" if settings else hdfs.url)
    with pytest.raises(HeteroError, match=r"no Kerberos ticket in the default.*kinit"):
        fs.glob("/*")
    for user in ("alice", "bob"):
        monkeypatch.setenv("KRB5CCNAME", f"FILE:{hdfs.kinit(user)}")
        assert who(fs) == user


def test_a_keytab_s_content_touches_no_disk(hdfs, block, who, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    content = base64.encodebytes(hdfs.keytab("bob").read_bytes()).decode()
    fs = block(keytab_content=content).filesystem()
    assert who(fs) == "bob"
    held = Path(kerberos_login(fs.settings).keytab).stat()
    assert (stat.S_IMODE(held.st_mode), held.st_nlink) == (0o600, 0)
    assert not list(tmp_path.iterdir())


def test_a_keytab_of_several_principals(hdfs, block, who):
    both = hdfs.keytab("alice").read_bytes() + hdfs.keytab("bob").read_bytes()[2:]
    assert who(block(keytab_content=both, principal="bob").filesystem()) == "bob"
    assert who(block(keytab_content=both, user="alice").filesystem()) == "alice"
    with pytest.raises(HeteroError, match=r"several principals: alice@.*, bob@"):
        block(keytab_content=both).filesystem().ls("/")


def test_two_principals_side_by_side(hdfs, block, alice, folder, who, monkeypatch):
    # Nor may either of them fall back on the process's own ticket.
    monkeypatch.setenv("KRB5CCNAME", f"FILE:{hdfs.kinit('hdfs')}")
    bob = block(kerb_ticket=hdfs.kinit("bob")).filesystem()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(who, [alice, bob] * 4)) == ["alice", "bob"] * 4
    alice.pipe_file(f"{folder}/private/a", b"1")
    alice.chmod(f"{folder}/private", 0o700)
    for method in ("open", "exists", "isfile", "isdir", "find", "glob", "touch", "rm"):
        with pytest.raises(HeteroError, match=r"private/a.*refused access.*user=bob"):
            getattr(bob, method)(f"{folder}/private/a")


def test_a_ticket_cache_whose_principal_changes(hdfs, block, who):
    cache = hdfs.kinit("alice")
    fs = block(kerb_ticket=cache).filesystem()
    assert who(fs) == "alice"
    hdfs.kinit("bob", cache=cache)
    assert who(fs) == "bob"


def test_an_expired_ticket_says_so_until_it_is_refreshed(hdfs, block, who):
    cache = hdfs.kinit("bob", lifetime=2)
    fs = block(kerb_ticket=cache).filesystem()
    message = wait_until(lambda: failure(lambda: fs.ls("/")), "the ticket to expire")
    assert f"{cache} has expired" in message
    hdfs.kinit("bob", cache=cache)
    assert who(fs) == "bob"


def test_wrong_credentials_say_what_is_wrong(hdfs, block, tmp_path):
    keytab = hdfs.keytab("alice").read_bytes()
    (text := tmp_path / "notes.txt").write_text("not a secret")
    # The entries keep their form, but every key is corrupted.
    stale, offset = bytearray(keytab), 2
    while offset < len(stale):
        offset += 4 + int.from_bytes(stale[offset : offset + 4])
        stale[offset - 8] ^= 0xFF
    cases = {
        "absent.keytab does not exist": block(keytab=tmp_path / "absent.keytab"),
        "notes.txt cannot be read: it is not a keytab": block(keytab=text),
        "no Kerberos ticket in the ticket cache .*absent": block(kerb_ticket=tmp_path / "absent"),
        "no Kerberos ticket in the ticket cache .*notes": block(kerb_ticket=text),
        "is for alice@.* principal bob": block("alice", principal="bob"),
        "is for alice@.* user bob": block(kerb_ticket=hdfs.kinit("alice"), user="bob"),
        "could not log in as alice@.*(incorrect|integrity)": block(keytab_content=bytes(stale)),
        "carol@.* not found": block(keytab_content=keytab.replace(b"alice", b"carol")),
        "asks for Kerberos, but .* say simple": block(
            extra_conf={"hadoop.security.authentication": "simple"}
        ),
    }
    for expected, wrong in cases.items():
        with pytest.raises(HeteroError, match=expected):
            wrong.filesystem().glob("/*.parquet")


def test_users_of_an_hdfs_without_kerberos(hadoop_home, tmp_path):
    conf = {
        "hadoop.security.authentication": "simple",
        "dfs.data.transfer.protection": "",
        "dfs.block.access.token.enable": "false",
    }
    with MiniHDFS(hadoop_home, tmp_path, conf) as plain:

        def write_as(number):
            user = ("ada", "bob")[number % 2]
            fs = HDFS(host="127.0.0.1", port=plain.port, user=user).filesystem()
            fs.pipe_file(f"/{number}/file", b"x")
            return fs.info(f"/{number}/file")["owner"]

        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(write_as, range(8))) == ["ada", "bob"] * 4
    assert "HADOOP_USER_NAME" not in os.environ
