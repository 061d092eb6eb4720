import os

import pytest
import s3fs

from prefect_hetero import Model
from tests.examples.pages import PAGES, Example, blocks_in
from tests.examples.trips import TRIPS, fare_booster
from tests.storage.conftest import environment, hadoop_home  # noqa: F401
from tests.storage.servers import S3


@pytest.fixture
def example(request, tmp_path, monkeypatch):
    """The code block that `@runs` selects, with an empty working folder."""
    page, number = request.param
    monkeypatch.chdir(tmp_path)
    failed_before = request.session.testsfailed
    yield (block := Example(blocks_in(PAGES[page].read_text())[number - 1], tmp_path))
    assert block.was_used or request.session.testsfailed > failed_before, "The example never ran"


@pytest.fixture(scope="module")
def s3():
    """A local S3 server, which this process and any cluster started later use for `s3://`."""
    with S3() as server:
        variables = {
            "AWS_ENDPOINT_URL": server.url,
            "AWS_ACCESS_KEY_ID": server.owner["key"],
            "AWS_SECRET_ACCESS_KEY": server.owner["secret"],
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_CONFIG_FILE": os.devnull,
        }
        with environment(**variables):
            s3fs.S3FileSystem.clear_instance_cache()
            client = server.client("s3", server.owner)
            client.create_bucket(Bucket="models")
            client.create_bucket(Bucket="open-data", ACL="public-read")
            days = TRIPS.assign(day=TRIPS.year.map({2024: "2026-03-01", 2025: "2026-03-02"}))
            client.put_object(Bucket="lake", Key="trips/0.parquet", Body=days.to_parquet())
            public = {"Key": "trips/0.parquet", "Body": TRIPS[:100].to_parquet()}
            client.put_object(Bucket="open-data", ACL="public-read", **public)
            yield server
            s3fs.S3FileSystem.clear_instance_cache()


@pytest.fixture
def saved_booster(s3, tmp_path):
    """The booster of the model at s3://models/fares."""
    (booster := fare_booster()).save_model(tmp_path / "fares.ubj")
    Model.load(tmp_path / "fares.ubj").save("s3://models/fares")
    return booster
