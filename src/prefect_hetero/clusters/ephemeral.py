"""What the Blocks share whose machines exist only for a run."""

import json
import os
from typing import Any, Self

from pydantic import Field, model_validator

from prefect_hetero.clusters.pooled import ElasticCluster

PORT = 8786
# The label, or tag, of all that a run creates.
FLOW_RUN = "prefect.io/flow-run-id"

# Only on the scheduler's own loopback, as the dashboard asks for no password.
_DASHBOARD = "127.0.0.1:8788"


class RentedCluster(ElasticCluster):
    """A cluster whose scheduler and workers run from a container image, linked by TLS."""

    image: str = Field(
        pattern=r"^[A-Za-z0-9][\w./:@-]*$",
        title="Image",
        description="A container image with prefect-hetero, in the same versions as the flow has.",
    )
    cpu_workers: int = Field(
        default=2, ge=0, title="CPU Workers", description="How many pods, or instances, to keep."
    )
    gpu_workers: int = Field(
        default=1,
        ge=0,
        title="GPU Workers",
        description="How many pods, or instances, to keep. With a maximum, it may be 0.",
    )
    wait_seconds: float = Field(
        default=900,
        ge=0,
        allow_inf_nan=False,
        title="Wait (Seconds)",
        description="How long the scheduler, or a new worker, may take to start.",
    )
    idle_timeout_seconds: int = Field(
        default=600,
        ge=10,
        title="Idle Timeout (Seconds)",
        description="If the flow's process is killed, the cluster ends itself after this time.",
    )

    @model_validator(mode="after")
    def _options_fit_a_command_line(self) -> Self:
        for name in ("scheduler_options", "cpu_worker_options", "gpu_worker_options"):
            options = getattr(self, name)
            if found := sorted(options.keys() & {"env", "security", "host"}):
                raise ValueError(
                    f"{name} go on a command line that others can read, and cannot hold "
                    f"{found[0]!r}. The Block sets up TLS itself, and has fields for secrets."
                )
            try:
                json.dumps(options)
            except TypeError as error:
                raise ValueError(f"{name} must be plain JSON values: {error}.") from None
        return self


def scheduler_arguments(block: RentedCluster) -> list[str]:
    """Return the arguments of `prefect-hetero` for the scheduler, less those for TLS."""
    options = {"dashboard_address": _DASHBOARD} | block.scheduler_options
    listening = ["--host", "0.0.0.0", "--port", str(PORT)]
    return ["cluster", "up", "--no-workers", *listening, *_settings({"scheduler_options": options})]


def worker_arguments(
    block: RentedCluster, pool: str, count: int, address: str, name: str
) -> list[str]:
    """Return the same for a pod or instance that has `count` workers of one pool."""
    own = ["threads", "memory_limit", "resources", "worker_options"]
    names = [f"{pool}_{each}" for each in own]
    if pool == "gpu":
        names += ["require_gpu", "device_memory_limit", "enable_cudf_spill"]
    settings = {each: value for each in names if (value := getattr(block, each))}
    if pool == "gpu" and block.rmm:
        rmm = {each: getattr(block.rmm, each) for each in type(block.rmm).model_fields}
        settings["rmm"] = {each: value for each, value in rmm.items() if value}
    counts = {"cpu": 0, "gpu": 0, pool: count}
    return [
        *("worker", address, "--name", name, "--wait", str(round(block.wait_seconds))),
        *("--cpu-workers", str(counts["cpu"]), "--gpu-workers", str(counts["gpu"])),
        *_settings(settings),
    ]


def tls_arguments(folder: str) -> list[str]:
    """The run's certificate is its own authority, and the only one that its cluster trusts."""
    cert, key = os.path.join(folder, "tls.crt"), os.path.join(folder, "tls.key")
    return ["--tls-ca-file", cert, "--tls-cert-file", cert, "--tls-key-file", key]


def _settings(settings: dict[str, Any]) -> list[str]:
    return ["--settings", json.dumps(settings)]
