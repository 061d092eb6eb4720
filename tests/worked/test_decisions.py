"""Estimator settings, RMM options and sweep results, tested without a cluster."""

import csv
import io
import os
from dataclasses import fields, replace
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError
from scipy import stats

from prefect_hetero import HeteroError, LocalMixedCluster, RMMConfig
from prefect_hetero.cli import main
from prefect_hetero.clusters.gpus import GPUInfo
from prefect_hetero.clusters.local.plan import plan_workers
from prefect_hetero.clusters.rmm import dask_cuda_options
from prefect_hetero.clusters.rmm_setup import reason_to_skip
from prefect_hetero.dataset.partitions import Statistics, even_sizes, repartition_spans
from prefect_hetero.flows import sweep_results
from prefect_hetero.flows.sweep_results import Interval, Sample, appended, paths_for
from prefect_hetero.models.metadata import ModelMetadata
from prefect_hetero.training.cuml import settings

SAMPLE = replace(Sample(*(field.type(1) for field in fields(Sample))), estimator="forest")


@given(st.lists(st.integers(0, 6), min_size=1, max_size=8), st.integers(1, 9))
def test_repartitioning_keeps_the_order_of_the_rows(sizes, count):
    rows, equal = np.arange(sum(sizes)), even_sizes(sum(sizes), count)
    for old, new in [(sizes, equal), (equal, sizes)]:
        blocks = np.split(rows, np.cumsum(old)[:-1])
        made = [
            [x for at, a, b in spans for x in blocks[at][a:b]]
            for spans in repartition_spans(old, new)
        ]
        assert made == [list(block) for block in np.split(rows, np.cumsum(new)[:-1])]


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"n_estimator": 3}, "Did you mean 'n_estimators'"),
        ({"eta": 0.1}, "It has n_estimators, max_depth"),
        ({"n_estimators": True}, "at least 1, not True"),
        ({"max_depth": 0}, "at least 1, or None, not 0"),
        ({"max_features": 1.5}, "a fraction"),
        ({"bootstrap": 0}, "True or False"),
        ({"bootstrap": False, "max_samples": 0.5}, "needs bootstrap"),
        ([1], "must be a dict"),
    ],
)
def test_a_forests_parameters_are_checked(params, message):
    with pytest.raises(HeteroError, match=message):
        settings.forest_parameters(params)


def test_numpy_parameters_become_python_numbers():
    params = settings.forest_parameters({"max_depth": np.int64(3), "max_features": np.float32(1)})
    assert [type(params[name]) for name in ("max_depth", "max_features")] == [int, float]


@pytest.mark.parametrize(
    ("kind", "params", "labels", "classes", "expected"),
    [
        (None, {}, None, [], ("regressor", [])),
        (None, {}, {0, 1}, [], ("classifier", [])),
        (None, {}, {3, 7}, [], ("regressor", [])),
        (None, {}, {0, 1}, ["no", "yes"], ("classifier", ["no", "yes"])),
        (None, {"split_criterion": "mse"}, {0, 1}, [], ("regressor", [])),
        ("classifier", {}, {3, 7}, [], ("classifier", [3, 7])),
        ("classifier", {}, None, [], "astype"),
        ("classifier", {}, {1}, [], "nothing to learn"),
        ("classifier", {"split_criterion": "mse"}, {0, 1}, [], "splits by 'gini'"),
        ("regressor", {}, {0, 1}, ["no", "yes"], "needs a label of numbers"),
        ("regressor", {"max_features": 2}, None, [], "there are 1 features"),
    ],
)
def test_the_kind_of_forest_is_inferred_and_checked(kind, params, labels, classes, expected):
    arguments = (kind, params, ModelMetadata(["x"], classes=classes), Statistics(9, labels, 0, 7))
    if isinstance(expected, str):
        with pytest.raises(HeteroError, match=expected):
            settings.forest_kind(*arguments)
    else:
        assert settings.forest_kind(*arguments) == expected


def test_pytorch_and_cupy_are_given_to_dask_cuda():
    rmm = RMMConfig(pool_size=0.25, torch_allocator=True, cupy_allocator=True)
    gpus = [GPUInfo("0", "H100", 80 * 10**9, 80 * 10**9)]
    worker = plan_workers(LocalMixedCluster(rmm=rmm), 8, 2**35, gpus).cuda_worker
    assert worker["rmm_allocator_external_lib_list"] == ["cupy", "torch"]

    wanted, pool = dask_cuda_options(rmm), {"rmm_pool_size": 0.25}
    reordered = pool | {"rmm_allocator_external_lib_list": ["torch", "cupy"]}
    assert reason_to_skip(wanted, reordered, False, 0) == ""
    assert "set up otherwise" in reason_to_skip(wanted, pool, False, 0)
    with pytest.raises(ValidationError, match="need a pool"):
        RMMConfig(torch_allocator=True)


@given(st.lists(st.integers(1, 1000), min_size=2, max_size=9, unique=True))
def test_confidence_intervals_match_students_t(values):
    found, expected = Interval.of(values), stats.ttest_1samp(values, 0).confidence_interval()
    assert (found.mean - found.margin, found.mean + found.margin) == pytest.approx(tuple(expected))


def test_samples_are_appended_only_to_a_sweep_file_and_text_is_escaped():
    odd = replace(SAMPLE, data='=1+1,"<b>"', hardware="https://me:hunter2@host/x")
    content = appended(appended(b"", [SAMPLE], "here").rstrip(), [odd], "here")
    first, second = csv.DictReader(io.StringIO(content.decode()))
    assert (first["data"], second["data"]) == ("1", "'" + odd.data)
    for text in (content.decode(), sweep_results.page([odd]), sweep_results.markdown([odd])):
        assert "hunter2" not in text
    assert "<b>" not in sweep_results.page([odd]) + sweep_results.markdown([odd])
    with pytest.raises(HeteroError, match="other columns"):
        appended(b"name,age\n", [], "here")
    with pytest.raises(HeteroError, match="at least 4 paths"):
        paths_for(["folder"], 1, 4)


def test_the_plot_draws_each_mean_between_the_ends_of_its_interval():
    times = [(1, 8.0), (1, 8.2), (1, 8.4), (2, 4.0), (2, 4.4), (2, 4.8)]
    samples = [replace(SAMPLE, gpu_workers=count, fit_seconds=time) for count, time in times]
    svg = ElementTree.fromstring(sweep_results.chart_svgs(samples)["fit"])
    means = [float(dot.get("cy")) for dot in svg.findall("{*}circle")]
    bars = [line for line in svg.findall("{*}line") if line.get("x1") == line.get("x2")]
    ends = np.array([[float(bar.get("y1")), float(bar.get("y2"))] for bar in bars])
    assert means[0] < means[1]
    np.testing.assert_allclose(ends.mean(axis=1), means, atol=0.1)
    assert np.diff(ends[1]) == pytest.approx(2 * np.diff(ends[0]), abs=0.4)
    assert [row[4] for row in sweep_results.table(samples)[1]] == ["8.20 ± 0.50", "4.40 ± 0.99"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["rows.csv"], "go together"), (["rows.csv", "--label", "y", "--rows", "9"], "generated")],
)
def test_the_command_refuses_contradictions_at_once(arguments, message, capsys, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("os.environ", dict(os.environ))
        assert main(["sweep", *arguments, "--out", str(tmp_path)]) == 1
    assert message in capsys.readouterr().err
