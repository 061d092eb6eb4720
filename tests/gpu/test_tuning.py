"""A search, through the GPU code."""

import pytest
from sklearn.metrics import log_loss

from prefect_hetero.models.model import internals_of
from tests.gpu.helpers import gpu_workers, run
from tests.tuning.test_search import score, search, sets, trainings

pytestmark = pytest.mark.gpu


def test_each_gpu_bins_all_the_rows_once_and_needs_no_optuna(gpus):
    def body():
        data = sets()
        with trainings(gpus) as calls:
            return search(data, trials=8, prune=False), calls()

    def has_imported_optuna():
        import sys

        return "optuna" in sys.modules

    result, calls = run(gpus, body)
    assert list(result.trials.state) == ["COMPLETE"] * 8
    assert [[call[1:] for call in set(each)] for each in calls] == [[(4000, 1)]] * len(calls)
    assert internals_of(result.model).metadata.device == "cuda"
    assert score(log_loss, result.model) == pytest.approx(result.value, rel=1e-4)
    workers = list(gpu_workers(gpus).values())
    assert not any(gpus.client.run(has_imported_optuna, workers=workers).values())
