import pytest

from tests.failures.helpers import forget_earlier_tests


@pytest.fixture(scope="module")
def cluster(cluster):
    forget_earlier_tests(cluster)
    return cluster
