"""The Block for a mixed cluster on this machine."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from prefect_hetero.clusters.base import ClusterBlock, Target
from prefect_hetero.clusters.sizes import Size


class LocalMixedCluster(ClusterBlock):
    """CPU workers and one worker per GPU, started on the flow's machine for the length of a run.

    Example:
        ```python
        from prefect_hetero import LocalMixedCluster
        cluster = LocalMixedCluster.load("BLOCK_NAME")
        ```
    """

    _block_type_name = "Hetero Local Cluster"
    _block_type_slug = "hetero-local-cluster"

    cpu_workers: int | None = Field(
        default=None,
        ge=0,
        title="CPU Workers",
        description="How many CPU processes to start. Leave empty to fill the machine's cores.",
    )
    gpu_workers: int | None = Field(
        default=None,
        ge=0,
        title="GPU Workers",
        description="How many GPUs to use. Leave empty for all. On a machine with none, "
        "CPU processes stand in.",
    )
    cpu_threads: int = Field(
        default=1, ge=1, title="Threads per CPU Worker", description="Tasks run at once by each."
    )
    gpu_threads: int | None = Field(
        default=None,
        ge=1,
        title="Threads per GPU Worker",
        description="Leave empty for one, or for a share of the cores when there is no card.",
    )
    cpu_memory_limit: str | None = Field(
        default=None,
        title="Memory per CPU Worker",
        description="Such as 8GB. Leave empty to share the machine's memory among them.",
    )
    gpu_memory_limit: str | None = Field(
        default=None,
        title="Host Memory per GPU Worker",
        description="Such as 32GB. Leave empty to share the machine's memory among them.",
    )
    cpu_resources: dict[str, float] = Field(
        default_factory=dict,
        title="CPU Worker Resources",
        description='Dask resources that each CPU worker offers, as in {"SSD": 1}.',
    )
    gpu_resources: dict[str, float] = Field(
        default_factory=dict,
        title="GPU Worker Resources",
        description="Dask resources that each GPU worker offers, besides GPU=1.",
    )
    visible_devices: list[int | str] | None = Field(
        default=None,
        title="Visible Devices",
        description="The cards to use, by index or UUID. Leave empty to follow "
        "CUDA_VISIBLE_DEVICES; an empty list hides them all.",
    )
    protocol: Literal["tcp", "ucx"] = Field(
        default="tcp",
        title="Protocol",
        description="How workers talk to each other. UCX needs the distributed-ucxx package.",
    )
    enable_nvlink: bool = Field(
        default=False, title="NVLink", description="Move data between cards directly. Needs UCX."
    )
    device_memory_limit: Size = Field(
        default=None,
        title="Device Memory Limit",
        description="Above this size, or fraction of the card, a GPU worker moves data to host "
        "memory. Leave empty for dask-cuda's default.",
    )
    enable_cudf_spill: bool = Field(
        default=False,
        title="cuDF Spilling",
        description="Let cuDF move its own buffers to host memory when the card is full.",
    )
    scheduler_options: dict[str, Any] = Field(
        default_factory=dict,
        title="Scheduler Options",
        description='Passed on to distributed.LocalCluster, as in {"dashboard_address": '
        '"127.0.0.1:8787"}.',
    )
    cpu_worker_options: dict[str, Any] = Field(
        default_factory=dict,
        title="CPU Worker Options",
        description="Passed on to distributed.Nanny.",
    )
    gpu_worker_options: dict[str, Any] = Field(
        default_factory=dict,
        title="GPU Worker Options",
        description="Passed on to dask_cuda.CUDAWorker, or to distributed.Nanny for a stand-in.",
    )

    @model_validator(mode="after")
    def _refuse_contradictions(self) -> Self:
        from dask.utils import parse_bytes

        from prefect_hetero.placement.tags import check_resources

        if self.cpu_workers == 0 and self.gpu_workers == 0:
            raise ValueError("cpu_workers and gpu_workers are both 0. A cluster needs a worker.")
        if self.require_gpu and (self.gpu_workers == 0 or self.visible_devices == []):
            raise ValueError("require_gpu is set, but the other settings leave no GPU to use.")
        if self.visible_devices and (self.gpu_workers or 0) > len(self.visible_devices):
            raise ValueError("gpu_workers is more than the number of visible_devices.")
        if self.enable_nvlink and self.protocol != "ucx":
            raise ValueError("enable_nvlink needs protocol='ucx'.")
        if self.enable_nvlink and self.rmm and self.rmm.managed_memory:
            raise ValueError("enable_nvlink and RMM's managed_memory exclude each other.")
        if "GPU" in self.cpu_resources:
            raise ValueError("A worker with the resource GPU is a GPU worker: use gpu_workers.")
        check_resources(self.cpu_resources)
        check_resources(self.gpu_resources)
        for limit in filter(None, (self.cpu_memory_limit, self.gpu_memory_limit)):
            parse_bytes(limit)
        return self

    @contextmanager
    def _open(self) -> Iterator[Target]:
        from prefect_hetero.clusters.local_start import start_local_cluster

        with start_local_cluster(self) as target:
            yield target
