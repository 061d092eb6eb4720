"""The worked flows, with their deployments' parameters and on the real samples."""

import ssl
from functools import partial
from importlib import import_module

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import trustme
import xgboost
import yaml
from prefect.logging import disable_run_logger
from prefect_aws import MinIOCredentials

from flows.higgs import higgs
from flows.scoring import batch_scoring
from flows.taxi import taxi_fares
from prefect_hetero import Model, read_data
from prefect_hetero.models.model import internals_of
from tasks import made_up, taxi
from tasks.higgs import name_columns
from tests.storage.servers import S3, Quiet, web_server
from tests.support import REPOSITORY, sample
from tests.witness import pools_of, steps_run


def deployed(name):
    """Return a deployment's flow and parameters."""
    project = yaml.safe_load((REPOSITORY / "deployments/prefect.yaml").read_text())
    (found,) = [each for each in project["deployments"] if each["name"] == name]
    path, function = found["entrypoint"].split(".py:")
    return getattr(import_module(path.replace("/", ".")), function), found["parameters"]


def prepared(path):
    with disable_run_logger():
        trips = taxi.normalise.fn(read_data.fn(path, add_filename=True))
        dropped = taxi.count_impossible.fn(trips)
    return dropped, taxi.add_features.fn(taxi.drop_impossible.fn(trips)).compute()


def test_each_deployment_names_a_flow_and_gives_its_required_parameters():
    for name in ("years", "shards", "partitioned", "release", "scaling"):
        flow, parameters = deployed(name)
        assert flow.validate_parameters(parameters).items() >= parameters.items()
        assert set(flow.parameters.required) <= set(parameters) <= set(flow.parameters.properties)


def test_taxi_years_get_the_same_columns_and_features(tmp_path):
    header = "Trip_Pickup_DateTime,Trip_Dropoff_DateTime,Passenger_Count,Trip_Distance,Start_Lon,"
    (tmp_path / "2009.csv").write_text(
        f"{header}Start_Lat,Rate_Code,End_Lon,End_Lat,Fare_Amt,vendor\n"
        "2009-01-03 23:59:30,2009-01-04 00:10:00,2,,-73.98,40.76,,-73.98,41.76,8.5,VTS\n"
        "2009-01-05 08:00:00,,1,1.5,-73.985,40.759,,-73.985,40.759,4,VTS\n"
        "2009-01-05 08:00:00,2009-01-05 08:01:00,0,1,0,0,,0,0,-3,VTS\n"
        "2009-01-05 08:00:00,2009-01-05 08:01:00,,1,-74,41,,-74,41,9,VTS\n"
        "2009-01-05 08:00:00,2009-01-05 08:01:00,1,1,-74,41,,-74,,9,VTS\n"
    )
    made_up.trips(2015, 100).assign(vendor=2).to_csv(tmp_path / "2015.csv", index=False)
    dropped, trips = prepared(tmp_path)

    assert dropped == {"fare": 1, "passenger count": 1, "coordinates": 3}
    assert list(trips["year"]) == [2009] * 2 + [2015] * 98
    assert set(map(str, trips.dtypes)) == {"int32", "float32"}
    assert not trips.isna().any(axis=None)
    expected = {
        "trip_distance": [-1, 1.5],
        "rate_code": [-1, -1],
        "hour": [23, 8],
        "day": [3, 5],
        "month": [1, 1],
        "weekday": [5, 0],
        "weekend": [1, 0],
        "trip_seconds": [630, -1],
        "pickup_latitude_cell": [40.76, 40.75],
        "pickup_longitude_cell": [-73.98, -73.99],
        "haversine_km": [111.195, 0],
    }
    for name, values in expected.items():
        assert list(trips[name][:2]) == pytest.approx(values, abs=1e-3), name
    assert taxi.haversine_km(51.5074, -0.1278, 40.7128, -74.006) == pytest.approx(5570, abs=1)


def test_the_error_names_the_file_that_has_no_coordinates(tmp_path):
    made_up.trips(2015, 9).to_csv(tmp_path / "2015.csv", index=False)
    zones = made_up.trips(2017, 9).drop(columns=taxi.COORDINATES).assign(PULocationID=7)
    zones.to_csv(tmp_path / "2017.csv", index=False)
    with pytest.raises(ValueError, match=r"^\S*2017.csv has no pickup and dropoff coordinates"):
        prepared(tmp_path)
    with pytest.raises(ValueError, match="These files have no pickup and dropoff coordinates"):
        prepared(tmp_path / "2017.csv")


