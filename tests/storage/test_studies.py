"""A search's study in a folder on HDFS or S3."""

from prefect_aws import AwsCredentials

from prefect_hetero.training.tuning.location import locate
from prefect_hetero.training.tuning.storage import StoredStudy
from prefect_hetero.training.tuning.study import Study
from tests.tuning.test_study import ORIGIN, SETTINGS, finish


def assert_continued(url, storage):
    def opened():
        return StoredStudy(locate(url, None, storage, "/"), "minimize")

    outcome, frozen = finish(Study(SETTINGS, "minimize", ORIGIN, "a"))
    opened().add(frozen)
    assert Study(SETTINGS, "minimize", ORIGIN, "b", opened().trials).trials == [outcome]


def test_a_study_on_hdfs(hdfs, block, folder):
    assert_continued(f"{hdfs.url}{folder}/study", block("alice"))


def test_a_study_on_s3(s3):
    credentials = AwsCredentials(
        aws_access_key_id=s3.owner["key"],
        aws_secret_access_key=s3.owner["secret"],
        aws_client_parameters={"endpoint_url": s3.url},
    )
    assert_continued("s3://lake/study", credentials)
