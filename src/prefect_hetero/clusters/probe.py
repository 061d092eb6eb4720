"""Describes the process that runs it.

This file is sent as source, so it works where prefect-hetero is missing or Python differs. It may
import only what Dask itself needs.
"""

import os
import platform
import re
import socket
from importlib import metadata
from importlib.util import find_spec
from typing import Any

import psutil

# The version of a package that can be imported, but was not installed as one.
UNKNOWN = "unknown"


def describe(packages: list[str]) -> dict[str, Any]:
    node = {"host": socket.gethostname(), "versions": versions(packages), "gpu": None}
    node["interfaces"] = {
        name: address.address
        for name, addresses in psutil.net_if_addrs().items()
        for address in addresses
        if address.family == socket.AF_INET
    }
    try:
        return node | {"gpu": _gpu()}
    except Exception as error:
        return node | {"gpu_error": str(error)}


def versions(packages: list[str]) -> dict[str, str | None]:
    found = {name: _version(name) for name in packages}
    return found | {"python": platform.python_version()}


def _version(name: str) -> str | None:
    # GPU builds carry their CUDA version in their name.
    for suffix in ("", "-cpu", "-cu13", "-cu12", "-cuda13x", "-cuda12x"):
        try:
            found = metadata.distribution(name + suffix)
        except metadata.PackageNotFoundError:
            continue
        # Every run asks, and parsing all of the metadata would take ten times as long.
        line = re.search(r"^Version: *(\S+)", found.read_text("METADATA") or "", re.MULTILINE)
        return line[1] if line else found.version
    return UNKNOWN if find_spec(name.replace("-", "_")) else None


def _gpu() -> dict[str, Any] | None:
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "" or not _version("prefect-hetero"):
        return None
    from prefect_hetero.clusters.gpus import current_gpu_now, installed_builds

    gpu = current_gpu_now()
    return vars(gpu) | {"builds": installed_builds()} if gpu else None
