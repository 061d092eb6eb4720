"""Nightly retraining on a window of days, its quality gate, and the flows' model options."""

import json
from datetime import date

import deltalake
import numpy as np
import pandas as pd
import pytest
import xgboost
from prefect import flow
from sklearn.metrics import f1_score

from prefect_hetero import HeteroError, Model
from prefect_hetero._compat.provenance import bookkeeping_columns, provenance_of
from prefect_hetero.flows import predict_flow, retrain_flow, train_flow
from prefect_hetero.flows.days import Window
from prefect_hetero.flows.window_reading import read_window
from tasks.preparing import prepare
from tests.witness import complete_log


def rows_of(day):
    """Return one day's rows. Each day has its own number of them, so a count names the days."""
    random = np.random.default_rng(day)
    x = random.normal(size=200 + 2**day)
    churned = x + random.normal(scale=0.5, size=len(x)) > 0.5
    return pd.DataFrame({"x": x, "y": np.where(churned, "churned", "stayed")})


def write_day(root, day, rows):
    (folder := root / f"day=2026-03-{day:02}").mkdir(parents=True)
    rows.to_parquet(folder / "rows.parquet")
    (folder / "_SUCCESS").touch()


def labelled_only(frame, training):
    return frame[frame.y != "unknown"] if training else frame


def always_labelled(frame):
    return frame[frame.y != "unknown"]


@pytest.fixture
def in_flow(cluster):
    return lambda body: flow(body, name="window", task_runner=cluster.runner())()


def test_a_window_trains_validates_and_is_gated(cluster, tmp_path):
    for day in range(1, 6):
        rows = rows_of(day)
        write_day(tmp_path, day, rows.assign(plan="gold") if day >= 4 else rows)
    out = tmp_path / "out"

    def retrain(day, **options):
        defaults = {"window_days": 3, "valid_days": 1, "compare": "f1", "positive": "churned"}
        defaults |= {"rounds": 5, "cluster": cluster.block(), "date": date(2026, 3, day)}
        return retrain_flow(f"{tmp_path}/day={{date}}", "y", str(out), **defaults | options)

    def stored(day):
        newest = max(
            out.glob(f"runs/2026-03-0{day}-*/report.json"), key=lambda f: f.stat().st_mtime
        )
        return json.loads(newest.read_text())

    with pytest.raises(HeteroError, match=r"`floor` asks for at least 0\.99.*`latest` stays"):
        retrain(3, floor=0.99)
    assert not (out / "latest").exists()
    assert "at least 0.99" in stored(3)["gate"]["reason"]
    (page,) = out.glob("runs/2026-03-03-*/report.html")
    assert "Failed. The new model&#x27;s f1 is" in page.read_text()

    step = f"{__name__}:labelled_only"
    report = retrain(4, floor=0.5, early_stopping_rounds=2, success_wait_seconds=0, prepare=step)
    model, held_out = Model.load(out / "latest"), rows_of(4)
    assert (report["is_latest"], report["comparison"]) == (True, None)
    assert report["rows"] == len(rows_of(2)) + len(rows_of(3))
    assert [one["path"][-2:] for one in report["sources"]] == ["02", "03"]
    assert (model.features, model.classes) == (["x", "plan"], ["stayed", "churned"])
    scores = model.booster.inplace_predict(
        np.c_[held_out.x, np.full(len(held_out), np.nan)],
        iteration_range=(0, report["best_iteration"] + 1),
    )
    expected = f1_score(held_out.y == "churned", scores > 0.5)
    assert report["gate"]["score"] == pytest.approx(expected)
    log = complete_log(report["run"]["id"])
    assert "Training on 2026-03-02 to 2026-03-03, and validating on 2026-03-04" in log

    before = (out / "latest").read_bytes()
    with pytest.raises(HeteroError, match="positive class is 'churned', but the new model's is"):
        retrain(5, positive="stayed")
    with pytest.raises(HeteroError, match="current model was trained on 2026-03-03, which"):
        retrain(5, window_days=4, valid_days=3, compare="logloss", params={"eta": 0.001})
    assert not stored(5)["comparison"]["passed"]
    with pytest.raises(HeteroError, match=r"no _SUCCESS in \S+03-06, \S+03-07 after"):
        retrain(7, success_wait_seconds=0)
    assert (out / "latest").read_bytes() == before


