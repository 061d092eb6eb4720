"""Prefect imports this through an entry point, to learn our Block types."""

from prefect_hetero.clusters.existing import ExistingCluster
from prefect_hetero.clusters.local import LocalMixedCluster
from prefect_hetero.clusters.rmm import RMMConfig
from prefect_hetero.storage.hdfs import HDFS

__all__ = ["HDFS", "ExistingCluster", "LocalMixedCluster", "RMMConfig"]
