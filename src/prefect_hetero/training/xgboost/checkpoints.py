"""Unfinished models. A checkpoint is one XGBoost file, which carries our part as an attribute."""

import json
import re
from dataclasses import dataclass
from typing import Any

import xgboost

from prefect_hetero.errors import HeteroError
from prefect_hetero.models import history as histories
from prefect_hetero.models.boosters import load_booster
from prefect_hetero.models.files import Folder
from prefect_hetero.models.history import History
from prefect_hetero.models.metadata import json_default

FORMAT_VERSION = 1
_ATTRIBUTE = "prefect_hetero_checkpoint"
_NAME = re.compile(r"round-(\d+)\.ubj")
_KEPT = 2


@dataclass(frozen=True)
class Checkpoint:
    """A training's state after some round.

    Attributes:
        origin: What it was made from: the data, the features, the parameters and so on.
        inherited: How many of the booster's rounds came with the model that was continued.
        device: What the last rounds were trained on.
        ended: Whether a callback has declared the training over.
    """

    booster: xgboost.Booster
    history: History
    origin: dict[str, Any]
    inherited: int = 0
    device: str = ""
    ended: bool = False

    @property
    def rounds(self) -> int:
        return int(self.booster.num_boosted_rounds()) - self.inherited

    def to_bytes(self) -> bytes:
        ours = {
            "format_version": FORMAT_VERSION,
            "origin": self.origin,
            "inherited": self.inherited,
            "device": self.device,
            "ended": self.ended,
            "history": histories.to_json(self.history),
        }
        self.booster.set_attr(**{_ATTRIBUTE: json.dumps(ours, default=json_default)})
        try:
            return bytes(self.booster.save_raw("ubj"))
        finally:
            self.booster.set_attr(**{_ATTRIBUTE: None})

    @classmethod
    def from_bytes(cls, raw: bytes, most_rounds: int | None = None) -> "Checkpoint":
        booster = load_booster(raw)
        ours = json.loads(booster.attr(_ATTRIBUTE) or "")
        if ours["format_version"] > FORMAT_VERSION:
            raise HeteroError(
                f"The checkpoint has format version {ours['format_version']}, but this release "
                f"reads up to {FORMAT_VERSION}. Upgrade prefect-hetero."
            )
        booster.set_attr(**{_ATTRIBUTE: None})
        inherited, ended = ours["inherited"], ours["ended"]
        if most_rounds is not None and booster.num_boosted_rounds() > inherited + most_rounds:
            booster, ended = booster[: inherited + most_rounds], False
        history = histories.from_json(ours["history"], most_rounds)
        return cls(booster, history, ours["origin"], inherited, ours["device"], ended)

    def check_origin(self, origin: dict[str, Any], where: str) -> None:
        now = json.loads(json.dumps(origin, default=json_default))
        if changed := [part for part in now if now[part] != self.origin.get(part)]:
            raise HeteroError(
                f"The checkpoint in {where} was made from other {' and '.join(changed)}, so it "
                "cannot be continued. Restore them, use another folder, or train without resuming."
            )


def read_latest(folder: Folder) -> bytes | None:
    """Return the newest checkpoint that is whole."""
    names = _names(folder)
    for name in reversed(names):
        try:
            Checkpoint.from_bytes(raw := folder.read(name))
        except (ValueError, KeyError):
            continue
        return raw
    if names:
        raise HeteroError(
            f"No checkpoint in {folder} can be read. Remove its round-*.ubj files to start again."
        )
    return None


def write(folder: Folder, raw: bytes, rounds: int) -> None:
    folder.write({f"round-{rounds:06d}.ubj": raw})
    folder.remove(_names(folder)[:-_KEPT])


def clear(folder: Folder) -> None:
    folder.remove(_names(folder))


def _names(folder: Folder) -> list[str]:
    return sorted(filter(_NAME.fullmatch, folder.names()), key=lambda name: (len(name), name))
