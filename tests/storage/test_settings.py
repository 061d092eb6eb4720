"""Blocks, options, routes and URLs: all that needs no server."""

import base64
import pickle
import struct
from pathlib import Path

import pytest
from dask.tokenize import tokenize
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from prefect_hetero import HDFS, HeteroError
from prefect_hetero.storage.hadoop.diagnosis import FailureKind, classify
from prefect_hetero.storage.hadoop.kerberos import principals_in
from prefect_hetero.storage.hadoop.routes import find_route, plan_route
from prefect_hetero.storage.hadoop.settings import Settings, from_options
from prefect_hetero.storage.stores import Store, explained, is_local, redact


def keytab_for(*names):
    def entry(name):
        parts = [b"LAKE", *name.encode().split(b"/")]
        body = struct.pack(">H", len(parts) - 1)
        body += b"".join(struct.pack(">H", len(part)) + part for part in parts) + b"the key itself"
        return struct.pack(">i", len(body)) + body

    hole = struct.pack(">i", -3) + bytes(3)
    return b"\x05\x02" + hole + b"".join(map(entry, names))


KEYTAB = keytab_for("ada")
KEYTAB_TEXT = base64.b64encode(KEYTAB).decode()


def test_a_keytab_s_principals():
    assert principals_in(keytab_for("ada", "etl/node", "ada")) == ["ada@LAKE", "etl/node@LAKE"]


@given(st.integers(0, len(KEYTAB) - 1))
def test_a_keytab_cut_anywhere_is_refused(length):
    with pytest.raises(ValueError, match=r"not a keytab|cut short|no keys"):
        principals_in(KEYTAB[:length])


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"keytab": "/k", "kerb_ticket": "/t"}, "one way to log in"),
        ({"keytab": "/k", "keytab_content": KEYTAB_TEXT}, "one way to log in"),
        ({"keytab_content": KEYTAB_TEXT[:-8]}, "cut short"),
        ({"keytab_content": "/etc/ada.keytab"}, "output of `base64 FILE`"),
        ({"keytabs": "/k"}, "no field 'keytabs'. Did you mean 'keytab'"),
        ({"host": "hdfs://lake:8020"}, "bare host name"),
        ({"port": 70000}, "65535"),
        ({"timeout_seconds": 0}, "greater than 0"),
    ],
)
def test_a_block_refuses_mistakes_without_quoting_its_keytab(fields, expected):
    with pytest.raises(ValidationError, match=expected) as caught:
        HDFS(**fields)
    assert KEYTAB_TEXT[:12] not in str(caught.value)


def test_every_field_is_titled_and_described():
    assert all(field.title and field.description for field in HDFS.model_fields.values())


def test_a_saved_block_opens_by_name(prefect_api):
    block = HDFS(host="lake", keytab_content=KEYTAB, extra_conf={"a": "b"})
    block.save("by-name", overwrite=True)
    fs, path = Store("hetero-hdfs/by-name").open("hdfs:///trips")
    assert (fs.settings, path) == (block.filesystem().settings, "/trips")
    assert fs.settings.keytab_content == KEYTAB
    shown = f"{block!r} {block} {block.model_dump_json()} {fs.settings}"
    assert KEYTAB_TEXT not in shown
    assert "the key itself" not in shown
    for name in ("hetero-hdfs/absent", "by-name", "no-such-type/by-name"):
        with pytest.raises(HeteroError, match="Block"):
            Store(name)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        pytest.param(
            {"host": "default", "port": 0, "user": "ada", "kerb_ticket": Path("/t")},
            Settings(user="ada", kerb_ticket="/t"),
            id="pyarrow",
        ),
        pytest.param(
            {"ticket_cache": "/t", "pars": {"a": True}, "token": None, "driver": "libhdfs3"},
            Settings(kerb_ticket="/t", extra_conf=(("a", "true"),)),
            id="hdfs3",
        ),
        pytest.param(
            {"replication": "2", "autoconf": "false", "extra_conf": '{"a": 1}'},
            Settings(replication=2, autoconf=False, extra_conf=(("a", "1"),)),
            id="command-line",
        ),
    ],
)
def test_option_names_keep_their_meaning(options, expected):
    assert from_options(options) == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"kerb_tiket": "/t"}, "no option `kerb_tiket`. Did you mean 'kerb_ticket'"),
        ({"kerb_ticket": "/t", "ticket_cache": "/u"}, "given twice"),
        ({"token": "abc"}, "HADOOP_TOKEN_FILE_LOCATION"),
        ({"port": "http"}, "whole number"),
        ({"timeout_seconds": "soon"}, "number above 0"),
        ({"extra_conf": "a=b"}, "must map names"),
    ],
)
def test_mistaken_options(options, expected):
    with pytest.raises(HeteroError, match=expected):
        Store(None, options).open("hdfs://lake/trips")


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("hdfs:///a", ("lake", 9000, None)),
        ("HDFS://lake/a", ("lake", 9000, None)),
        ("hdfs://ada@lake:1/a", ("lake", 1, "ada")),
        ("hdfs://pond/a", ("pond", None, None)),
    ],
)
def test_the_url_overrides_the_block(url, expected):
    fs, path = Store(HDFS(host="lake", port=9000)).open(url)
    assert (fs.settings.host, fs.settings.port, fs.settings.user, path) == (*expected, "/a")


