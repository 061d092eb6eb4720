"""What is shown of a search, and the checks that its flow and command make before they start."""

import io
import json
import math
from xml.etree import ElementTree

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefect_hetero import HeteroError
from prefect_hetero.cli.tune import _read_space
from prefect_hetero.flows import tune_flow
from prefect_hetero.flows.search_settings import DEFAULT_SPACE, space_for
from prefect_hetero.report import search as searches
from prefect_hetero.report.search_artifacts import summary_markdown
from prefect_hetero.training.tuning.result import FinishedTrial, trials_frame
from prefect_hetero.training.tuning.space import doubts_about, parse_space

OUTCOMES = st.tuples(
    st.sampled_from(["COMPLETE", "PRUNED", "FAIL"]), st.floats(width=32, allow_nan=False)
)


def search_of(outcomes, direction="minimize", importances=None):
    trials = [
        FinishedTrial(n, {"eta": n / 7}, math.nan if state == "FAIL" else value, state, 1.0)
        for n, (state, value) in enumerate(outcomes)
    ]
    return searches.search_figures(trials_frame(trials), importances or {}, "valid auc", direction)


def dots_of(search):
    svg = ElementTree.fromstring(searches.chart_svgs(search)["Search history"])
    return [(float(dot.get("cx")), float(dot.get("cy"))) for dot in svg.findall("{*}circle")]


@given(st.lists(OUTCOMES, min_size=1, max_size=12), st.sampled_from(["minimize", "maximize"]))
def test_the_best_completed_trial_leads_the_table_and_every_dot_is_in_the_chart(
    outcomes, direction
):
    search = search_of(outcomes, direction)
    json.dumps(search, allow_nan=False)
    rows, _ = searches.trial_rows(search)
    assert sorted(row["number"] for row in rows) == list(range(len(outcomes)))
    scores = [value for state, value in outcomes if state == "COMPLETE" and math.isfinite(value)]
    if not scores:
        assert search["best"] is None
        return
    best = (min if direction == "minimize" else max)(scores)
    assert (
        outcomes[rows[0]["number"]] == ("COMPLETE", best) == ("COMPLETE", search["best"]["value"])
    )
    assert all(84 <= x <= 532 and 60 <= y <= 252 for x, y in dots_of(search))


def test_thousands_of_trials_give_small_artifacts_and_a_whole_csv():
    outcomes = [("FAIL" if n % 9 == 0 else "COMPLETE", 1 / (n + 1)) for n in range(9000)]
    search = search_of(outcomes, importances={"eta": 1.0})
    rows, caption = searches.trial_rows(search)
    assert [row["state"] for row in rows] == ["COMPLETE"] * 90 + ["FAIL"] * 10
    assert (rows[0]["number"], caption[:19]) == (8999, "100 of 9,000 trials")
    assert len(summary_markdown(search)) < 150_000
    assert len(pd.read_csv(io.BytesIO(searches.trials_csv(search)))) == 9000


def test_a_trial_that_diverged_does_not_flatten_the_history():
    search = search_of([("COMPLETE", value) for value in (0.5, 1e9, 0.4, 0.45, 0.3, 0.35)])
    assert len({y for _, y in dots_of(search)}) == 5
    assert "1 off the scale" in searches.chart_svgs(search)["Search history"]


def test_users_text_stays_text():
    text = '=1+1,"<b>x</b>" ![a](b)'
    trials = [
        FinishedTrial(0, {text: text, "mixed": 1, "gamma": -0.5}, 0.5, "COMPLETE", 1.0),
        FinishedTrial(1, {"mixed": "auto", "depth": 3}, math.nan, "FAIL", 1.0, error="@SUM(A1)"),
    ]
    search = searches.search_figures(trials_frame(trials), {text: 1.0}, text, "minimize")
    table = pd.read_csv(io.BytesIO(searches.trials_csv(search)))
    assert (table[f"'{text}"][0], table["error"][1]) == (f"'{text}", "'@SUM(A1)")
    assert (list(table["mixed"]), table["gamma"][0]) == (["1", "auto"], -0.5)
    markdown = summary_markdown(search)
    assert (markdown.count("!["), markdown.count("<b>")) == (2, 0)
    assert all("<b>" not in svg for svg in searches.chart_svgs(search).values())


@pytest.mark.parametrize(
    ("params", "left_out"),
    [
        ({}, set()),
        ({"max_depth": 4, "reg_lambda": 2}, {"max_depth", "lambda"}),
        ({"booster": "gblinear"}, DEFAULT_SPACE.keys() - {"eta", "lambda"}),
    ],
)
def test_the_default_space_gives_way_to_params_also_when_the_form_sends_it(params, left_out):
    for space in (None, json.loads(json.dumps(DEFAULT_SPACE))):
        found = space_for(space, params)
        assert DEFAULT_SPACE.keys() - found.keys() == left_out
        assert not doubts_about(parse_space(found, params))


def test_a_space_of_the_users_own_does_not_give_way_and_none_may_be_left_empty():
    with pytest.raises(HeteroError, match="also in `params`"):
        space_for({"max_depth": DEFAULT_SPACE["max_depth"]}, {"max_depth": 4})
    with pytest.raises(HeteroError, match="nothing is left to tune"):
        space_for(None, dict.fromkeys(DEFAULT_SPACE, 1))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{'eta': [1]}", "not valid JSON"),
        ("absent.json", "'absent.json' cannot be read"),
        ("[]", "names no parameters"),
        ('{"eta": [0.1], "eta": [0.2]}', "'eta' twice"),
    ],
)
def test_a_space_that_the_command_cannot_read(text, message):
    with pytest.raises(HeteroError, match=message):
        _read_space(text)


@pytest.mark.parametrize("url", ["postgresql://ada:hunter2@db/s", "mysql://db/s?password=hunter2"])
def test_a_studys_password_is_not_stored_as_a_parameter(url):
    stored = tune_flow.serialize_parameters({"study": url})["study"]
    assert "hunter2" not in stored
    assert "db/s" in stored
