"""Files as people save them, through `prefect-hetero train`."""

import gzip
import json

import pytest

from tests.data.helpers import command, save
from tests.support import sample

ROWS = [(n, n * 125.25, int(n > 20)) for n in range(40)]
CLEAN = "n,fare,label\n" + "".join(f"{n},{fare},{label}\n" for n, fare, label in ROWS)
BODY = CLEAN.split("\n", 1)[1]


@pytest.fixture
def train(cluster, tmp_path):
    """Return the exit code, what was printed, and the model's bytes if there is one."""

    def run(data, *options):
        out = tmp_path / f"model-of-{data.name}"
        usual = ["--label", "label", "--rounds", 2, "--cluster", cluster.address]
        code, printed = command("train", data, "--out", out, *usual, *options)
        return code, printed, (out / "model.ubj").read_bytes() if out.exists() else None

    return run


def test_each_variant_gives_the_same_model_as_the_clean_file(train, tmp_path):
    german = CLEAN.replace(",", ";").replace(".", ",").replace("\n", "\r\n")
    records = [json.dumps(dict(zip(("n", "fare", "label"), row, strict=True))) for row in ROWS]
    names = ["--name", "n", "--name", "fare", "--name", "label"]
    variants = {
        "excel.csv": (f"Umsätze\r\n\r\n{german}".encode("utf-16"), [], "Skipped the title"),
        "lines.jsonl.gz": (gzip.compress("\n".join(records).encode()), [], "40 rows"),
        "report.txt": (
            f"n\tfare\tlabel\n-\t€\t-\n{BODY.replace(',', chr(9))}(40 rows)\n".replace(
                ".", ","
            ).encode("cp1252"),
            [*names, "--header-after=1", "--decimal=,", "--skip-footer=1", "--encoding=cp1252"],
            "40 rows",
        ),
    }
    code, printed, clean = train(save(tmp_path / "clean.csv", CLEAN))
    assert code == 0, printed
    for name, (content, options, said) in variants.items():
        code, printed, model = train(save(tmp_path / name, content), *options)
        assert (code, said in printed) == (0, True), printed
        assert model == clean, name


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN + "40,1,250.5,1\n", "Line 42 has 4 fields where 3"),
        (CLEAN + "40,#DIV/0!,1\n", "holds '#DIV/0!' in row 41"),
    ],
    ids=["shifted-row", "text-among-numbers"],
)
def test_a_bad_file_is_named_and_leaves_no_model(train, tmp_path, content, cause):
    code, printed, model = train(save(tmp_path / "bad.csv", content))
    error = printed.splitlines()[-1]
    assert (code, model) == (1, None)
    assert error.startswith("Error: ")
    assert "bad.csv" in error
    assert cause in error


def test_the_higgs_file_trains_without_options(train):
    options = ["--label", "0", "--valid", sample("higgs/binary.test"), "--param", "eval_metric=auc"]
    code, printed, _ = train(sample("higgs/binary.train"), *options)
    assert (code, "on 7,000 rows" in printed) == (0, True), printed
    assert float(printed.split("valid: auc ")[1].split()[0]) > 0.7
