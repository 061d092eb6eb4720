"""Dask's private expression API, as the frames of `read_data` use it."""

import pandas as pd
import pytest

from prefect_hetero import read_data
from prefect_hetero._compat.read_expressions import NodeLocal, Read, new_collection, plan_of


@pytest.fixture
def frame(tmp_path):
    for i in range(3):
        pd.DataFrame({"a": [i], "b": [0.5]}).to_parquet(tmp_path / f"{i}.parquet")
    return read_data.fn(tmp_path, files_per_partition=1)


def test_columns_and_partitions_are_pushed_into_the_read(frame):
    selected = frame[["a"]].partitions[[2]]
    [read] = selected.simplify().expr.find_operations(Read)
    assert (read.columns, list(read._partitions)) == (["a"], [2])
    assert selected.compute().to_dict("list") == {"a": [2]}


def test_columns_are_pushed_through_a_node_local_read(frame):
    node_local = new_collection(NodeLocal(frame.expr, plan_of(frame)))
    [read] = node_local[["b"]].simplify().expr.find_operations(Read)
    assert read.columns == ["b"]


def test_only_a_whole_read_has_a_plan(frame):
    assert len(plan_of(frame[["a"]]).partitions) == 3
    assert plan_of(frame.partitions[[0]].simplify()) is None
    assert plan_of(frame + 1) is None


def test_read_tasks_are_marked_as_producing_data(frame):
    assert all(task.data_producer for task in frame.expr.__dask_graph__().values())
