"""A cuDF frame is cross-validated on the GPUs, with the folds that a pandas frame gets."""

import pandas as pd
import pytest

from prefect_hetero import cross_validate, to_gpu
from tests.gpu.helpers import run
from tests.models.cases import spread
from tests.tuning.test_cross_validation import FEATURES, ROWS

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    "options",
    [
        {"label": "band", "stratify": True, "weight": "weight"},
        {"label": "value", "time": "at"},
        {"label": "grade", "group": "query", "params": {"objective": "rank:ndcg"}},
    ],
    ids=["classes", "time", "ranking"],
)
def test_a_cudf_frame_gives_the_same_scores(gpus, options):
    options = {"features": FEATURES, "folds": 2, "rounds": 2, **options}

    def body():
        frames = [to_gpu.submit(spread(ROWS, 2)), spread(ROWS, 2)]
        return [cross_validate.submit(frame, **options).result() for frame in frames]

    pd.testing.assert_frame_equal(*run(gpus, body), rtol=1e-4)
