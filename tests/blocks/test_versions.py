import pytest

from prefect_hetero.clusters import versions
from prefect_hetero.clusters.rpc import SchedulerRPC
from prefect_hetero.errors import HeteroError


def test_a_scheduler_of_another_release_is_refused_before_it_has_a_client(cluster, monkeypatch):
    with SchedulerRPC(cluster.address) as scheduler:
        versions.check_scheduler(scheduler)
        other = {**versions.own_versions(), "prefect-hetero": "9.9.0"}
        monkeypatch.setattr(versions, "own_versions", lambda: other)
        with pytest.raises(HeteroError, match=r"scheduler has prefect-hetero .* flow has 9\.9\.0"):
            versions.check_scheduler(scheduler)
