"""A `Model` behind MLflow's pyfunc interface.

Logged models import `PyfuncModel` from here, so its path and its signature must not change.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from mlflow.exceptions import INVALID_PARAMETER_VALUE, MlflowException

from prefect_hetero.errors import HeteroError
from prefect_hetero.models.model import Model


class InvalidInput(HeteroError, MlflowException):
    """MLflow's scoring server shows its caller the message of an `MlflowException` alone."""

    def __init__(self, message: str) -> None:
        MlflowException.__init__(self, message, INVALID_PARAMETER_VALUE)


class PyfuncModel:
    """Scores raw rows with the model in a folder."""

    def __init__(self, folder: str) -> None:
        self._model = Model.load(folder)

    def get_raw_model(self) -> Model:
        return self._model

    def predict(self, rows: Any, params: Mapping[str, Any] | None = None) -> pd.DataFrame:
        # A signature's parameter cannot be None, so the empty string stands for the default.
        output = (params or {}).get("output") or None
        try:
            return self._model.predict(_as_rows(rows), output=output)
        except HeteroError as error:
            raise InvalidInput(str(error)) from None


def _as_rows(rows: Any) -> Any:
    # A model without feature names has no input schema, so MLflow passes arrays on as they are.
    if isinstance(rows, np.ndarray):
        return pd.DataFrame(rows)
    # MLflow takes a dict of columns that all hold text for one row of lists.
    is_one_row = isinstance(rows, pd.DataFrame) and len(rows) == 1
    if is_one_row and any(isinstance(value, list) for value in rows.iloc[0]):
        return pd.DataFrame(rows.iloc[0].to_dict())
    return rows
