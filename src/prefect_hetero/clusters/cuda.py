"""Whether a GPU and its driver can run the CUDA builds that are installed."""

import functools
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from importlib import metadata

from prefect_hetero.clusters.gpus import GPUInfo, current_gpu
from prefect_hetero.errors import HeteroError

RAPIDS = ("cupy", "cudf")
LIBRARIES = (*RAPIDS, "xgboost")

# The least driver and compute capability that RAPIDS supports, by CUDA's major version.
_LEAST = {12: (535, 7.0), 13: (580, 7.5)}
_BUILDS = {"cupy": "cupy-cuda{}x", "cudf": "cudf-cu{}"}


def installed_builds(libraries: Iterable[str] = LIBRARIES) -> dict[str, int]:
    """Return the major version of CUDA that each library was built for, without importing it."""
    builds = {}
    for library in libraries:
        for major in _LEAST:
            with suppress(metadata.PackageNotFoundError):
                if library in _BUILDS:
                    metadata.distribution(_BUILDS[library].format(major))
                    builds[library] = major
                # XGBoost's wheel shows its CUDA only in the NCCL that it requires.
                elif re.search(rf"nccl-cu{major}\b", " ".join(metadata.requires(library) or ())):
                    builds[library] = major
    return builds


def incompatibility(gpu: GPUInfo, builds: Mapping[str, int]) -> str | None:
    """Say why these builds cannot run on a GPU. What the driver does not report passes."""
    if not builds:
        return None
    major = max(builds.values())
    names = " and ".join(library for library in builds if builds[library] == major)
    driver, capability = _LEAST[major]
    older = f"nstall the `gpu-cu{major - 1}` extra of prefect-hetero in place of `gpu`"
    least_driver, least_capability = _LEAST[min(_LEAST)]
    if 0 < gpu.capability < capability:
        remedy = f"I{older}" if gpu.capability >= least_capability else "Use a newer GPU"
        return (
            f"The CUDA {major} build of {names} needs compute capability {capability}, but the "
            f"{gpu.name} has {gpu.capability}. {remedy}."
        )
    if gpu.cuda and gpu.cuda[0] < major:
        remedy = f", or i{older}" if gpu.cuda[0] in _LEAST else f" to at least {least_driver}"
        return (
            f"The CUDA {major} build of {names} needs driver {driver} or later, but driver "
            f"{gpu.driver} runs only CUDA {gpu.cuda[0]}.{gpu.cuda[1]}. Upgrade the driver{remedy}."
        )
    return None


def check_builds(gpus: Iterable[GPUInfo], libraries: Iterable[str]) -> None:
    """Raise now what CUDA would raise in the middle of a run, and with no remedy."""
    for gpu in gpus:
        if problem := incompatibility(gpu, installed_builds(libraries)):
            raise HeteroError(problem)


@functools.cache
def usable_gpu() -> GPUInfo | None:
    """Return this process's GPU, once it is known that our libraries can run on it."""
    if gpu := current_gpu():
        check_builds([gpu], LIBRARIES)
    return gpu