def test_a_metric_that_cannot_fit_fails_before_training_and_ndcg_fits_a_ranker(cluster, tmp_path):
    rows = rows_of(1).assign(y=lambda rows: rows.x.abs().round(), query=np.arange(202) // 10)
    rows.to_parquet(data := str(tmp_path / "rows.parquet"))
    job, options = (data, "y", str(tmp_path), data), {"group": "query", "cluster": cluster.block()}
    for metric in ("logloss", "aucpr"):
        with pytest.raises(HeteroError, match=f"`compare` does not fit the model.*{metric}"):
            retrain_flow(*job, compare=metric, rounds=10**6, **options)
    report = retrain_flow(*job, compare="ndcg@3", floor=0.5, rounds=3, **options)
    assert (report["parameters"]["objective"], report["features"]) == ("rank:ndcg", 1)
    assert report["gate"]["score"] > 0.5


def test_the_days_files_share_a_schema_and_every_missing_day_is_named(in_flow, tmp_path):
    files = {1: "zip\n01234\n", 2: "zip\n12345\n", 4: "zip\n", 5: "", 6: "zip\n1\n", 10: "zip\n2\n"}
    for day, text in files.items():
        (tmp_path / f"{day}.csv").write_text(text)

    def read(last, days, name="{date:%-d}.csv"):
        window = Window.ending(date(2026, 3, last), days, 1)
        return read_window.submit([f"{tmp_path}/{name}"], window, header=True).result()

    def body():
        assert [frame.compute().zip.tolist() for frame in read(2, 2)] == [["01234"], ["12345"]]
        missing = "no data for 2026-03-03, 2026-03-04, 2026-03-05, 2026-03-07: "
        with pytest.raises(HeteroError, match=missing):
            read(7, 7)
        with pytest.raises(HeteroError, match="no data for 2026-03-03, 2026-03-04, 2026-03-05: "):
            read(5, 3)
        with pytest.raises(HeteroError, match=r"2\.csv would be both trained and validated on"):
            read(2, 2, "[{date:%-d}2].csv")

    in_flow(body)


def test_a_column_of_any_date_type_selects_a_tables_days(in_flow, tmp_path):
    local = pd.date_range("2026-03-01", "2026-03-04 23:00", freq="h", unit="us")
    rows = pd.DataFrame({"n": range(len(local)), "naive": local, "day": local.date})
    rows["text"] = local.strftime("%Y-%m-%dT%H:%M")
    rows["zoned"] = local.tz_localize("Asia/Tokyo").tz_convert("UTC")
    deltalake.write_deltalake(table := str(tmp_path / "table"), rows, partition_by=["day"])
    deltalake.write_deltalake(table, rows, mode="append")

    def read(column, last=3, **options):
        window = Window.ending(date(2026, 3, last), 3, 1, column, "Asia/Tokyo")
        return read_window.submit([table], window, **options).result()

    def body():
        for column in ("day", "naive", "text", "zoned"):
            training, validation = read(column, version=0, filters=[("n", ">", 0)])
            assert sorted(training.n.compute()) == list(range(1, 48))
            assert sorted(validation.n.compute()) == list(range(48, 72))
            assert column in bookkeeping_columns(training)
            assert provenance_of(training).origins[0].version == 0
        with pytest.raises(HeteroError, match="no data for 2026-03-05, 2026-03-06: "):
            read("day", last=6)
        with pytest.raises(HeteroError, match="'n' holds int64"):
            read("n")

    in_flow(body)


def test_the_flows_pass_on_the_options_of_a_model_and_its_predictions(cluster, tmp_path):
    rows = rows_of(1).assign(y=lambda rows: rows.y == "stayed", note="=1+1")
    rows.loc[::3, "x"] = 0
    rows.to_parquet(data := str(tmp_path / "rows.parquet"))
    rows.drop(columns="y").to_parquet(new := str(tmp_path / "new.parquet"))
    model, shared = str(tmp_path / "model"), {"cluster": cluster.block()}
    options = {"positive": False, "missing": 0, "exclude": ["note"], "rounds": 3}
    train_flow(data, "y", model, valid=data, **options, **shared)
    loaded, out = Model.load(model), str(tmp_path / "scores.csv")
    assert loaded.classes == [True, False]
    margins = loaded.booster.inplace_predict(rows[["x"]], missing=0, predict_type="margin")

    with pytest.raises(HeteroError, match=r"needs? the label 'y'.*Give it a parameter `training`"):
        predict_flow(model, new, out, prepare=f"{__name__}:always_labelled", **shared)
    shared |= {"output": "margin", "overwrite": True}
    step = f"{__name__}:labelled_only"
    predict_flow(model, new, out, ["note"], prepare=step, escape_formulas=True, **shared)
    scored = pd.read_csv(out)
    assert set(scored.note) == {"'=1+1"}
    assert list(scored.prediction) == pytest.approx(list(margins), abs=1e-6)

    plain = xgboost.train({}, xgboost.DMatrix(rows[["x"]], rows.y, missing=0), 3)
    plain.save_model(elsewhere := str(tmp_path / "plain.ubj"))
    predict_flow(elsewhere, new, out, missing=0, **shared)
    expected = plain.inplace_predict(rows[["x"]], missing=0)
    assert list(pd.read_csv(out).prediction) == pytest.approx(list(expected), abs=1e-6)


def test_the_shipped_step_needs_the_label_only_in_training():
    rows = pd.DataFrame({"x0": 1.0, "x1": 2.0, "ok": [True, True, False], "label": [1, None, 0]})
    assert len(prepare.fn(rows)) == 1
    assert len(prepare.fn(rows.drop(columns="label"), training=False)) == 2
