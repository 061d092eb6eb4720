"""A trained model, and its saved form."""

import hashlib
import json
import os
from dataclasses import asdict, dataclass, field
from typing import Any, Self

import xgboost

from prefect_hetero.errors import HeteroError
from prefect_hetero.models import history as histories
from prefect_hetero.models.files import Folder
from prefect_hetero.models.history import History

FORMAT_VERSION = 1
MODEL_FILE, MANIFEST_FILE = "model.ubj", "manifest.json"


@dataclass(frozen=True)
class Recipe:
    """How a model was made, as its manifest records it.

    Attributes:
        types: Each feature's type in the training frame.
        categories: The values of each categorical feature.
        device: "cuda" or "cpu": what the model was really trained on.
    """

    label: str = ""
    types: dict[str, str] = field(default_factory=dict)
    categories: dict[str, list[Any]] = field(default_factory=dict)
    parameters: dict[str, Any] = field(default_factory=dict)
    rows: int = 0
    device: str = ""


class Model:
    """A trained XGBoost model.

    Attributes:
        booster: The model itself, set up for the CPU. After early stopping it has `best_iteration`.
        features: The columns that it predicts from, in the booster's order.
        history: Each metric's value per round, as `{set: {metric: [values]}}`.
        notes: Text of your own by name, which `save` and `load` carry along.
    """

    def __init__(self, booster: xgboost.Booster, features: list[str], history: History) -> None:
        self.booster, self.features, self.history = booster, features, history
        self.notes: dict[str, str] = {}
        self._recipe = Recipe()

    def save(self, folder: str | os.PathLike[str], storage: Any = None) -> None:
        """Write `model.ubj`, which plain XGBoost opens, and `manifest.json` to a folder or URL."""
        raw, manifest = self._stored()
        Folder(folder, storage).write({MODEL_FILE: raw, MANIFEST_FILE: manifest})

    @classmethod
    def load(cls, folder: str | os.PathLike[str], storage: Any = None) -> Self:
        """Read a model that `save` wrote. Nothing is unpickled or imported."""
        source = Folder(folder, storage)
        try:
            manifest, raw = source.read(MANIFEST_FILE), source.read(MODEL_FILE)
        except (FileNotFoundError, NotADirectoryError):
            raise HeteroError(
                f"There is no model at {source}: a folder with {MODEL_FILE} and {MANIFEST_FILE} "
                "is needed, such as the one that `prefect-hetero train --out` writes."
            ) from None
        return cls._restore(raw, manifest, str(source))

    def _stored(self) -> tuple[bytes, bytes]:
        raw = bytes(self.booster.save_raw("ubj"))
        manifest = {
            "format_version": FORMAT_VERSION,
            "kind": "xgboost",
            "sha256": hashlib.sha256(raw).hexdigest(),
            "xgboost_version": xgboost.__version__,
            "features": self.features,
            **asdict(self._recipe),
            "notes": self.notes,
            "history": histories.to_json(self.history),
        }
        return raw, json.dumps(manifest, indent=1, default=plain).encode()

    @classmethod
    def _restore(cls, raw: bytes, stored: bytes, where: str) -> Self:
        try:
            manifest = json.loads(stored)
            if (version := manifest["format_version"]) > FORMAT_VERSION:
                raise HeteroError(
                    f"The model at {where} has format version {version}, but this release reads "
                    f"up to {FORMAT_VERSION}. Upgrade prefect-hetero."
                )
            if manifest["sha256"] != hashlib.sha256(raw).hexdigest():
                raise HeteroError(
                    f"{MODEL_FILE} at {where} is not the file that {MANIFEST_FILE} describes: it "
                    "is damaged or was replaced. Copy both files again, or save the model again."
                )
            history = histories.from_json(manifest["history"])
            model = cls(load_booster(raw), list(manifest["features"]), history)
            model.notes = dict(manifest["notes"])
            model._recipe = Recipe(**{k: manifest[k] for k in asdict(Recipe()) if k in manifest})
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise HeteroError(
                f"{MANIFEST_FILE} at {where} is not a model's manifest ({error!r}). "
                "Copy it again, or save the model again."
            ) from None
        return model

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickled Booster opens only in the XGBoost that wrote it.
        return type(self)._restore, (*self._stored(), "a pickle")

    def __repr__(self) -> str:
        rounds = self.booster.num_boosted_rounds()
        return f"<Model of {rounds} rounds on {len(self.features)} features>"


def load_booster(raw: bytes) -> xgboost.Booster:
    return xgboost.Booster(model_file=bytearray(raw))


def plain(value: Any) -> Any:
    """Return something that JSON can hold, for a parameter given as a NumPy value or the like."""
    return value.tolist() if hasattr(value, "tolist") else str(value)
