"""The Block for a mixed cluster on this machine."""

from typing import Literal, Self

from pydantic import Field, model_validator

from prefect_hetero.clusters.pooled import AdaptiveCluster, max_workers


class LocalMixedCluster(AdaptiveCluster):
    """CPU workers and one worker per GPU, started on the flow's machine for the length of a run.

    Example:
        ```python
        from prefect_hetero import LocalMixedCluster
        cluster = LocalMixedCluster.load("BLOCK_NAME")
        ```
    """

    _block_type_name = "Hetero Local Cluster"
    _block_type_slug = "hetero-local-cluster"

    visible_devices: list[int | str] | None = Field(
        default=None,
        title="Visible Devices",
        description="The GPUs to use, by index or UUID. Leave empty to follow "
        "CUDA_VISIBLE_DEVICES; an empty list hides them all.",
    )
    protocol: Literal["tcp", "ucx"] = Field(
        default="tcp",
        title="Protocol",
        description="How workers talk to each other. UCX needs the distributed-ucxx package.",
    )
    enable_nvlink: bool = Field(
        default=False, title="NVLink", description="Move data between GPUs directly. Needs UCX."
    )

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if self.require_gpu and self.visible_devices == []:
            raise ValueError("require_gpu is set, but the other settings leave no GPU to use.")
        if self.visible_devices and (max_workers(self, "gpu") or 0) > len(self.visible_devices):
            raise ValueError("gpu_workers is more than the number of visible_devices.")
        if self.enable_nvlink and self.protocol != "ucx":
            raise ValueError("enable_nvlink needs protocol='ucx'.")
        if self.enable_nvlink and self.rmm and self.rmm.managed_memory:
            raise ValueError("enable_nvlink and RMM's managed_memory exclude each other.")
        return self