def test_real_taxi_years_over_https_train_a_forest_that_beats_the_mean(cluster, tmp_path):
    folder, authority = sample("taxi"), trustme.CA()
    authority.issue_cert("127.0.0.1").configure_cert(tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))

    def trust(certificate):
        context = import_module("aiohttp.connector")._SSL_CONTEXT_VERIFIED
        context.load_verify_locations(cadata=certificate)

    cluster.client.run(trust, authority.cert_pem.bytes().decode())
    with web_server(partial(Quiet, directory=folder), tls) as site, steps_run(cluster) as steps:
        years = [f"{site}/yellow_{year}.csv" for year in (2013, 2014, 2015)]
        result = taxi_fares(years, trees=20, out=str(tmp_path), cluster=cluster.block())

    assert result["rmse"] < result["rmse_of_mean"] / 2
    assert result["dropped"]["coordinates"] > 0
    model = Model.load(tmp_path)
    assert internals_of(model).metadata.rows == round(
        0.8 * (997 + 19 + 999 - sum(result["dropped"].values()))
    )
    assert model.estimator.num_tree == 20
    assert (pools_of(steps, "unify"), pools_of(steps, "grow-")) == ({"cpu"}, {"gpu"})


def test_made_up_taxi_years_train_xgboost_with_the_tasks_on_the_gpu_pool(cluster, tmp_path):
    made_up.write_made_up(tmp_path, rows=500)
    flow, parameters = deployed("years")
    own = {"data": str(tmp_path / "taxi"), "out": None, "cluster": cluster.block()}
    with steps_run(cluster) as steps:
        result = flow(**parameters | own, trees=15, backend="cudf")
    assert result["dropped"] == {"fare": 0, "passenger count": 0, "coordinates": 20}
    assert result["rmse"] < result["rmse_of_mean"] / 2
    assert pools_of(steps, "unify", "with_features") == {"gpu"}


def test_higgs_trains_on_shards_that_only_the_workers_see(cluster, tmp_path):
    lines = sample("higgs/binary.train").read_text().replace("\t", ",").splitlines(keepends=True)
    (shards := cluster.folder / "higgs/train").mkdir(parents=True)
    for number in range(3):
        (shards / f"{number}.csv").write_text("".join(lines[number::3]))
    valid = pd.read_csv(sample("higgs/binary.test"), sep="\t", header=None)
    valid.add_prefix("column_").to_parquet(shards.parent / "valid.parquet")

    model = higgs("higgs/train", "higgs/valid.parquet", str(tmp_path), cluster=cluster.block())
    assert model.history["valid"]["auc"][-1] == pytest.approx(0.8307, abs=0.02)
    saved = Model.load(tmp_path)
    assert (internals_of(saved).metadata.rows, saved.features[-1], saved.history) == (
        7000,
        "m_wwbb",
        model.history,
    )
    assert len(saved.history["train"]["logloss"]) == 100
    assert (tmp_path / "report.html").exists()
    with pytest.raises(ValueError, match="these have 3 columns"):
        name_columns.fn(dd.from_pandas(valid[[0, 1, 2]], 1))


def test_a_model_from_a_bucket_scores_parquet_into_partitions(cluster, tmp_path):
    made_up.write_made_up(tmp_path, rows=300)
    known, new = made_up.events(300, seed=0), pd.read_parquet(tmp_path / "higgs/new")
    features = known.columns[1:]
    booster = xgboost.train({}, xgboost.DMatrix(known[features], known["signal"]), 5)
    with S3() as s3:
        keys = MinIOCredentials(
            minio_root_user=s3.owner["key"],
            minio_root_password=s3.owner["secret"],
            aws_client_parameters={"endpoint_url": s3.url},
        )
        Model(booster).save("s3://lake/model", keys)
        own = {"model": "s3://lake/model", "data": str(tmp_path / "higgs/new"), "storage": keys}
        own |= {"out": str(out := tmp_path / "scores"), "cluster": cluster.block()}
        batch_scoring(**deployed("partitioned")[1] | own, on_gpus=True)

    assert {path.name for path in out.glob("run=*")} == {"run=0", "run=1", "run=2"}
    scored = pd.read_parquet(out).sort_values("event")
    assert list(scored["run"].astype(int)) == list(new["run"])
    np.testing.assert_allclose(scored["prediction"], booster.inplace_predict(new[features]))
