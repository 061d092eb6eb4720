"""Forests, KMeans and neighbours on two GPU-pool workers, beside plain scikit-learn."""

import json
import pickle
import shutil

import numpy as np
import pandas as pd
import pytest
import treelite
from prefect import flow
from sklearn import cluster as clustering
from sklearn import ensemble, neighbors

from prefect_hetero import (
    HeteroError,
    Model,
    evaluate,
    find_neighbors,
    make_dmatrix,
    predict,
    train_forest,
    train_kmeans,
)
from prefect_hetero.models.model import internals_of
from tests.models.cases import CITIES, NUMBERS, TRAIN, VALID, spread
from tests.models.running import on_gpu_pool
from tests.support import wait_until
from tests.witness import pools_of, steps_run

pytestmark = pytest.mark.timeout(400)

FEATURES = [*NUMBERS, "city"]
PARAMS = {"n_estimators": 15, "max_depth": 8, "max_features": 2}
PLACES = ["north", "east"]


def places(count, seed):
    """Three spots in one city, a few hundred metres apart and far from zero."""
    random = np.random.default_rng(seed)
    spot = np.sort(random.integers(3, size=count))
    points = [40.75, -73.97] + 0.004 * (np.eye(3, 2)[spot] + 0.05 * random.normal(size=(count, 2)))
    frame = pd.DataFrame(points.astype("float32"), columns=PLACES)
    frame = frame.assign(spot=spot, name=[f"place {n}" for n in range(count)])
    return frame.set_axis(random.permutation(count) // 2)


KNOWN, ASKED = places(600, seed=0), places(90, seed=1)


def forest(label, frame=TRAIN, **options):
    options = {"features": FEATURES, "params": PARAMS, **options}
    return train_forest.fn(spread(frame), label=label, **options)


def scored(model, frame=VALID, **options):
    return predict.fn(model, spread(frame), **options).compute()


def with_scores(label, frame=TRAIN, valid=VALID, output=None, **options):
    model = forest(label, frame, **options)
    return model, scored(model, valid, output=output), evaluate.fn(model, spread(valid))


def clusters():
    model = train_kmeans.fn(spread(KNOWN), clusters=3, features=PLACES)
    lazy = predict.fn(model, spread(ASKED))
    return model, lazy.compute(), lazy.dtypes


def nearest():
    # The first partition of each is emptied by the filter.
    known, asked = (spread(frame, 5).query("spot > 0") for frame in (KNOWN, ASKED))
    return find_neighbors.fn(known, asked, k=3, features=PLACES, id="name", keep="spot").compute()


def spaced(frame):
    return frame.assign(grade=frame["grade"] * 10 + 5)


JOBS = {
    "regressor": lambda: with_scores("value"),
    "text": lambda: with_scores("band", output="probability"),
    "binary": lambda: with_scores("yes"),
    "spaced": lambda: with_scores("grade", spaced(TRAIN), spaced(VALID), kind="classifier"),
    "again": lambda: forest("value"),
    "one worker": lambda: train_forest.fn(
        make_dmatrix.fn(spread(TRAIN), label="value", features=FEATURES), params=PARAMS, workers=1
    ),
    "weights": lambda: train_forest.fn(
        make_dmatrix.fn(spread(TRAIN), label="value", features=NUMBERS, weight="weight")
    ),
    "clusters": clusters,
    "nearest": nearest,
    "own": lambda: find_neighbors.fn(spread(KNOWN), k=2, exclude=["name", "spot"]).compute(),
    "no queries": lambda: find_neighbors.fn(KNOWN[PLACES], ASKED[:0], k=1).compute(),
    "no label": lambda: train_forest.fn(TRAIN),
    "gaps": lambda: train_kmeans.fn(TRAIN, features=NUMBERS),
    "words": lambda: train_kmeans.fn(KNOWN),
    "few rows": lambda: train_kmeans.fn(KNOWN[PLACES][:2], clusters=3),
    "few neighbours": lambda: find_neighbors.fn(KNOWN[PLACES][:2], k=3),
    "other columns": lambda: find_neighbors.fn(KNOWN[PLACES], ASKED[["north"]]),
}


@pytest.fixture(scope="module")
def results(cluster):
    return on_gpu_pool(cluster, JOBS)


def encoded(frame):
    codes = frame["city"].map({city: code for code, city in enumerate(sorted(CITIES))})
    return frame[NUMBERS].assign(city=codes).to_numpy("float32")


def plain_forest(kind, label):
    return kind(random_state=0, **PARAMS).fit(encoded(TRAIN), TRAIN[label])


def test_a_regressor_is_as_good_as_one_process_and_plain_treelite_agrees(results, tmp_path):
    model, predicted, metrics = results["regressor"]
    plain = plain_forest(ensemble.RandomForestRegressor, "value").predict(encoded(VALID))
    assert metrics["rmse"] == pytest.approx(np.std(plain - VALID["value"]), rel=0.08)
    assert predicted.index.equals(VALID.index)

    model.save(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"model.tl", "manifest.json"}
    assert json.loads((tmp_path / "manifest.json").read_text())["device"] == "cpu"
    opened = treelite.Model.deserialize(tmp_path / "model.tl")
    assert opened.num_tree == 15
    own = treelite.gtil.predict(opened, encoded(VALID)).ravel()
    np.testing.assert_allclose(predicted["prediction"], own, rtol=1e-6)
    for copy in (Model.load(tmp_path), pickle.loads(pickle.dumps(model))):
        assert scored(copy).equals(predicted)


def test_missing_and_unseen_values_go_where_missing_ones_went_in_training(results):
    model = results["regressor"][0]
    gaps = scored(model, VALID.assign(a=np.nan, city="Nowhere"))
    assert gaps.equals(scored(model, VALID.assign(a=np.finfo("float32").min, city=None)))
    assert not gaps.equals(scored(model, VALID.assign(a=0.0, city=None)))


@pytest.mark.parametrize(
    ("name", "label"), [("text", "band"), ("binary", "yes"), ("spaced", "grade")]
)
def test_a_classifier_is_as_good_as_one_process(results, name, label):
    plain = plain_forest(ensemble.RandomForestClassifier, label)
    expected = plain.score(encoded(VALID), VALID[label])
    assert results[name][2]["accuracy"] == pytest.approx(expected, abs=0.05)


def test_classes_come_back_as_they_were_given(results):
    model, predicted, _ = results["text"]
    assert model.classes == ["high", "low", "mid"]
    chances = predicted.drop(columns="prediction")
    np.testing.assert_allclose(chances.sum(axis=1), 1, rtol=1e-5)
    assert list("probability_" + predicted["prediction"]) == list(chances.idxmax(axis=1))
    assert set(results["spaced"][1]["prediction"]) == {5, 15, 25, 35, 45}
    assert results["binary"][2]["auc"] > 0.85


def test_a_forest_is_repeatable_and_takes_a_matrix(results):
    first, again, alone = results["regressor"][0], results["again"], results["one worker"]
    assert first.estimator.serialize_bytes() == again.estimator.serialize_bytes()
    assert (alone.estimator.num_tree, internals_of(alone).metadata.rows) == (15, len(TRAIN))


def test_clusters_are_those_of_one_process(results, tmp_path):
    model, predicted, dtypes = results["clusters"]
    plain = clustering.KMeans(3, random_state=0).fit(KNOWN[PLACES].astype("float64"))
    centres = [sorted(each.tolist()) for each in (model.estimator, plain.cluster_centers_)]
    np.testing.assert_allclose(*centres, atol=1e-7, rtol=0)
    assert model.history["train"]["inertia"] == [pytest.approx(plain.inertia_, rel=1e-4)]
    pairs = set(zip(predicted["prediction"], ASKED["spot"], strict=True))
    assert len(pairs) == predicted["prediction"].nunique() == 3
    assert predicted.dtypes.equals(dtypes)

    model.save(tmp_path / "model")
    assert scored(Model.load(tmp_path / "model"), ASKED).equals(predicted)
    with pytest.raises(HeteroError, match="needs a value for each feature"):
        scored(model, ASKED.assign(east=np.nan))
    with pytest.raises(HeteroError, match="clusters have none"):
        evaluate.fn(model, ASKED, label="spot")
    results["regressor"][0].save(tmp_path / "forest")
    shutil.copy(tmp_path / "model/centres.json", tmp_path / "forest/model.tl")
    with pytest.raises(HeteroError, match="damaged or was replaced"):
        Model.load(tmp_path / "forest")


def test_neighbours_are_those_of_one_process_row_for_row(results):
    known, asked, found = KNOWN.query("spot > 0"), ASKED.query("spot > 0"), results["nearest"]
    plain = neighbors.NearestNeighbors(n_neighbors=3).fit(known[PLACES])
    distances, _ = plain.kneighbors(asked[PLACES])
    assert found.index.equals(asked.index)
    assert list(found["spot"]) == list(asked["spot"])
    np.testing.assert_allclose(found.filter(like="distance"), distances, rtol=1e-5)
    for at in range(3):
        named = known.set_index("name").loc[found[f"neighbor_{at}"], PLACES].to_numpy()
        apart = np.linalg.norm(named - asked[PLACES].to_numpy(), axis=1)
        np.testing.assert_allclose(apart, distances[:, at], rtol=1e-5)

    own = results["own"]
    assert (own["distance_0"] == 0).all()
    assert (KNOWN[PLACES].to_numpy()[own["neighbor_0"]] == KNOWN[PLACES].to_numpy()).all()
    assert list(results["no queries"]) == ["neighbor_0", "distance_0"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("weights", "takes no `weight`"),
        ("no label", "Give it as `label`"),
        ("gaps", "'a' is missing in"),
        ("words", "'name' is text"),
        ("few rows", "3 clusters need as many rows, but the data has 2"),
        ("few neighbours", "k is 3, but there are only 2"),
        ("other columns", "no feature column 'east'"),
    ],
)
def test_unfit_data_is_refused(results, name, message):
    with pytest.raises(HeteroError, match=message):
        results[name]


