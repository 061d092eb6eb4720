import pytest

from tests.failures.helpers import forget_earlier_tests


@pytest.fixture
def cluster(cluster):
    forget_earlier_tests(cluster)
    return cluster
