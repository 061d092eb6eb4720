import subprocess
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker
from prefect.settings import PREFECT_API_URL, temporary_settings

from prefect_hetero.clusters.hosts.relay import relay

GATEWAY = "10.1.0.1"


def run(line):
    subprocess.run(line.split(), check=True)


@pytest.fixture(scope="session", autouse=True)
def etc_hosts(tmp_path_factory):
    """Set up the tests' own network, and give the file that stands for /etc/hosts in it."""
    # `make test-platforms` has just made this namespace. Any other must not be changed.
    assert not any(link.isup for link in psutil.net_if_stats().values())
    hosts = tmp_path_factory.mktemp("etc") / "hosts"
    hosts.write_text(Path("/etc/hosts").read_text() + "\n")
    run(f"mount --bind {hosts} /etc/hosts")
    run("mount -t tmpfs tmpfs /run")
    run("ip link set lo up")
    # Every address of the pods and instances is this machine's.
    run("ip address add 10.0.0.1/16 dev lo")
    run("ip link add switch type bridge")
    run(f"ip address add {GATEWAY}/24 dev switch")
    run("ip link set switch up")
    return hosts


@pytest.fixture(scope="session")
def shared_url(prefect_api):
    """The Prefect server, at an address that other hosts can reach."""
    with relay((GATEWAY, 0), ("127.0.0.1", urlsplit(prefect_api).port)) as port:
        yield f"http://{GATEWAY}:{port}/api"
        # Prefect would otherwise go on trying to send these, for minutes.
        APILogWorker.drain_all()
        EventsWorker.drain_all()


@pytest.fixture
def shared_api(shared_url):
    with temporary_settings({PREFECT_API_URL: shared_url}):
        yield
