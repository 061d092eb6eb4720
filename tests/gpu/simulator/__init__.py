"""A machine that seems to have two GPUs of different sizes.

pynvml, Dask and dask-cuda are the real ones, over the NVML of `nvml.c`. The packages in
`site-packages/` imitate CuPy, cuDF, RMM and cuML on the CPU. They refuse to mix host and device
arrays, to work in a process that sees no GPU, and to allocate more than the GPU has. XGBoost trains
on the CPU and reports `cuda`.

This finds faults of placement, pickling, start-up and sizing. It says nothing of speed, of NCCL
itself or of cuDF's own semantics. Extend an imitation only by what the real library's source shows.
"""

import os
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

HERE = Path(__file__).resolve().parent
# CUDA numbers the fastest GPU first, and NVML goes by the bus, so the two disagree about these.
GPU_BYTES = (6 * 2**30, 8 * 2**30)


def is_active():
    return "SIMULATED_GPUS" in os.environ


@contextmanager
def environment():
    """Give the environment of a process on the simulated machine. This needs a C compiler."""
    with tempfile.TemporaryDirectory(prefix="simulated-gpus-") as folder:
        library = Path(folder, "libnvidia-ml.so.1")
        subprocess.run(["cc", "-shared", "-fPIC", "-o", library, HERE / "nvml.c"], check=True)
        paths = {"LD_LIBRARY_PATH": folder, "PYTHONPATH": str(HERE / "site-packages")}
        yield {
            **{name: value for name, value in os.environ.items() if not name.startswith("CUDA_")},
            **{
                name: os.pathsep.join(filter(None, [path, os.environ.get(name)]))
                for name, path in paths.items()
            },
            "SIMULATED_GPUS": ",".join(map(str, GPU_BYTES)),
            "SIMULATED_STATE": folder,
        }
