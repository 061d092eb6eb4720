"""A cuDF frame is split by time and by class as a pandas frame is."""

import pytest

from prefect_hetero import split_data, to_cpu, to_gpu
from tests.gpu.helpers import run
from tests.gpu.test_frames import ROWS, kinds
from tests.models.cases import spread

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("options", [{"time": "b"}, {"stratify": "city"}], ids=str)
def test_a_cudf_frame_gives_the_same_test_rows(gpus, options):
    rows = ROWS.dropna(subset="b")

    def body():
        _, test = split_data.submit(to_gpu.submit(spread(rows)), **options).result()
        assert kinds.submit(test).result() == ("cudf", "cudf")
        return to_cpu.submit(test).result().compute()

    assert list(run(gpus, body)["n"]) == list(split_data.fn(rows, **options)[1].compute()["n"])
