"""The rows that `Model.predict` takes: a pandas frame, an Arrow table, or dicts. No I/O."""

from collections.abc import Mapping, Sequence
from decimal import Decimal
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api.types import is_object_dtype

from prefect_hetero.data.columns import check_unique, dtypes_of, listed
from prefect_hetero.errors import HeteroError
from prefect_hetero.models.columns import is_coded, is_numeric
from prefect_hetero.models.encoding import Encoder, Inputs

Rows: TypeAlias = pd.DataFrame | pa.Table | Mapping[str, Any] | Sequence[Mapping[str, Any]]

_NUMERIC = (Real, Decimal, np.bool_, type(None), type(pd.NA))


def as_frame(rows: Rows, encoder: Encoder) -> tuple[pd.DataFrame, Inputs]:
    """Return rows as a frame, and the model's columns in it. Raise if one is absent or wrong."""
    if isinstance(rows, pd.DataFrame):
        frame, inputs = rows, encoder.match(rows.columns.tolist())
    elif isinstance(rows, pa.Table | pa.RecordBatch):
        check_unique(rows.column_names)
        inputs = encoder.match(rows.column_names)
        frame = _from_arrow(rows.select(inputs.all))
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
    dtypes = dtypes_of(frame)
    others = [name for name in inputs.numbers if not is_numeric(dtypes[name])]
    inputs.check_types(dtypes | {name: _type_of_values(frame[name]) for name in others})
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


def _from_arrow(table: pa.Table) -> pd.DataFrame:
    try:
        return table.to_pandas(types_mapper=_exact_type, ignore_metadata=True)
    except (TypeError, pa.ArrowException) as error:
        raise HeteroError(
            f"The features must be numbers, booleans, text or categories, but pandas cannot take "
            f"these from Arrow ({error}). Cast the columns of other types first."
        ) from None


def _exact_type(kind: pa.DataType) -> pd.ArrowDtype | None:
    """Keep Arrow's integers, which pandas would turn into floats if some are null."""
    return pd.ArrowDtype(kind) if pa.types.is_integer(kind) or pa.types.is_decimal(kind) else None


def _type_of_values(column: pd.Series) -> Any:
    """Return the name of a type in the column that is no number. If there is none, a float's."""
    if not is_object_dtype(column):
        # A column of nothing but missing values may have been taken for text.
        is_empty = is_coded(column.dtype) and column.isna().all()
        return np.dtype(float) if is_empty else column.dtype
    others = [kind for kind in set(map(type, column.tolist())) if not issubclass(kind, _NUMERIC)]
    return min(kind.__name__ for kind in others) if others else np.dtype(float)
