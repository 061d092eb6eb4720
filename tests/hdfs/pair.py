"""A Kerberized HDFS with two NameNodes, which form the name service `lake`."""

import shutil

from tests.hdfs.minihdfs import _BLOCK_REPORT, _SERVER, SUPERUSER, MiniHDFS, _free_ports


class PairedHDFS(MiniHDFS):
    """NameNode `a` starts as the standby, and `b` as the active one."""

    def __init__(self, home, workdir):
        super().__init__(home, workdir)
        taken = {self.port, self._kdc_port, *self._other_ports}
        ports = iter(set(_free_ports(len(taken) + 4)) - taken)
        self._conf = {
            "fs.defaultFS": "hdfs://lake",
            "dfs.nameservices": "lake",
            "dfs.ha.namenodes.lake": "a,b",
            "dfs.namenode.shared.edits.dir": f"file://{self.workdir}/edits",
            **{
                f"dfs.namenode.{kind}-address.lake.{name}": f"127.0.0.1:{next(ports)}"
                for kind in ("rpc", "http")
                for name in "ab"
            },
        }

    def _start_hadoop(self):
        (self.workdir / "edits").mkdir()
        self._run([*self._namenode("a"), "-format"])
        shutil.copytree(self.workdir / "a", self.workdir / "b")
        self._spawn("datanode", self._java(f"{_SERVER}.datanode.DataNode"))
        for name in "ab":
            self._spawn(name, self._namenode(name))
        self._wait("datanode", _BLOCK_REPORT, 1)
        self.activate("b")

    def activate(self, name):
        admin = self._java("org.apache.hadoop.hdfs.tools.DFSHAAdmin")
        ticket = f"FILE:{self.kinit(SUPERUSER)}"
        self._run([*admin, "-transitionToActive", "--forceactive", name], KRB5CCNAME=ticket)

    def kill(self, name):
        self._stop(name)

    def _namenode(self, name):
        own = [f"-Ddfs.ha.namenode.id={name}", f"-Ddfs.namenode.name.dir={self.workdir}/{name}"]
        return self._java(f"{_SERVER}.namenode.NameNode", *own)
