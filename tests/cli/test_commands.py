"""The commands, each in a process of its own."""

import json
import os
import signal
import subprocess
import sys

import pandas as pd
import pytest
import xgboost
from sklearn.metrics import roc_auc_score

from tests.failures.helpers import table
from tests.support import sample, wait_until

PROGRAM = [sys.executable, "-m", "prefect_hetero"]


@pytest.fixture
def command(prefect_api, tmp_path):
    started = []

    def start(*arguments, api=prefect_api):
        process = subprocess.Popen(
            [*PROGRAM, *map(str, arguments)],
            cwd=tmp_path,
            env={**os.environ, **({"PREFECT_API_URL": api} if api else {})},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        started.append(process)
        return process

    def run(*arguments, fails=False, **options):
        process = start(*arguments, **options)
        output = process.communicate()[0]
        assert bool(process.returncode) == fails, output
        assert "Traceback" not in output
        assert not fails or len(output.splitlines()) < 16, output
        return output

    run.start = start
    yield run
    for process in started:
        process.kill()


def test_help_imports_neither_prefect_nor_dask():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *PROGRAM[1:], "--help"], capture_output=True, text=True
    )
    imported = {line.split("|")[-1].strip().split(".")[0] for line in done.stderr.splitlines()}
    assert "doctor" in done.stdout
    assert "argparse" in imported
    assert not imported & {"prefect", "dask", "distributed", "pandas", "xgboost"}


def test_higgs_with_no_server_and_no_cluster(command, tmp_path):
    train, test = sample("higgs/binary.train"), sample("higgs/binary.test")
    params = ["--param=objective=binary:logistic", "--param=max_depth=6", "--param=eta=0.1"]
    output = command(
        "train", train, "--valid", test, "--label", 0, *params, "--out", "model", api=None
    )
    rows = pd.read_csv(test, sep="\t", header=None).rename(columns=str)
    booster = xgboost.Booster(model_file=tmp_path / "model" / "model.ubj")
    scores = booster.predict(xgboost.DMatrix(rows.drop(columns="0")))
    assert roc_auc_score(rows["0"], scores) == pytest.approx(0.8307, abs=0.01)
    assert "Trained 100 rounds on 7,000 rows" in output
    assert len(output.splitlines()) < 25
    for name in ("manifest.json", "report.json"):
        assert json.loads((tmp_path / "model" / name).read_text())["format_version"] == 1


def test_train_is_interrupted_resumed_and_used_to_predict(command, cluster, tmp_path):
    table().assign(id=range(4000)).to_csv(tmp_path / "rows.csv", index=False)
    on_cluster = ["--cluster", cluster.address]
    train = ["train", "rows.csv", "--label=y", "--exclude=id", "--out=model", *on_cluster]
    train += ["--param=max_depth=2", "--positive=0", "--missing", "-999"]

    first = command.start(*train, "--rounds", 10**6)
    saved = wait_until(lambda: sorted(tmp_path.glob("model/*/round-*")), "a checkpoint", 120)
    first.send_signal(signal.SIGINT)
    assert first.communicate()[0].endswith("Interrupted.\n")
    assert not (tmp_path / "model" / "model.ubj").exists()

    rounds = int(saved[-1].stem.partition("-")[2]) + 5
    output = command(*train, "--rounds", rounds, "--resume")
    assert "binary:logistic" in output
    assert "resumes from the checkpoint" in output
    assert f"Trained {rounds} rounds on 4,000 rows" in output
    assert not list(tmp_path.glob("model/*/round-*"))

    scoring = ["--out=scores.csv", "--keep=id", "--output=margin", "--escape-formulas"]
    command("predict", "model", "rows.csv", *scoring, *on_cluster)
    scores = pd.read_csv(tmp_path / "scores.csv")
    assert scores.id.tolist() == list(range(4000))
    assert roc_auc_score(table().y == 0, scores.prediction) > 0.8
    assert scores.prediction.min() < 0

    before = (tmp_path / "model" / "model.ubj").read_bytes()
    output = command(*train, "--label=Y", fails=True)
    assert "'Y'" in output
    assert "'y'" in output
    assert (tmp_path / "model" / "model.ubj").read_bytes() == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train absent.csv --label y --out m", "no file or folder 'absent.csv'"),
        ("train . --label y --out m --param max_dept=3", "max_depth"),
        ("train . --label y --out m --cluster prod", "--cluster needs an address"),
        ("train . --label y --out m --rounds 0", "at least 1"),
        ("predict . . --out p.csv", "model"),
    ],
)
def test_a_mistake_ends_in_a_few_lines_and_leaves_nothing(command, tmp_path, arguments, message):
    process = command.start(*arguments.split())
    output = process.communicate()[0]
    assert process.returncode
    assert message in output.splitlines()[-1]
    assert "Traceback" not in output
    assert not list(tmp_path.iterdir())


def test_doctor_shows_each_worker_and_names_a_mismatch(command, start_cluster, tmp_path):
    cluster = start_cluster(cpu=0, gpu=1)
    # This worker finds the record of another XGBoost first.
    record = tmp_path / "elsewhere" / "xgboost-1.7.6.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: xgboost\nVersion: 1.7.6\n")
    cluster.add_worker("cpu-0", resources="SSD=2", cwd=record.parent)
    process = command.start("doctor", "--cluster", cluster.address)
    output = process.communicate()[0]
    for shown in ("1 CPU worker and 1 GPU worker", "SSD=2", "GPU=1", "no GPU", "lo 127.0.0.1"):
        assert shown in output
    [problem] = [line for line in output.splitlines() if line.startswith("Problem")]
    assert "cpu-0" in problem
    assert "1.7.6" in problem
    assert process.returncode == 1


def test_doctor_trains_on_every_worker_of_the_gpu_pool(command, cluster):
    output = command("doctor", "--train", "--cluster", cluster.address)
    assert "Trained 10 rounds on the CPU of gpu-0, gpu-1." in output
    assert output.endswith("No problems found.\n")
