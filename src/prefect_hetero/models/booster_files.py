"""What a booster's file holds beside its trees: its categories, our encoding, and a version."""

import json
import re
from array import array
from collections.abc import Sequence
from itertools import accumulate, chain
from typing import Any

import xgboost

from prefect_hetero.errors import HeteroError
from prefect_hetero.models.categories import Level
from prefect_hetero.models.metadata import ENCODING, FORMAT_VERSION, ModelMetadata

_ATTRIBUTE = "prefect_hetero"
# The number that stands for this type of category in XGBoost's model files.
_INT64 = 15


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
    """Store the encoding as a booster attribute, so that its file works without the manifest."""
    encoding = {name: getattr(metadata, name) for name in (*ENCODING, "missing")}
    encoding["format_version"] = metadata.format_version
    booster.set_attr(**{_ATTRIBUTE: json.dumps(encoding)})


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
    """Give a booster that was trained on codes their categories. It still takes arrays of codes.

    Without them, XGBoost would take a dataframe's own codes for the trained ones. It has no setter
    for them, so they are written into the booster's JSON.
    """
    if not metadata.categories:
        return
    columns = [_stored_column(metadata.categories.get(name)) for name in metadata.features]
    cats = {
        "enc": [column for column, _ in columns],
        "feature_segments": [0, *accumulate(len(order) for _, order in columns)],
        "sorted_idx": [code for _, order in columns for code in order],
    }
    _set_categories(booster, cats)


def copy_categories(source: xgboost.Booster, target: xgboost.Booster) -> None:
    _set_categories(target, _trees(json.loads(source.save_raw("json")))["cats"])


def drop_categories(booster: xgboost.Booster) -> None:
    """Drop a booster's categories. With them it refuses a frame of codes, or to train on codes."""
    if has_categories(booster):
        _set_categories(booster, {"enc": [], "feature_segments": [], "sorted_idx": []})


def _set_categories(booster: xgboost.Booster, cats: dict[str, Any]) -> None:
    stored = json.loads(booster.save_raw("json"))
    _trees(stored)["cats"] = cats
    booster.load_model(bytearray(json.dumps(stored).encode()))


def _trees(stored: dict[str, Any]) -> Any:
    booster = stored["learner"]["gradient_booster"]
    return booster.get("gbtree", booster)["model"]


def _stored_column(levels: Sequence[Level] | None) -> tuple[dict[str, Any], list[int]]:
    """Return a feature's categories as XGBoost stores them, and their codes in sorted order.

    It knows only integers and text, and keeps and compares text as signed bytes.

    >>> _stored_column(["b", "é"])
    ({'offsets': [0, 1, 3], 'values': [98, -61, -87]}, [1, 0])
    """
    if not levels:
        return {"offsets": [], "values": []}, []
    keys: list[Any] = list(levels)
    if all(type(level) is int and abs(level) < 2**63 for level in levels):
        column = {"type": _INT64, "values": keys}
    else:
        keys = [array("b", str(level).encode(errors="replace")) for level in levels]
        column = {"offsets": [0, *accumulate(map(len, keys))], "values": [*chain(*keys)]}
    return column, sorted(range(len(keys)), key=keys.__getitem__)
