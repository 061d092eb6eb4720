"""Reading, and running commands, in this process."""

import io
import os
from contextlib import redirect_stderr, redirect_stdout
from unittest.mock import patch

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from prefect_hetero import read_data
from prefect_hetero.cli import main
from prefect_hetero.diagnostics.monitor import news


def read(path, **options):
    """Return the rows, having checked that each partition has the types that the frame promised."""
    frame = read_data.fn(path, **options)
    parts = [part.compute(scheduler="sync") for part in frame.to_delayed()]
    for part in parts:
        assert part.dtypes.astype(str).to_dict() == frame.dtypes.astype(str).to_dict()
        assert list(part.columns) == list(frame.columns)
    return pd.concat(parts, ignore_index=True)


def values(frame):
    """Return lists by column, with None for whatever is missing."""
    return {
        name: [None if pd.isna(value) else value for value in frame[name].tolist()]
        for name in frame
    }


def save(path, content):
    """Write text or bytes as they are, and a dict of columns as Parquet."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, dict):
        pq.write_table(pa.table(content), path)
    else:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def command(*arguments):
    """Run `prefect-hetero`, and return its exit code and all that it printed."""
    with (
        patch.dict(os.environ),
        patch.object(news, "handlers", []),
        redirect_stdout(io.StringIO()) as printed,
        redirect_stderr(printed),
    ):
        return main(list(map(str, arguments))), printed.getvalue()
