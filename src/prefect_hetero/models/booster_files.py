"""What a booster's file holds beside its trees: its categories, our encoding, and a version."""

import json
import re
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import xgboost

from prefect_hetero.errors import HeteroError
from prefect_hetero.models.categories import Level
from prefect_hetero.models.metadata import ENCODING, FORMAT_VERSION, ModelMetadata

_ATTRIBUTE = "prefect_hetero"


def load_booster(raw: bytes) -> xgboost.Booster:
    """Load a booster from JSON or UBJSON. Raise ValueError for anything else."""
    # XGBoost's reader may crash the process on a file that is empty or truncated.
    if not (raw.startswith(b"{") and raw[-16:].rstrip().endswith(b"}")):
        raise ValueError("it is not a whole JSON or UBJSON file")
    return xgboost.Booster(model_file=bytearray(raw))


def file_version(raw: bytes) -> tuple[int, int]:
    """Return the XGBoost version at the end of a model file. A loaded booster does not keep it."""
    if found := re.search(rb'"version":\s*\[\s*(\d+),\s*(\d+)', raw[-128:]):
        return int(found[1]), int(found[2])
    found = re.search(rb"version\[(?:#L.{8})?i(.)i(.)", raw[-128:], re.DOTALL)
    return (ord(found[1]), ord(found[2])) if found else (0, 0)


def store_encoding(booster: xgboost.Booster, metadata: ModelMetadata) -> None:
    """Store the encoding in a booster, so that its file works without the manifest.

    All of it goes in an attribute. The categories also go where XGBoost looks for them when it is
    given a dataframe, as it would otherwise take that frame's own codes for the trained ones.
    """
    encoding = {name: getattr(metadata, name) for name in (*ENCODING, "missing")}
    encoding["format_version"] = metadata.format_version
    booster.set_attr(**{_ATTRIBUTE: json.dumps(encoding)})
    store_categories(booster, metadata)


def stored_encoding(booster: xgboost.Booster) -> ModelMetadata | None:
    """Return what `store_encoding` stored, or None for a booster that was trained elsewhere."""
    if not (encoding := json.loads(booster.attr(_ATTRIBUTE) or "{}")):
        return None
    if encoding["format_version"] > FORMAT_VERSION:
        raise HeteroError("A later prefect-hetero trained this booster. Upgrade this one.")
    return ModelMetadata.from_json(encoding)


def has_categories(booster: xgboost.Booster) -> bool:
    return "c" in (booster.feature_types or ()) and not booster.get_categories().empty()


def store_categories(booster: xgboost.Booster, metadata: ModelMetadata) -> None:
    """Give a booster that was trained on codes their categories. It still takes arrays of codes."""
    if not metadata.categories or has_categories(booster):
        return
    # XGBoost has no setter, but stores those of the rows that it trains on. It is given an Arrow
    # table, as before 3.4 it cuts non-ASCII text from pandas short.
    columns = [_one_row(metadata.categories.get(name)) for name in metadata.features]
    table = pa.table(columns, names=[f"f{index}" for index in range(len(columns))])
    rows = xgboost.DMatrix(table, [0], enable_categorical=True, nthread=1)
    copy_categories(xgboost.train({"nthread": 1}, rows, 1), booster)


def copy_categories(source: xgboost.Booster, target: xgboost.Booster) -> None:
    stored = json.loads(target.save_raw("json"))
    _trees(stored)["cats"] = _trees(json.loads(source.save_raw("json")))["cats"]
    target.load_model(bytearray(json.dumps(stored).encode()))


def without_categories(booster: xgboost.Booster) -> xgboost.Booster:
    """Drop the categories that a booster has stored. With them it refuses to train on codes."""
    if not has_categories(booster):
        return booster
    stored = json.loads(booster.save_raw("json"))
    _trees(stored)["cats"] = {name: [] for name in _trees(stored)["cats"]}
    return load_booster(json.dumps(stored).encode())


def _trees(stored: dict[str, Any]) -> Any:
    booster = stored["learner"]["gradient_booster"]
    return booster.get("gbtree", booster)["model"]


def _one_row(levels: Sequence[Level] | None) -> pa.Array:
    """Return a column with these categories, or a numeric one for None."""
    if levels is None:
        return pa.array([0.0])
    # XGBoost's categories are either integers or text, and there must be at least one.
    if levels and all(type(level) is int and abs(level) < 2**63 for level in levels):
        return pa.DictionaryArray.from_arrays([0], levels)
    return pa.DictionaryArray.from_arrays([0], [str(level) for level in levels] or [""])
