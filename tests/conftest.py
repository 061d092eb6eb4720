import os
import signal
import tempfile
from contextlib import ExitStack

# Prefect reads these when it is imported, and child processes inherit them.
_HOME = tempfile.TemporaryDirectory(prefix="prefect-home-")
for _name in [name for name in os.environ if name.startswith(("PREFECT_", "MLFLOW_"))]:
    del os.environ[_name]
os.environ.update(
    PREFECT_HOME=_HOME.name,
    PREFECT_SERVER_ANALYTICS_ENABLED="false",
    PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS="120",
    DO_NOT_TRACK="1",
    MLFLOW_DISABLE_TELEMETRY="true",
    AWS_EC2_METADATA_DISABLED="true",
)

# A shell starts background jobs with Ctrl-C ignored, which the tests' own processes would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

import pytest  # noqa: E402
from distributed import Future  # noqa: E402
from hypothesis import settings  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")

# Every fixture that starts a cluster, a server, HDFS or a browser is, or depends on, one of these.
# Mark a test `slow` if it starts one in another way, or `quick` to run it in spite of its fixtures.
_SLOW_FIXTURES = {"prefect_api", "hadoop_home", "mlflow_server", "s3", "served"}


@pytest.fixture(scope="session")
def prefect_api():
    """The URL of a real Prefect server, which this process's settings point at."""
    from prefect.settings import PREFECT_API_URL
    from prefect.testing.utilities import prefect_test_harness

    with prefect_test_harness(server_startup_timeout=120):
        yield PREFECT_API_URL.value()


@pytest.fixture(scope="session")
def cluster(prefect_api, tmp_path_factory):
    """One CPU worker and two GPU-pool workers, shared by the tests that do not break them."""
    from tests.clusters import ProcessCluster

    with ProcessCluster(tmp_path_factory.mktemp("cluster"), cpu=1, gpu=2) as running:
        yield running


@pytest.fixture(scope="session")
def mlflow_server(tmp_path_factory):
    """The URL of a real MLflow server. Give each test's models names of their own."""
    from tests.tracking.servers import tracking_server

    with tracking_server(tmp_path_factory.mktemp("mlflow")) as url:
        yield url


@pytest.fixture(autouse=True)
def _default_console_log_level():
    """Importing a demo sets this variable, and a later test's commands would inherit it."""
    os.environ.pop("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", None)


@pytest.fixture(autouse=True)
def _no_futures_left(request):
    """A future in a reference cycle would leave its key for the next test of the shared cluster."""
    shared = "cluster" in request.fixturenames and request.getfixturevalue("cluster")
    yield
    if (client := getattr(shared, "client", None)) and (keys := list(client.futures)):
        client.cancel([Future(key, client) for key in keys])


@pytest.fixture
def start_cluster(prefect_api, tmp_path_factory):
    """Start a cluster of the test's own, which it may break."""
    from tests.clusters import ProcessCluster

    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(
            ProcessCluster(tmp_path_factory.mktemp("cluster"), **options)
        )


def pytest_configure(config):
    for marker in (
        "quick: runs in `make test-quick`; added to each test that is not slow and needs no server",
        "slow: left out of `make test-quick` although its fixtures start no server",
    ):
        config.addinivalue_line("markers", marker)


def pytest_runtest_setup(item):
    from prefect_hetero.clusters.gpus import visible_gpus
    from tests.gpu import simulator

    if item.get_closest_marker("gpu") and not visible_gpus():
        pytest.skip("this machine has no GPU; `make test-gpu` simulates two")
    if item.get_closest_marker("real_gpu") and simulator.is_active():
        pytest.skip("this needs a real GPU")
    if item.get_closest_marker("simulated_gpu") and not simulator.is_active():
        pytest.skip("this needs the simulator to imitate another kind of machine")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Mark the quick tests, and keep tests that share servers in the same xdist process."""
    for item in items:
        needs_server = _SLOW_FIXTURES.intersection(item.fixturenames)
        if not (needs_server or item.get_closest_marker("slow") or item.get_closest_marker("gpu")):
            item.add_marker(pytest.mark.quick)
    if config.pluginmanager.hasplugin("xdist"):
        for item in items:
            shares = item.path.parent.name in ("storage", "project")
            group = item.path.parent if shares else item.path
            item.add_marker(pytest.mark.xdist_group(f"{group.parent.name}-{group.stem}"))
