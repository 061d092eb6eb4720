"""`Model.predict`, and a saved booster in plain XGBoost, with no cluster."""

import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xgboost
from hypothesis import given
from hypothesis import strategies as st

from prefect_hetero import HeteroError, Model, evaluate, predict
from prefect_hetero.models.booster_files import store_encoding
from prefect_hetero.models.categories import Codebook
from prefect_hetero.models.metadata import ModelMetadata
from tests.models.cases import CITIES, TRAIN, VALID, spread

ROWS = VALID[["a", "b", "city"]].iloc[::20]
ROW = {"a": 0.5, "b": -1, "city": "Cork"}


def trained_on_codes(levels, **metadata):
    """Return a model as `train_xgboost` makes it, with `levels` in place of the cities."""
    codes = Codebook(CITIES).encode(TRAIN["city"], "city")
    rows = xgboost.DMatrix(
        np.column_stack([TRAIN["a"], TRAIN["b"], codes]),
        TRAIN["yes"],
        feature_names=["a", "b", "city"],
        feature_types=["float", "float", "c"],
        enable_categorical=True,
    )
    booster = xgboost.train({"objective": "binary:logistic", "nthread": 1}, rows, 6)
    metadata = ModelMetadata(["a", "b", "city"], "yes", categories={"city": levels}, **metadata)
    store_encoding(booster, metadata)
    return Model(booster, None, metadata)


@pytest.fixture(scope="module")
def model():
    return trained_on_codes(CITIES)


def scores(model, rows, **options):
    return model.predict(rows, **options)["prediction"].tolist()


def with_views(table):
    return table.drop_columns("city").append_column("city", table["city"].cast("string_view"))


def dicts(frame):
    return frame.astype(object).where(frame.notna(), None).to_dict("records")


