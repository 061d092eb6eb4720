"""The HTML of a model and of the placement report."""

from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest
import treelite
import xgboost
from hypothesis import given
from hypothesis import strategies as st
from sklearn.ensemble import RandomForestClassifier

from prefect_hetero import Model
from prefect_hetero.models.forest import ForestEngine
from prefect_hetero.models.kmeans import KMeansEngine
from prefect_hetero.models.metadata import ModelMetadata
from prefect_hetero.report.placement import PlacementReport, TaskRow, WorkerRow

ROWS = np.random.default_rng(0).normal(size=(60, 3))
LABELS = (ROWS[:, 2] > 0).astype(int)
NAMED = ModelMetadata(["a", "b", "c"])
ROW = TaskRow("train", ["gpu"], "gpu-0", "gpu", 0, 1.5, 0, 2, ["gpu-0"], 1, 1, 0, 0, 0, 0)


class Page(HTMLParser):
    def __init__(self, value):
        super().__init__()
        self.tags, self.cells = [], []
        self.feed(value._repr_html_())

    def handle_starttag(self, tag, attributes):
        # A dollar sign has an element of its own.
        if tag != "span":
            self.tags.append((tag, attributes))
            self.cells.append("")

    def handle_data(self, data):
        self.cells[-1] += data


def booster(labels=LABELS, rows=ROWS, **params):
    return xgboost.train({"nthread": 1, **params}, xgboost.DMatrix(rows, labels), 2)


def forest():
    fitted = RandomForestClassifier(3, random_state=0).fit(ROWS, LABELS)
    return ForestEngine(treelite.sklearn.import_model(fitted))


@pytest.mark.parametrize(
    ("estimator", "title", "shown"),
    [
        (booster, "XGBoost model for regression", "Share of gain"),
        (lambda: booster(booster="gblinear"), "XGBoost model for regression", "Rounds"),
        (lambda: booster(0 * LABELS), "XGBoost model for regression", "Rounds"),
        (
            lambda: booster(objective="multi:softprob", num_class=3),
            "XGBoost model for multiclass classification",
            "0, 1, 2",
        ),
        (forest, "Random forest model for binary classification", "Trees"),
        (lambda: KMeansEngine(ROWS[:4]), "K-means model for clustering", "Clusters"),
    ],
    ids=["trees", "linear", "no-splits", "multiclass", "forest", "kmeans"],
)
def test_every_kind_of_model(estimator, title, shown):
    assert {title, shown, "a", "b", "c"} <= set(Page(Model(estimator(), None, NAMED)).cells)


def test_the_feature_that_matters_comes_first():
    cells = Page(Model(booster(), None, NAMED)).cells
    assert cells[cells.index("c") :][:3] == ["c", "number", "100.0%"]
    assert cells.index("c") < cells.index("a")


def test_metrics_are_those_of_the_best_round():
    (stopped := booster()).set_attr(best_iteration="1", best_score="0.25")
    history = {"train": {"rmse": [0.5, 0.125, float("nan")]}, "valid": {"rmse": [0.5, 0.25, 0.75]}}
    assert {"0.125", "0.25", "Best round"} <= set(Page(Model(stopped, history)).cells)


@pytest.mark.parametrize("kind", ["gbtree", "gblinear"])
def test_a_model_looks_the_same_after_it_is_saved(kind, tmp_path):
    (stopped := booster(ROWS.sum(axis=1), booster=kind)).set_attr(best_iteration="0")
    (model := Model(stopped)).save(tmp_path)
    assert Page(Model.load(tmp_path)).cells == Page(model).cells


def test_a_large_model_has_a_small_page():
    model = Model(booster(rows=np.tile(ROWS[:, :1], 10_000)), {"train": {"rmse": [1.0] * 10**5}})
    model.notes = {str(number): "long " * 10**3 for number in range(1000)}
    assert len(model._repr_html_()) < 25_000
    assert "and 9,988 more" in Page(model).cells


def test_a_long_report_has_a_small_page_with_its_latest_tasks():
    tasks = [replace(ROW, task=f"task {number}") for number in range(1000)]
    report = PlacementReport(tasks, [WorkerRow("gpu-0", "gpu", [])], ["slow"] * 1000)
    assert len(report._repr_html_()) < 50_000
    assert {"task 999", "960 earlier rows left out."} <= set(Page(report).cells)
    assert Page(PlacementReport([], [], [])).cells[-1].startswith("0 tasks")


@given(st.lists(st.sampled_from([*"<>&\"'$/x", "<script>", "&lt;", "</td>"]), min_size=1))
def test_text_stays_text(pieces):
    def pages(text):
        metadata = ModelMetadata([text], text, {text: text}, parameters={text: text})
        model = Model(KMeansEngine([[0]]), {text: {text: [1.0]}}, metadata)
        model.notes = {text: text}
        row = replace(ROW, task=text, tags=[text], worker=text, workers=[])
        return Page(model), Page(PlacementReport([row], [], [text]))

    for page, plain in zip(pages(text := "".join(pieces)[:80]), pages("plain"), strict=True):
        assert page.tags == plain.tags
        assert text in page.cells


def test_a_password_in_a_url_is_not_shown():
    model = Model(booster())
    model.notes["source"] = "https://ada:hunter2@host/data"
    assert "hunter2" not in model._repr_html_()
