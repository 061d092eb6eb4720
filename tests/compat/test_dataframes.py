"""The private attribute behind `meta_of`."""

import dask.dataframe as dd
import pandas as pd

from prefect_hetero._compat.dataframes import meta_of


def test_meta_is_an_empty_frame_with_the_same_columns_and_index() -> None:
    rows = pd.DataFrame({"a": [1.5, 2.5]}, index=pd.Index([3, 4], name="id"))
    frame = dd.from_pandas(rows, npartitions=2)
    pd.testing.assert_frame_equal(meta_of(frame), rows.iloc[:0])
    pd.testing.assert_frame_equal(meta_of(frame.expr), rows.iloc[:0])
