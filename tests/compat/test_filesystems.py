"""The private parts of fsspec that the storage code relies on."""

from functools import partial

import pytest
from dask.tokenize import tokenize
from fsspec import AbstractFileSystem
from fsspec.implementations.http import HTTPFileSystem
from fsspec.implementations.local import LocalFileSystem

from prefect_hetero._compat.filesystems import CustomIdentity, CustomStatusCheck, strip_protocol
from tests.storage.servers import Quiet, web_server


def test_strip_protocol_keeps_the_whole_name():
    assert strip_protocol(LocalFileSystem(), "file:///data/a::b.csv") == "/data/a::b.csv"


def test_identity_decides_equality_hash_and_token():
    class Named(CustomIdentity, AbstractFileSystem):
        cachable = False

        def identity(self):
            return self.digest

    first, same, other = Named(), Named(), Named()
    first.digest, same.digest, other.digest = "a1", "a1", "b2"
    assert first == same != other
    assert hash(first) == hash(same) != hash(other)
    assert tokenize(first) == tokenize(same) != tokenize(other)


def test_check_status_sees_each_response(tmp_path):
    seen = []

    class Watched(CustomStatusCheck, HTTPFileSystem):
        def check_status(self, response, url):
            seen.append(response.status)
            super().check_status(response, url)

    (tmp_path / "present").write_bytes(b"1")
    with web_server(partial(Quiet, directory=tmp_path)) as url:
        assert Watched().cat_file(f"{url}/present") == b"1"
        with pytest.raises(FileNotFoundError):
            Watched().cat_file(f"{url}/absent")
    assert seen == [200, 404]