def test_the_cpu_fallback_warns_once(results):
    for name in ("train_forest", "train_kmeans", "find_neighbors"):
        assert results.log().count(f"{name} falls back from cuML to scikit-learn") == 1


def test_as_tasks_they_pack_on_cpu_workers_and_compute_on_gpu_workers(cluster):
    @flow(task_runner=cluster.runner())
    def estimators():
        rows = spread(KNOWN[[*PLACES, "spot"]])
        near = find_neighbors.submit(rows, k=2, keep=["spot"])
        model = train_forest.submit(near, label="spot", params={"n_estimators": 4})
        centres = train_kmeans.submit(rows, clusters=2)
        return evaluate.submit(model, near).result(), centres.result()

    with steps_run(cluster) as steps:
        metrics, centres = estimators()
    assert metrics["accuracy"] > 0.95
    assert centres.estimator.shape == (2, 3)
    assert pools_of(steps, "frame_statistics") == {"cpu"}
    for step in ("grow-", "search-"):
        assert {worker for name, worker in steps if step in name} == {"gpu-0", "gpu-1"}
    assert pools_of(steps, "cluster-") == {"gpu"}


def test_a_lost_worker_is_named_and_the_other_is_free_again(start_cluster):
    cluster = start_cluster(cpu=1, gpu=2)

    def running(word):
        names = cluster.workers()
        found = cluster.client.processing().items()
        return {names[at] for at, keys in found if any(str(key).startswith(word) for key in keys)}

    @flow(task_runner=cluster.runner())
    def interrupted():
        options = {"label": "value", "features": NUMBERS}
        endless = train_forest.submit(spread(TRAIN), params={"n_estimators": 20_000}, **options)
        wait_until(lambda: len(running("grow")) == 2, "both workers to grow trees")
        (victim,) = running("grow") - running("train_forest")
        cluster.kill(victim)
        with pytest.raises(HeteroError, match=f"{victim} was lost during train_forest"):
            endless.result()
        return train_forest.submit(spread(TRAIN), params={"n_estimators": 2}, **options).result()

    assert interrupted().estimator.num_tree == 2
