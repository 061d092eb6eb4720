"""A saved model loads and scores in a process that imports neither Prefect nor Dask."""

import shutil
import subprocess
import sys

import pandas as pd
import pytest

from tests.support import REPOSITORY

SCORE = """
import sys

import pandas as pd

from prefect_hetero import Model

Model.load(sys.argv[1]).predict(pd.read_parquet("rows.parquet")).to_parquet("scores.parquet")
print(sorted({"prefect", "dask", "distributed"} & sys.modules.keys()))
"""


@pytest.mark.parametrize(
    ("path", "kind"),
    [("xgboost", "xgboost"), ("forest", "forest"), ("kmeans", "kmeans"), ("latest", "xgboost")],
)
def test_a_local_model_scores_without_importing_prefect_or_dask(tmp_path, path, kind):
    shutil.unpack_archive(REPOSITORY / "tests/released/0.1.0.zip", tmp_path)
    (tmp_path / "latest").write_text('{"format_version": 1, "folder": "xgboost"}')
    command = [sys.executable, "-c", SCORE, path]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (process.returncode, process.stdout.strip()) == (0, "[]"), process.stderr
    scores, expected = (pd.read_parquet(tmp_path / f"{name}.parquet") for name in ("scores", kind))
    pd.testing.assert_frame_equal(scores, expected, atol=1e-6, check_dtype=False)
