"""S3 against moto's server. GCS as far as it goes without a network."""

import json
import sys
import time

import fsspec
import pytest
from botocore.exceptions import ClientError
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from gcsfs.credentials import GoogleCredentials
from gcsfs.retry import validate_response
from prefect_aws import AwsCredentials, MinIOCredentials
from prefect_gcp import GcpCredentials

from prefect_hetero import HDFS, HeteroError
from prefect_hetero.storage import credentials
from prefect_hetero.storage.stores import Store, explained
from tests.storage.servers import closed_port


def aws(options, **fields):
    return AwsCredentials(
        aws_access_key_id=options["key"],
        aws_secret_access_key=options["secret"],
        region_name="us-east-1",
        aws_client_parameters={"endpoint_url": options["endpoint_url"]},
        **fields,
    )


def minio(options):
    return MinIOCredentials(
        minio_root_user=options["key"],
        minio_root_password=options["secret"],
        aws_client_parameters={"endpoint_url": options["endpoint_url"]},
    )


def put(s3, key, body=b"1", bucket="lake"):
    s3.client("s3", s3.owner).put_object(Bucket=bucket, Key=key, Body=body)


def read(store, pattern):
    with explained(pattern):
        fs, path = store.open(pattern)
        return {name: fs.cat_file(name) for name in fs.glob(path)}


@pytest.mark.parametrize(
    "make",
    [lambda o: Store(None, o), lambda o: Store(aws(o)), lambda o: Store(minio(o))],
    ids=["options", "aws-block", "minio-block"],
)
def test_a_key_that_may_only_read_one_bucket(s3, make):
    put(s3, "one/a.csv")
    store = make(s3.reader)
    assert read(store, "s3://lake/one/*.csv") == {"lake/one/a.csv": b"1"}
    with pytest.raises(ClientError, match="AccessDenied"):
        s3.client("s3", s3.reader).list_buckets()
    with pytest.raises(HeteroError, match=r"s3://vault/\*.*refused"):
        read(store, "s3://vault/*")


def test_options_override_the_block(s3):
    put(s3, "gold", bucket="vault")
    assert read(Store(aws(s3.reader), s3.owner), "s3://vault/g*") == {"vault/gold": b"1"}


def test_a_role_is_assumed_and_renewed(s3, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_STS", s3.url)
    put(s3, "role/a")
    with pytest.raises(HeteroError, match="refused"):
        read(Store(aws(s3.deputy)), "s3://lake/role/*")
    store = Store(aws(s3.deputy, assume_role_arn=s3.role))
    assert read(store, "s3://lake/role/*") == {"lake/role/a": b"1"}
    first = store.open("s3://lake")[0]
    assert store.open("s3://lake")[0] is first
    for identity, (renew_at, keys) in credentials._assumed.items():
        assert renew_at < time.time() + 1800
        credentials._assumed[identity] = (0, keys)
    assert store.open("s3://lake")[0].key != first.key


def test_a_listing_is_never_stale(s3):
    store = Store(None, s3.reader)
    put(s3, "growing/a")
    assert len(read(store, "s3://lake/growing/*")) == 1
    put(s3, "growing/b")
    assert len(read(store, "s3://lake/growing/*")) == 2


def test_failures_are_explained_without_secrets(s3):
    once = {"config_kwargs": {"retries": {"total_max_attempts": 1}}}
    with closed_port() as port:
        cases = {
            "no option `secrets`": {**s3.reader, "secrets": "misplaced"},
            "no usable credentials": {"endpoint_url": s3.url},
            "wrong or expired.*signature": {**s3.reader, "secret": "mistyped"},
            "wrong or expired.*Key Id": {**s3.reader, "key": "unknown"},
            "connection failed": {**s3.reader, "endpoint_url": f"http://127.0.0.1:{port}", **once},
        }
        for expected, options in cases.items():
            with pytest.raises(HeteroError, match=expected) as caught:
                read(Store(None, options), "s3://lake/one/*.csv")
            assert options.get("secret", "\0") not in str(caught.value)


def test_a_missing_object_stays_a_missing_file(s3):
    fs, path = Store(None, s3.reader).open("s3://lake/absent#1.csv")
    assert path == "lake/absent#1.csv"
    with pytest.raises(FileNotFoundError), explained("s3://lake/absent#1.csv"):
        fs.open(path)


@pytest.mark.parametrize("field", ["service_account_info", "service_account_file"])
def test_a_gcp_block_gives_gcsfs_its_service_account(tmp_path, field):
    key = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    account = {
        "type": "service_account",
        "project_id": "fares",
        "private_key": key.decode(),
        "client_email": "reader@fares.invalid",
        "token_uri": "https://fares.invalid/token",
    }
    (file := tmp_path / "account.json").write_text(json.dumps(account))
    block = GcpCredentials(**{field: file if field.endswith("file") else account})
    options = credentials.credentials_of(block).options
    file.unlink()
    # Only the part of gcsfs that takes these options: the whole would look for a metadata server.
    taken = GoogleCredentials(access="read_only", on_google=False, **options)
    assert taken.project == "fares"
    assert taken.credentials.service_account_email == "reader@fares.invalid"


@pytest.mark.parametrize(("status", "expected"), [(401, "wrong or expired"), (403, "refused")])
def test_gcs_refusals_are_explained(status, expected):
    with pytest.raises(HeteroError, match=expected), explained("gs://lake/a"):
        validate_response(status, b'{"error": {"message": "No."}}', "lake/a")


def test_keys_in_the_url_are_refused_and_not_shown():
    with pytest.raises(HeteroError, match=r"s3://key:\*\*\*@lake/a\b.*do not go in the URL"):
        Store().open("s3://key:hunter2@lake/a")


def test_a_block_for_another_store_is_refused():
    with pytest.raises(HeteroError, match="a Block for hdfs"):
        Store(HDFS(host="lake")).open("s3://lake/a")


@pytest.mark.parametrize(
    ("url", "module", "extra"),
    [
        ("s3://lake/a", "s3fs", "s3"),
        ("gs://lake/a", "gcsfs", "gcs"),
        ("https://127.0.0.1/a", "fsspec.implementations.http", "http"),
    ],
)
def test_a_missing_library_names_its_extra(monkeypatch, url, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    registry = sys.modules[fsspec.get_filesystem_class.__module__]._registry
    monkeypatch.delitem(registry, url.partition(":")[0], raising=False)
    with pytest.raises(HeteroError, match=rf"pip install 'prefect-hetero\[{extra}\]'"):
        Store().open(url)
