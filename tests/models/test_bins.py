"""Stored bin edges give the same model, and shares of rows are handed out whole or sliced."""

from collections import Counter

import numpy as np
import xgboost
from hypothesis import given
from hypothesis import strategies as st

from prefect_hetero.dataset import checksums, partitions
from prefect_hetero.dataset.dataset import place_shares
from prefect_hetero.training.xgboost.bins import BinEdges

COLUMNS = {
    "normal": lambda random, n: random.normal(size=n),
    "negative": lambda random, n: -1 - random.exponential(size=n),
    "positive": lambda random, n: 1 + random.exponential(size=n),
    "huge": lambda random, n: 1e30 * random.normal(size=n),
    "tiny": lambda random, n: 1e-20 * random.normal(size=n),
    "few": lambda random, n: random.integers(-2, 3, n),
    "mostly zero": lambda random, n: (random.random(n) < 0.02) * random.normal(size=n),
    "constant": lambda random, n: np.full(n, random.normal()),
    "missing": lambda random, n: np.full(n, np.nan),
    "category": lambda random, n: random.integers(1, random.choice([3, 400]), n),
}


@given(
    st.lists(st.sampled_from(list(COLUMNS)), min_size=1, max_size=4),
    st.sampled_from([2, 16, 256]),
    st.integers(0, 1000),
)
def test_stored_edges_give_the_same_model(kinds, max_bin, seed):
    random = np.random.default_rng(seed)
    rows = np.stack([COLUMNS[kind](random, 600) for kind in kinds], axis=1).astype("float32")
    rows[random.random(rows.shape) < 0.1] = np.nan
    label = random.normal(size=600) + np.isnan(rows).sum(axis=1)
    types = ["c" if kind == "category" else "float" for kind in kinds]
    options = {"max_bin": max_bin, "feature_types": types, "enable_categorical": True, "nthread": 1}

    def trained(matrix):
        booster = xgboost.train({"max_bin": max_bin, "nthread": 1}, matrix, 3)
        return booster.inplace_predict(rows).tolist()

    first = xgboost.QuantileDMatrix(rows, label, **options)
    reference = BinEdges.from_text(BinEdges.of(first).to_text()).reference(max_bin, types)
    assert trained(xgboost.QuantileDMatrix(rows, label, ref=reference, **options)) == trained(first)


@given(st.integers(2, 5), st.integers(0, 60), st.integers(0, 9))
def test_each_worker_gets_the_same_fair_rows_whatever_their_order(workers, count, index):
    def slices(order):
        rows = {"data": order[:, None], "label": order // 3, "statistics": partitions.Statistics()}
        arranged = partitions.arrange_for_slicing(rows, checksums.row_hashes(rows), workers)
        parts = [partitions.slice_for_worker(arranged, index, at, workers) for at in range(workers)]
        return [part["data"][:, 0].tolist() for part in parts]

    values = np.arange(count, dtype="float32")
    found = slices(values)
    assert found == slices(np.random.default_rng(count).permutation(values))
    assert sorted(value for part in found for value in part) == values.tolist()
    for bound in range(0, count, 3):
        below = [sum(value < bound for value in part) for part in found]
        assert max(below) - min(below) <= 1


@given(st.integers(1, 6), st.lists(st.sampled_from("abcdefgh"), min_size=1, unique=True))
def test_shares_are_handed_out_evenly(count, workers):
    placed = place_shares({share: {"abcdef"[share]} for share in range(count)}, workers, True)
    assert sorted(placed) == list(range(count))
    whole = Counter(filter(None, placed.values()))
    assert len(whole) == min(count, len(workers))
    assert len(set(whole.values())) == 1
