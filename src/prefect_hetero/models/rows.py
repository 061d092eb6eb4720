"""The rows that `Model.predict` takes: a pandas frame, an Arrow table, or dicts. No I/O."""

from collections.abc import Mapping, Sequence
from decimal import Decimal
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

from prefect_hetero.data.columns import check_unique, dtypes_of, listed
from prefect_hetero.errors import HeteroError
from prefect_hetero.models.encoding import Encoder, Inputs

Rows: TypeAlias = pd.DataFrame | pa.Table | Mapping[str, Any] | Sequence[Mapping[str, Any]]

_NUMBERS = (Real, Decimal, np.bool_)
_NULLS = (type(None), type(pd.NA))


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
        frame, inputs = _from_dicts([dict(rows.items())], encoder)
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
    """Check the columns' types. One of Python objects has the type of the values in it."""
    dtypes, empty = dtypes_of(frame), set()
    for name in inputs.all:
        dtype = dtypes[name]
        if dtype.kind == "O" and isinstance(dtype, np.dtype):
            dtypes[name] = _type_of(frame[name].tolist())
    # A column of nothing but missing values may have been given any type.
    for name in inputs.numbers:
        if getattr(dtypes[name], "kind", "O") not in "biuf" and frame[name].isna().all():
            empty.add(name)
    inputs.check_types(dtypes, skip=empty)
    if wrong := [n for n in encoder.unmatchable(inputs, dtypes) if frame[n].notna().any()]:
        raise HeteroError(
            f"The model knows {listed(wrong)} as text, but was given numbers. Give the text "
            "itself and not its code: `model.categories` lists what it was trained on."
        )


def _type_of(values: list[Any]) -> np.dtype[Any] | str:
    others = [kind for kind in set(map(type, values)) if not issubclass(kind, _NUMBERS + _NULLS)]
    return min(kind.__name__ for kind in others) if others else np.dtype(float)
