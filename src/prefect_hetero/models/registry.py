"""Fetches a model from MLflow by its URI, such as `models:/name@alias`."""

import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from prefect_hetero.errors import HeteroError
from prefect_hetero.storage.failures import on_this_worker
from prefect_hetero.storage.mlflow.server import Server

LOADER_MODULE = "prefect_hetero_loader"

_REGISTERED = re.compile(r"models:/([^/]+)(?:@([\w-]+)|/(\d+)|/(?i:latest))")
_UNREGISTERED = re.compile(r"models:/m-\w+|runs:/\w+/.+")


@dataclass(frozen=True)
class ModelUri:
    """A model's URI and its parts. With a name alone, it stands for the latest version."""

    uri: str
    name: str | None = None
    alias: str | None = None
    version: str | None = None


def is_model_uri(source: object) -> bool:
    return isinstance(source, str | os.PathLike) and str(source).startswith(("models:/", "runs:/"))


def parse_model_uri(uri: str) -> ModelUri:
    """Take a model's URI apart.

    >>> parse_model_uri("models:/delays@champion")
    ModelUri(uri='models:/delays@champion', name='delays', alias='champion', version=None)
    """
    if found := _REGISTERED.fullmatch(uri):
        return ModelUri(uri, *found.groups())
    if _UNREGISTERED.fullmatch(uri):
        return ModelUri(uri)
    raise HeteroError(
        f"{uri!r} does not name one version of a model. Write models:/NAME@ALIAS, "
        "models:/NAME/VERSION, models:/NAME/latest or runs:/RUN_ID/model."
    )


def find_server(uri: str, storage: object) -> Server:
    """Return the server that a Block names or, with no Block, that the environment does."""
    if isinstance(storage, Server):
        return storage
    if storage is not None:
        # This imports Prefect, which loading by the environment does not need.
        from prefect_hetero.storage.mlflow.block import server_of, tracking_block

        return server_of(tracking_block(storage, "storage"))
    if server := Server.from_environment(os.environ):
        return server
    worker = on_this_worker()
    raise HeteroError(
        f"{uri} is a model in MLflow, but MLFLOW_TRACKING_URI is not set{worker}. Set it"
        f"{' where the workers start' * bool(worker)}, or give an MLflowTracking Block as "
        "`storage` (to a ready flow, as `tracking`)."
    )


def log_if_in_a_run(text: str) -> None:
    # Without Prefect there is no run, and loading a model must not import it.
    if "prefect" in sys.modules:
        from prefect_hetero.diagnostics.progress import log_notice

        log_notice(text)


@contextmanager
def fetched(
    uri: str, storage: object, log: Callable[[str], None] = log_if_in_a_run
) -> Iterator[Path]:
    """Download a model, and give the folder or the file that `Model.load` can read."""
    parsed, server = parse_model_uri(uri), find_server(uri, storage)
    with TemporaryDirectory(prefix="hetero-model-") as folder:
        found = server.call("download", folder=folder, **asdict(parsed))
        version = f", which is version {found['version']}," if parsed.name else ""
        log(f"Loading {uri}{version} from MLflow at {server}.")
        yield Path(found["path"], file_of(found["flavors"], uri))


def file_of(flavors: Mapping[str, Mapping[str, Any]], uri: str) -> str:
    """Choose the file or folder to load from an MLflow model with these flavors."""
    pyfunc = flavors.get("python_function", {})
    is_ours = pyfunc.get("loader_module") == LOADER_MODULE
    name = str((pyfunc if is_ours else flavors.get("xgboost", {})).get("data", ""))
    is_inside = not (Path(name).is_absolute() or ".." in Path(name).parts)
    if name and is_inside and (is_ours or name.endswith((".ubj", ".json", ".xgb"))):
        return name
    found = f"has the flavors {', '.join(flavors)}" if flavors else "has no MLmodel file"
    raise HeteroError(
        f"{uri} {found}. It must be a model that `log_model` logged, or an XGBoost model in JSON "
        "or UBJSON: pickles are never opened. Load others with `mlflow.pyfunc.load_model`."
    )