@pytest.mark.parametrize(
    "form",
    [
        pytest.param(lambda frame: frame[frame.columns[::-1]].assign(more="x"), id="other-order"),
        pytest.param(lambda frame: frame.astype({"city": "category"}), id="category"),
        pytest.param(lambda frame: frame.astype(object), id="objects"),
        pytest.param(lambda frame: frame.convert_dtypes(), id="nullable"),
        pytest.param(lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"), id="pyarrow"),
        pytest.param(pa.Table.from_pandas, id="table"),
        pytest.param(lambda frame: pa.table(frame.astype({"city": "category"})), id="dictionary"),
        pytest.param(lambda frame: with_views(pa.table(frame)), id="string-view"),
        pytest.param(pa.RecordBatch.from_pandas, id="batch"),
        pytest.param(lambda frame: frame.to_dict("records"), id="dicts-with-nan"),
        pytest.param(dicts, id="dicts-with-none"),
    ],
)
def test_every_form_of_rows_scores_as_the_task_does(model, form):
    expected = predict.fn(model, spread(ROWS)).compute(scheduler="sync")
    assert ROWS.isna().any().any()
    assert scores(model, form(ROWS)) == expected["prediction"].tolist()


@given(
    st.lists(
        st.fixed_dictionaries(
            {
                "a": st.none() | st.floats(-3, 3) | st.integers(-3, 3) | st.booleans(),
                "b": st.none() | st.decimals(-3, 3, places=2),
                "city": st.none() | st.sampled_from([*CITIES, "Ghent", ""]),
            }
        ),
        min_size=1,
        max_size=5,
    )
)
def test_a_row_scores_the_same_alone_and_among_others(model, rows):
    numbers = [[np.nan if r[n] is None else float(r[n]) for n in "ab"] for r in rows]
    codes = [CITIES.index(r["city"]) if r["city"] in CITIES else np.nan for r in rows]
    expected = model.booster.inplace_predict(np.column_stack([numbers, codes])).tolist()
    assert scores(model, rows) == expected
    assert [scores(model, row)[0] for row in rows] == expected
    assert [scores(model, pd.DataFrame([row]))[0] for row in rows] == expected
    assert [scores(model, pa.Table.from_pylist([row]))[0] for row in rows] == expected


def test_a_frame_keeps_its_index_and_is_not_changed(model):
    before = ROWS.copy()
    pd.testing.assert_index_equal(model.predict(ROWS, missing=ROWS["b"].iloc[0]).index, ROWS.index)
    pd.testing.assert_frame_equal(ROWS, before)
    assert scores(model, ROWS.iloc[3]) == scores(model, ROWS)[3:4]


@pytest.mark.parametrize("nothing", [[], ROWS.iloc[:0], pa.table(ROWS.iloc[:0])])
def test_no_rows_give_the_same_columns(model, nothing):
    result = model.predict(nothing, output="probability")
    assert len(result) == 0
    assert result.dtypes.equals(model.predict(ROW, output="probability").dtypes)


@pytest.mark.parametrize("level", ["2026-03-02", "2026-03-02 00:00:00"])
def test_a_day_matches_as_a_date_a_timestamp_or_text(model, level):
    days, day = trained_on_codes(["2026-03-01", level]), pd.Timestamp("2026-03-02")
    rows = [ROW | {"city": each} for each in (day, day.date(), "2026-03-02", pd.Timestamp(0))]
    cities = [ROW | {"city": city} for city in (*[CITIES[1]] * 3, None)]
    assert scores(days, rows) == scores(model, cities)


def test_large_integer_categories_stay_exact_beside_a_missing_one():
    model = trained_on_codes([2**60 + n for n in range(6)])
    rows = [ROW | {"city": 2**60 + 1}, ROW | {"city": None}]
    expected = model.booster.inplace_predict(np.array([[0.5, -1, 1], [0.5, -1, np.nan]])).tolist()
    assert scores(model, rows) == scores(model, pa.Table.from_pylist(rows)) == expected


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ({"a": 1, "city": "Cork", "B": 2}, "no feature column 'b'"),
        (ROWS.drop(columns="city"), "no feature column 'city'"),
        ([ROW, {"a": 1, "b": 2}], "row at index 1 has no 'city'"),
        (ROW | {"a": "0.5"}, "must hold numbers, but 'a' is text"),
        ([ROW, ROW | {"a": "n/a"}], "must hold numbers, but 'a' is text"),
        (pa.table(ROWS.astype({"b": str})), "must hold numbers, but 'b' is text"),
        (ROW | {"a": pd.Timestamp(0)}, "'a' is Timestamp"),
        (ROWS.assign(a=pd.Timestamp(0)), "'a' is datetime64"),
        (ROW | {"a": 1j}, "'a' is complex"),
        ({"a": [1, 2], "b": [1, 2], "city": ["Cork", "Faro"]}, "A dict is one row, but 'a'"),
        (ROW | {"city": {"name": "Cork"}}, "'city'.* single values"),
        ([ROW, ROW | {"city": 2}], "knows 'city' as text, but was given 2"),
        (ROWS.assign(city=2.0), "knows 'city' as text, but was given 2.0"),
        (ROWS.assign(city=2).astype({"city": "category"}), "as text, but was given 2"),
        (ROW | {"city": b"Cork"}, "as text, but was given b'Cork'"),
        (ROW | {"city": pd.Timestamp(0)}, "as text, but was given Timestamp"),
        (ROWS.assign(a=pd.NaT), "'a' is datetime64"),
        (ROW | {"a": float("inf")}, "'a' must be finite"),
        (ROW | {"a": 10**400}, "'a' must hold numbers"),
        (pd.concat([ROWS, ROWS[["a"]]], axis=1), "More than one column is named 'a'"),
        (pa.table(ROWS.assign(city=pd.cut(ROWS["b"], 2))), "cannot take these from Arrow"),
        (np.zeros((1, 3)), "was given a numpy.ndarray"),
        ([[0.5, -1, "Cork"]], "a list of other things"),
        (spread(ROWS), "with the task `predict`"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_rows_are_refused_by_name(model, rows, message):
    with pytest.raises(HeteroError, match=message):
        model.predict(rows)


def test_threads_that_share_a_new_model_get_their_own_scores(model):
    shared, rows = pickle.loads(pickle.dumps(model)), dicts(ROWS)
    jobs = [(row, output) for row in rows for output in (None, "contributions")]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda job: shared.predict(job[0], output=job[1]), jobs))
    for (row, output), result in zip(jobs, results, strict=True):
        pd.testing.assert_frame_equal(result, model.predict(row, output=output), check_exact=True)


def plain(folder):
    return xgboost.Booster(model_file=folder / "model.ubj")


@pytest.mark.parametrize("levels", [["z", "b", "a b", "", "A", "bb"], [7, -1, 2**40, 0, 3, 5]])
def test_plain_xgboost_scores_one_row_of_pandas_categories(levels, tmp_path):
    model = trained_on_codes(levels)
    model.booster.set_attr(best_iteration="2")
    model.save(tmp_path)
    for level in levels:
        row = pd.DataFrame([ROW | {"city": level}]).astype({"city": "category"})
        assert plain(tmp_path).inplace_predict(row).tolist() == scores(model, row)


def test_the_booster_takes_a_frame_of_codes_before_and_after_saving(model, tmp_path):
    model.save(tmp_path)
    codes = pd.DataFrame([ROW | {"city": float(CITIES.index("Cork"))}])
    for each in (model, Model.load(tmp_path), Model.load(tmp_path / "model.ubj")):
        assert each.booster.inplace_predict(codes).tolist() == scores(model, ROW)


