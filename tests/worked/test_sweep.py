"""The scaling sweep, on a pool that it cannot scale and on one that it can."""

import os
import signal
import subprocess
import sys
from itertools import groupby

import pandas as pd
import pytest

from prefect_hetero import HeteroError
from prefect_hetero.flows import sweep_flow
from tests.project.helpers import artifacts_of
from tests.support import wait_until
from tests.witness import steps_run

pytestmark = pytest.mark.timeout(400)

SMALL = ["--rows", "400", "--features", "3", "--trees", "2", "--max-depth", "2"]


def sweep(prefect_api, *arguments):
    return subprocess.Popen(
        [sys.executable, "-m", "prefect_hetero", "sweep", *map(str, arguments)],
        env=os.environ | {"PREFECT_API_URL": prefect_api, "CUDA_VISIBLE_DEVICES": ""},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def test_a_fixed_pool_is_used_in_part_and_the_plot_is_published(cluster, tmp_path):
    small = {"rows": 300, "features": 3, "trees": 2, "cluster": cluster.block()}
    with steps_run(cluster) as steps:
        samples = sweep_flow(str(tmp_path), None, "forest", True, 2, 0, format="csv", **small)

    saved = pd.read_csv(tmp_path / "samples.csv")
    assert saved.drop(columns="format_version").to_dict("records") == samples
    assert saved[["gpu_workers", "pool", "rows", "repeat"]].to_numpy().tolist() == [
        [2, "whole", 600, 1],
        [2, "whole", 600, 2],
        [1, "subset", 300, 1],
        [1, "subset", 300, 2],
    ]
    assert saved["hardware"].str.startswith("no GPU, ").all()
    assert (saved.filter(like="_seconds") > 0).all(axis=None)
    assert list(tmp_path.glob("generated/*/*.csv"))

    ends = groupby(steps, key=lambda step: step[0].startswith("time_trial"))
    gpus = [{w for _, w in run if w.startswith("gpu")} for is_end, run in ends if not is_end]
    assert gpus[:4] == [{"gpu-0", "gpu-1"}] * 2 + [{"gpu-0"}] * 2

    plot = artifacts_of(samples[0]["sweep"])["scaling-sweep"].data
    assert (plot.count("data:image/svg+xml"), plot.count("±")) == (3, 6)
    assert (tmp_path / "sweep.html").read_text().count("<svg") == 3

    with pytest.raises(HeteroError, match="asks for 3 GPU workers, but this cluster can have 2"):
        sweep_flow(str(tmp_path), [1, 3], **small)


def test_the_command_scales_a_local_pool_and_keeps_its_samples_when_interrupted(
    prefect_api, cluster, tmp_path
):
    file = tmp_path / "samples.csv"
    endless = ["--repeats", 1000, "--warmups", 0, "--cluster", cluster.address]
    with sweep(prefect_api, "--out", tmp_path, *SMALL, *endless) as first:
        try:
            wait_until(lambda: file.exists() or first.poll() is not None, "a sample", 120)
            first.send_signal(signal.SIGINT)
            assert "Interrupted" in first.communicate(timeout=60)[0]
        finally:
            first.kill()
    kept = file.read_text()

    (own,) = tmp_path.glob("generated/*")
    options = ["--label", "label", "--out", tmp_path, "--workers", "1,2", "--repeats", 1]
    with sweep(prefect_api, own, *options, *SMALL[4:]) as second:
        try:
            output = second.communicate(timeout=300)[0]
        finally:
            second.kill()
    assert second.returncode == 0, output
    assert "Trial 3 of 4 (on 1 GPU worker, warm-up): load " in output
    assert "GPU workers  Rows  Samples" in output
    assert file.read_text().startswith(kept)
    added = pd.read_csv(file)[kept.count("\n") - 1 :]
    assert added[["gpu_workers", "pool", "rows"]].to_numpy().tolist() == [
        [2, "whole", 400],
        [1, "whole", 400],
    ]
