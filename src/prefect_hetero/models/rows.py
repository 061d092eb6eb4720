"""The rows that `Model.predict` takes: a pandas frame, an Arrow table, or dicts. No I/O."""

from collections.abc import Hashable, Mapping, Sequence
from decimal import Decimal
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api.types import is_object_dtype

from prefect_hetero.data.columns import check_unique, dtypes_of, listed
from prefect_hetero.errors import HeteroError
from prefect_hetero.models.categories import Missing
from prefect_hetero.models.columns import is_numeric
from prefect_hetero.models.encoding import Encoder, Inputs

Rows: TypeAlias = pd.DataFrame | pa.Table | Mapping[str, Any] | Sequence[Mapping[str, Any]]

_NUMBERS = (Real, Decimal, np.bool_)
_NUMERIC = (*_NUMBERS, type(None), type(pd.NA))


def as_frame(rows: Rows, encoder: Encoder) -> tuple[pd.DataFrame, Inputs]:
    """Return rows as a frame, and the model's columns in it. Raise if one is absent or wrong."""
    if isinstance(rows, pd.DataFrame):
        frame, inputs = rows, encoder.match(rows.columns.tolist())
    elif isinstance(rows, pa.Table | pa.RecordBatch):
        check_unique(rows.column_names)
        inputs = encoder.match(rows.column_names)
        # Arrow's own types keep integers exact beside nulls.
        frame = rows.select(inputs.all).to_pandas(types_mapper=pd.ArrowDtype, ignore_metadata=True)
    elif isinstance(rows, Mapping | pd.Series):
        row: dict[Any, Any] = dict(rows.items())
        frame, inputs = _from_dicts([row], encoder)
        if many := [n for n in inputs.all if isinstance(row[n], list | np.ndarray | pd.Series)]:
            raise HeteroError(
                f"A dict is one row, but {listed(many[:1])} holds several values. For a dict of "
                "columns, give `pandas.DataFrame(rows)`."
            )
    elif isinstance(rows, list | tuple) and all(isinstance(row, Mapping) for row in rows):
        frame, inputs = _from_dicts(rows, encoder)
    else:
        kind = type(rows)
        found = f"{kind.__module__.partition('.')[0]}.{kind.__name__}".removeprefix("builtins.")
        raise HeteroError(
            "Model.predict needs a pandas frame, an Arrow table, a dict for one row or a list of "
            f"dicts, but was given a {found}{' of other things' * (kind in (list, tuple))}. "
            "Convert it first, or score a Dask dataframe with the task `predict`."
        )
    _check_types(frame, inputs, encoder)
    return frame, inputs


def _from_dicts(rows: Sequence[Mapping[Any, Any]], encoder: Encoder) -> tuple[pd.DataFrame, Inputs]:
    inputs = encoder.match(list(rows[0]) if rows else encoder.columns)
    names = inputs.all
    values = np.empty((len(names), len(rows)), object)
    for target, name in zip(values, names, strict=True):
        try:
            # Types are not inferred, so that no row changes how another is read.
            target[:] = np.fromiter((row[name] for row in rows), object, len(rows))
        except KeyError:
            number = next(number for number, row in enumerate(rows) if name not in row)
            raise HeteroError(
                f"The row at index {number} has no {listed([name])}, which the model needs. If "
                "that value is missing, give it as None."
            ) from None
    return pd.DataFrame(values.T, columns=names, dtype=object, copy=False), inputs


def _check_types(frame: pd.DataFrame, inputs: Inputs, encoder: Encoder) -> None:
    """Check the columns' types. One of Python objects has the types of the values in it."""
    dtypes = dtypes_of(frame)
    for name in inputs.numbers:
        if dtypes[name].kind not in "biuf":
            dtypes[name] = _type_of_values(frame[name])
    inputs.check_types(dtypes)
    for name in encoder.only_text(inputs):
        if is_numeric(dtypes[name]) or is_object_dtype(dtypes[name]):
            _check_text(frame[name].tolist(), name, encoder.missing)


def _type_of_values(column: pd.Series) -> Any:
    """Return the name of a type in the column that is no number. If there is none, a float's."""
    if not is_object_dtype(column):
        # A column of nothing but missing values may have been given any type.
        return np.dtype(float) if column.isna().all() else column.dtype
    others = [kind for kind in set(map(type, column.tolist())) if not issubclass(kind, _NUMERIC)]
    return min(kind.__name__ for kind in others) if others else np.dtype(float)


def _check_text(values: list[Any], name: Hashable, missing: Missing) -> None:
    numbers = tuple(kind for kind in set(map(type, values)) if issubclass(kind, _NUMBERS))
    if numbers and any(type(v) in numbers and v == v and v != missing for v in values):
        raise HeteroError(
            f"The model knows {listed([name])} as text, but was given numbers. Give the text "
            "itself and not its code: `model.categories` lists what it was trained on."
        )