def test_plain_xgboost_finds_non_ascii_categories(model, tmp_path):
    model.save(tmp_path)
    for city in CITIES:
        row = pd.DataFrame([ROW | {"city": city}]).astype({"city": "category"})
        table = pa.table({"a": [0.5], "b": [-1], "city": pa.array([city]).dictionary_encode()})
        assert plain(tmp_path).inplace_predict(table).tolist() == scores(model, row)
        # Earlier versions cut such text short as they take it from pandas.
        if city.isascii() or xgboost.__version__ >= "3.4":
            assert plain(tmp_path).inplace_predict(row).tolist() == scores(model, row)


@pytest.mark.parametrize("levels", [CITIES, [0.5, 1.5, 2.5], [False, True], [1, "x"], [2**63], []])
def test_any_categories_are_stored_whole_and_codes_still_score(levels, tmp_path):
    trained_on_codes(levels).save(tmp_path)
    stored = json.loads(plain(tmp_path).save_raw("json"))["learner"]["gradient_booster"]
    text = bytes(np.array(stored["model"]["cats"]["enc"][2]["values"], "int8")).decode()
    assert text == "".join(map(str, levels))
    for source in (tmp_path, tmp_path / "model.ubj"):
        assert Model.load(source).categories == {"city": levels}
        for code, level in enumerate(levels):
            expected = plain(tmp_path).inplace_predict(np.array([[0.5, -1, code]])).tolist()
            assert scores(Model.load(source), ROW | {"city": level}) == expected


@pytest.mark.parametrize("params", [{}, {"booster": "dart"}, {"num_parallel_tree": 2}])
def test_a_saved_model_from_elsewhere_ends_at_its_best_round(params, tmp_path):
    frame = TRAIN[["a", "grade"]].astype({"grade": "int32"}).astype({"grade": "category"})
    booster = xgboost.train(params, xgboost.DMatrix(frame, TRAIN["b"], enable_categorical=True), 6)
    booster.set_attr(best_iteration="2")
    (model := Model(booster)).save(tmp_path / "first")
    Model.load(tmp_path / "first").save(tmp_path)
    row = (
        frame[frame["grade"] == 3].head(1).astype({"grade": "int32"}).astype({"grade": "category"})
    )
    expected = booster.inplace_predict(row, iteration_range=(0, 3)).tolist()
    assert plain(tmp_path).inplace_predict(row).tolist() == expected
    assert scores(Model.load(tmp_path), row) == expected
    assert (plain(tmp_path).num_boosted_rounds(), plain(tmp_path).best_iteration) == (3, 2)
    assert json.loads((tmp_path / "manifest.json").read_text())["rounds"] == 6
    assert pickle.loads(pickle.dumps(model)).booster.num_boosted_rounds() == 6


@pytest.mark.parametrize("missing", [-999, 0, 0.1, np.inf, "-999"])
def test_a_model_from_elsewhere_takes_its_missing_value(missing):
    frame = TRAIN[["a", "b"]].fillna(float(missing))
    booster = xgboost.train({}, xgboost.DMatrix(frame, TRAIN["value"], missing=float(missing)), 5)
    expected = booster.inplace_predict(frame, missing=float(missing)).tolist()
    assert scores(Model(booster), frame, missing=missing) == expected
    lazy = predict.fn(booster, spread(frame), missing=missing)
    assert lazy.compute(scheduler="sync")["prediction"].tolist() == expected
    labelled = spread(frame.assign(y=TRAIN["value"].to_numpy()))
    measured = evaluate.fn(booster, labelled, label="y", metrics=["mae"], missing=missing)
    assert measured["mae"] == pytest.approx(abs(TRAIN["value"] - expected).mean())


@pytest.mark.parametrize("missing", [0, -999])
def test_for_a_model_from_elsewhere_the_missing_value_is_a_code_as_in_xgboost(missing):
    frame = TRAIN[["grade"]].replace(3, -999).astype("category")
    rows = xgboost.DMatrix(frame, TRAIN["value"], missing=missing, enable_categorical=True)
    booster = xgboost.train({}, rows, 3)
    assert scores(Model(booster), frame, missing=missing) == booster.predict(rows).tolist()


def test_a_model_keeps_its_missing_value_in_a_format_that_older_releases_refuse(model, tmp_path):
    trained_on_codes(CITIES, missing=-999.0).save(tmp_path)
    assert json.loads((tmp_path / "manifest.json").read_text())["format_version"] == 2
    for source in (tmp_path, tmp_path / "model.ubj"):
        loaded = Model.load(source)
        assert scores(loaded, ROW | {"a": Decimal(-999)}) == scores(model, ROW | {"a": None})
        assert scores(loaded, ROW | {"city": -999}) == scores(model, ROW | {"city": None})
    assert scores(model, ROW | {"a": -999}) != scores(model, ROW | {"a": None})
    with pytest.raises(HeteroError, match="trained with missing=-999"):
        loaded.predict(ROW, missing=-1)
    with pytest.raises(HeteroError, match="one number or one text"):
        model.predict(ROW, missing=[-1, -999])
