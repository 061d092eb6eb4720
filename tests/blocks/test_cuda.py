"""Which CUDA builds run on which driver and GPU."""

import pytest

from prefect_hetero.clusters.gpus import GPUInfo, incompatibility

CUDA_13, CUDA_12 = {"cupy": 13, "cudf": 13, "xgboost": 12}, {"cupy": 12, "xgboost": 12}


@pytest.mark.parametrize(
    ("cuda", "capability", "builds", "said"),
    [
        ((13, 0), 9.0, CUDA_13, None),
        ((13, 0), 7.0, CUDA_12, None),
        (None, 0, CUDA_13, None),
        ((11, 4), 6.0, {}, None),
        ((12, 8), 9.0, CUDA_13, "cupy and cudf needs driver 580"),
        ((12, 8), 9.0, CUDA_13, "or install the `gpu-cu12` extra"),
        ((13, 0), 7.0, CUDA_13, "has 7.0. Install the `gpu-cu12` extra"),
        ((12, 8), 6.0, CUDA_12, "Use a newer GPU"),
        ((11, 8), 8.0, CUDA_12, "Upgrade the driver to at least 535"),
    ],
)
def test_what_cannot_run_is_named_with_its_remedy(cuda, capability, builds, said):
    found = incompatibility(GPUInfo("0", "GPU", 1, 1, cuda=cuda, capability=capability), builds)
    assert said in found if said else found is None
