"""The parameters of `tune_flow` that other flows lack: the space and the study."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

from prefect.blocks.system import Secret
from prefect.runtime import deployment
from pydantic import BeforeValidator, Field, SecretStr

from prefect_hetero._compat.dumped_blocks import as_block
from prefect_hetero.diagnostics.progress import warn
from prefect_hetero.errors import HeteroError
from prefect_hetero.flows.settings import without_password
from prefect_hetero.storage.stores import Store
from prefect_hetero.training.tuning.location import StudyFolder, locate
from prefect_hetero.training.tuning.space import parse_space
from prefect_hetero.utils.blocks import load_block

if TYPE_CHECKING:
    Study: TypeAlias = str | Secret[Any] | None
else:
    _Folder = Annotated[str, Field(title="Folder")]
    Study = Annotated[_Folder | Secret | None, BeforeValidator(as_block)]

# Each range of real numbers has a bound with a fraction, as the UI's form turns 1.0 into 1.
DEFAULT_SPACE: dict[str, Any] = {
    "max_depth": {"low": 3, "high": 10},
    "eta": {"low": 0.02, "high": 0.3, "log": True},
    "min_child_weight": {"low": 0.5, "high": 50, "log": True},
    "subsample": {"low": 0.6, "high": 1},
    "colsample_bytree": {"low": 0.5, "high": 1},
    "lambda": {"low": 0.1, "high": 20, "log": True},
}
_SECRET = "secret/"


def space_for(space: Mapping[str, Any] | None, params: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the space to search, once it is checked. The default one gives way to `params`.

    >>> list(space_for(None, {"learning_rate": 0.1, "max_depth": 4, "subsample": 1}))
    ['min_child_weight', 'colsample_bytree', 'lambda']
    """
    if space is None or space == DEFAULT_SPACE:
        space = {}
        for name, bounds in DEFAULT_SPACE.items():
            # It may be fixed under another of its names, or mean nothing to the booster.
            with suppress(HeteroError):
                parse_space({name: bounds}, params)
                space |= {name: bounds}
        if not space:
            raise HeteroError(
                "`params` fixes every parameter of the default space, so nothing is left to tune. "
                "Remove some from `params`, or give a `space`."
            )
    parse_space(space, params)
    return space


def study_arguments(
    study: Study, name: str | None, credentials: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the arguments of `tune_xgboost` that name its study, once they are checked."""
    url = _url_of(study)
    is_folder = isinstance(locate(url, name or None, None, os.getcwd()), StudyFolder)
    return {
        "study": url and SecretStr(url),
        "study_name": name or None,
        "storage": Store(**credentials) if is_folder else None,
    }


def _url_of(study: Study) -> str | None:
    """Return the folder or URL that `study` is, or that its Secret Block holds."""
    if isinstance(study, str) and study.startswith(_SECRET):
        block = load_block(study, f"{_SECRET}optuna")
        assert isinstance(block, Secret)
        study = block
    if isinstance(study, Secret):
        if not (isinstance(url := study.get(), str) and url.strip()):
            raise HeteroError(
                "The Secret Block in `study` must hold the URL of a database as text, such as "
                "postgresql://host/optuna. Edit the Block."
            )
        return url.strip()
    if study and deployment.id and without_password(study) != study:
        warn(
            "The URL in `study` holds a password, which Prefect stores with the deployment or its "
            "run. Change the password, and keep the URL in a Secret Block."
        )
    return study if study and study.strip() else None
