"""Packs a dataframe partition into float32 arrays for training, and measures it. No I/O."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np

from prefect_hetero.data.devices import arrays_for, column_values, is_on_gpu, moved
from prefect_hetero.data.hashing import hash_values
from prefect_hetero.data.times import times_of
from prefect_hetero.dataset.classes import MAX_CLASSES, check_two
from prefect_hetero.dataset.partitions import LABEL, Partition, Statistics
from prefect_hetero.models import categories
from prefect_hetero.models.arrays import complete, pack_margins, pack_table, pack_weights
from prefect_hetero.models.columns import Columns


def pack(partition: Any, columns: Columns) -> Partition:
    """Pack a partition. Its category codes are its own, until `partitions.join` aligns them."""
    imprecise: set[str] = set()
    codes, levels = {}, {}
    for index, name in enumerate(columns.features):
        if name in columns.coded:
            codes[name], levels[index] = categories.learn(partition[name], name, columns.missing)
    if columns.positive is not None or columns.label in columns.coded:
        column = partition[columns.label]
        if columns.positive is not None:
            check_two(column.nunique(), columns.label)
        codes[columns.label], levels[LABEL] = categories.learn(column, columns.label)
    data = pack_table(partition, columns.features, "feature", codes, imprecise, columns.missing)
    packed = {"data": data}
    label = pack_table(partition, [columns.label], "label", codes, imprecise)
    packed["label"] = complete(label, [columns.label], "label")[:, 0]
    if columns.weight is not None:
        packed["weight"] = pack_weights(partition, columns.weight)
    if columns.base_margin:
        packed["base_margin"] = pack_margins(partition, columns.base_margin)
    if columns.group is not None:
        packed["query"] = hash_values(partition[columns.group], columns.group, "group")
    statistics = _label_statistics(packed["label"])
    if columns.fold_group is not None:
        packed["fold_key"] = hash_values(partition[columns.fold_group], columns.fold_group, "group")
    if columns.fold_time is not None:
        times = times_of(as_pandas(partition[columns.fold_time]), columns.fold_time)
        packed["fold_key"] = np.array(times.values)
        if statistics.rows:
            statistics = replace(statistics, times={columns.fold_time: times.extremes()})
    if columns.is_folded:
        for role, name in (("label", columns.label), ("weight", columns.weight)):
            if name is not None and name not in codes:
                values = moved(column_values(partition[name], "float64"), False)
                # A view would keep the frame's other columns in memory.
                packed[f"exact_{role}"] = values.copy()
    return packed | {
        "statistics": replace(statistics, imprecise=frozenset(imprecise), levels=levels)
    }


def pack_unlabelled(partition: Any, features: list[Hashable], keep: list[Hashable]) -> Partition:
    """Pack numeric features with no missing values, and keep some columns beside them."""
    imprecise: set[str] = set()
    table = pack_table(partition, features, "feature", imprecise=imprecise)
    complete(table, features, "value for each feature")
    sums = tuple(moved(table.sum(axis=0, dtype=np.float64), False).tolist())
    statistics = Statistics(len(table), imprecise=frozenset(imprecise), feature_sums=sums)
    return {"data": table, "kept": as_pandas(partition[keep]), "statistics": statistics}


def as_pandas(frame: Any) -> Any:
    return frame.to_pandas() if is_on_gpu(frame) else frame


def _label_statistics(labels: Any) -> Statistics:
    if not len(labels):
        return Statistics()
    xp = arrays_for(is_on_gpu(labels))
    low, high = float(labels.min()), float(labels.max())
    integers = bool((xp.floor(labels) == labels).all())
    seen = None
    if integers and low >= 0 and high < MAX_CLASSES:
        seen = frozenset(xp.flatnonzero(xp.bincount(labels.astype("int32"))).tolist())
    return Statistics(len(labels), seen, low, high, integers)
