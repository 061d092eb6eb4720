"""The example that reads from a Kerberized HDFS."""

import shutil

from prefect_hetero import HDFS
from tests.clusters import ProcessCluster
from tests.examples.pages import in_a_flow, runs
from tests.examples.trips import TRIPS, write_trips
from tests.hdfs.minihdfs import MiniHDFS
from tests.hdfs.upload import upload


@runs("storage", 1)
def test_kerberized_hdfs(example, hadoop_home, prefect_api, tmp_path, monkeypatch):
    hdfs = MiniHDFS(hadoop_home, tmp_path / "hdfs")
    # The workers' Hadoop settings say where the name service `lake` is.
    lake = {"dfs.ha.namenodes.lake": "a", "dfs.namenode.rpc-address.lake.a": hdfs.url[7:]}
    settings = (f"<property><name>{k}</name><value>{v}</value></property>" for k, v in lake.items())
    (tmp_path / "hdfs-site.xml").write_text(f"<configuration>{''.join(settings)}</configuration>")
    for name, value in (hdfs.env | {"HADOOP_CONF_DIR": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)

    with hdfs, ProcessCluster(tmp_path / "cluster", gpu=0) as cluster:
        shutil.copy(hdfs.workdir / "conf/core-site.xml", tmp_path)
        keytab = shutil.copy(hdfs.keytab("alice"), example.move("/etc/security") / "etl.keytab")
        files = HDFS(host="127.0.0.1", port=hdfs.port, keytab=keytab).filesystem()
        upload(files, write_trips(tmp_path / "trips"), "/trips")
        files.chmod("/trips", 0o700)
        trips = in_a_flow(cluster.runner(), lambda: example.run()["trips"].result().compute())
    HDFS.delete("lake")
    assert sorted(trips.trip_id) == list(TRIPS.trip_id)