CONF = {
    "fs.defaultFS": "hdfs://home:9000",
    "dfs.ha.namenodes.pair": "a,b",
    "dfs.namenode.rpc-address.pair.a": "one:1",
    "dfs.namenode.rpc-address.pair.b": "two:2",
    "dfs.namenode.rpc-address.single": "three:3",
}


@pytest.mark.parametrize(
    ("host", "port", "namenodes"),
    [
        (None, None, ("home:9000",)),
        ("home", None, ("home:9000",)),
        ("other", None, ("other:8020",)),
        ("other", 1, ("other:1",)),
        ("pair", 8020, ("one:1", "two:2")),
        ("single", None, ("three:3",)),
    ],
)
def test_routes(host, port, namenodes):
    assert plan_route("hdfs", host, port, CONF).namenodes == namenodes


def test_mistaken_hadoop_settings(tmp_path):
    with pytest.raises(HeteroError, match="No NameNode is named"):
        find_route(Settings(), "hdfs")
    with pytest.raises(HeteroError, match=r"has no core-site\.xml"):
        find_route(Settings(conf_dir=str(tmp_path)), "hdfs")
    (tmp_path / "core-site.xml").write_text("<configuration>")
    with pytest.raises(HeteroError, match=r"core-site\.xml cannot be read"):
        find_route(Settings(conf_dir=str(tmp_path)), "hdfs")


def test_a_file_name_does_not_affect_how_an_error_is_classified():
    error = RuntimeError('RPCError("java.io.IOException", "Odd /logs/DataNode/SaslException")')
    assert classify(error) is FailureKind.OTHER


@pytest.mark.parametrize("name", ["a#1?.csv", "a::b.csv", "a b%20c"])
def test_local_names_keep_special_characters_and_need_no_block(tmp_path, name):
    for url in (f"{tmp_path}/{name}", f"file://{tmp_path}/{name}"):
        assert is_local(url)
        assert Store(HDFS(host="lake")).open(url)[1] == f"{tmp_path}/{name}"


def test_other_fsspec_stores_open_too():
    fs, path = Store().open("memory://a/b")
    assert (fs.protocol, path, is_local("memory://a/b")) == ("memory", "/a/b", False)
    with pytest.raises(HeteroError, match="No store is called hfds://"):
        Store().open("hfds://lake/a")


def test_arguments_in_the_wrong_place():
    with pytest.raises(HeteroError, match="go in `storage_options`"):
        Store({"key": "a"})
    with pytest.raises(HeteroError, match="goes in `storage`"):
        Store(None, HDFS())


def test_a_store_pickles_and_tokenizes_by_its_credentials():
    store = Store(HDFS(keytab_content=KEYTAB), {"user": "ada"})
    same = Store(HDFS(keytab_content=KEYTAB), {"user": "ada"})
    assert tokenize(store) == tokenize(same) == tokenize(pickle.loads(pickle.dumps(store)))
    assert tokenize(store) != tokenize(Store(HDFS(keytab_content=keytab_for("bob"))))
    assert repr(store) == "<Store with credentials>"


secrets = st.text("XYZ0%&=+:@.~-", min_size=1).map(lambda text: f"Q{text}Q")


@given(password=secrets, query=secrets)
def test_redact_leaves_no_secret(password, query):
    text = f"at 'https://ada:{password}@host:1/a.csv?s={query}' and s3://k:{password}@b/c?.csv."
    assert redact(text) == "at 'https://ada:***@host:1/a.csv?***' and s3://k:***@b/c?.csv."


@pytest.mark.parametrize("error", [FileNotFoundError("a"), ValueError("not Parquet")])
@pytest.mark.parametrize("url", ["/a", "s3://lake/a"])
def test_other_errors_are_raised_unchanged(url, error):
    with pytest.raises(type(error)) as caught, explained(url):
        raise error
    assert caught.value is error
