"""The decisions behind the window of days, the quality gate and the feature step."""

import functools
import inspect
import math
from datetime import UTC, date, datetime, timedelta
from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prefect import task
from prefect.utilities import schema_tools

from prefect_hetero import HeteroError
from prefect_hetero.cli.arguments import build_parser
from prefect_hetero.flows import predict_flow, retrain_flow, train_flow
from prefect_hetero.flows.daily import DailyData
from prefect_hetero.flows.days import Window
from prefect_hetero.flows.gate import Gate, check_same_positive, overlap_warning
from prefect_hetero.flows.preparing import takes_training
from prefect_hetero.flows.training import column_arguments
from prefect_hetero.models.files import Latest
from prefect_hetero.models.scoring import Output

DAY = date(2026, 3, 1)


def daily(data="d/{date}", valid=None, window_days=None, valid_days=None, date_column=None):
    return DailyData.of(data, valid, DAY, "UTC", window_days, valid_days, date_column)


@given(st.dates(date(2000, 1, 1), date(2040, 1, 1)), st.integers(1, 400), st.integers(0, 30))
def test_a_window_ends_on_its_day_and_holds_out_the_latest(day, trained, held_out):
    window = Window.ending(day, trained + held_out, held_out or None)
    assert (len(window.training), len(window.validation)) == (trained, held_out)
    assert window.days[::-1] == [day - timedelta(back) for back in range(trained + held_out)]
    assert window.paths(["all", "{date}"]) == ["all", *map(str, window.days)]


def test_only_a_window_is_recorded_in_the_model():
    window = daily(window_days=4, valid_days=1)
    assert str(window) == "Training on 2026-02-26 to 2026-02-28, and validating on 2026-03-01"
    assert list(window.notes.values()) == ["2026-02-26 to 2026-02-28", "2026-03-01"]
    assert daily(data="d/{date:%Y}", date_column="").notes == {}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window_days": 3, "valid_days": 1, "valid": "v"}, "Keep one"),
        ({"window_days": 3, "valid_days": 3}, "no day to train on.*as 4 or more"),
        ({"valid_days": 1}, "no day to train on.*`window_days`"),
        ({"window_days": 3, "data": "table"}, "needs {date} in `data`.*`date_column`"),
        ({"window_days": 2, "data": "d/{date:%Y/%m}"}, "the same on several days"),
        ({"window_days": 40, "data": "d/{date:%d}"}, "the same on several days"),
        ({"window_days": 3, "data": ["d/{date}", "d/{ date }"]}, "neither {date} nor"),
    ],
)
def test_a_window_that_contradicts_itself_is_refused(options, message):
    with pytest.raises(HeteroError, match=message):
        daily(**options)


def test_a_columns_days_join_each_group_of_filters_and_follow_the_clocks():
    window = Window.ending(date(2026, 3, 29), 1, None, "at", "Europe/Berlin")
    either = [[("a", "==", 1)], [("b", "==", 2)]]
    within = [("at", ">=", "2026-03-29"), ("at", "<", "2026-03-30")]
    assert window.filters(window.days, either, False) == [[*one, *within] for one in either]
    (((*_, start), (*_, end)),) = window.filters(window.days, None, True)
    assert end.timestamp() - start.timestamp() == 23 * 3600


@pytest.mark.parametrize(
    ("metric", "floor", "score", "reason"),
    [
        ("auc", 0.8, 0.8, ""),
        ("auc", 0.8, 0.79, "at least 0.8"),
        ("r2", 0, -0.1, "at least 0."),
        ("rmse", 2, 1.9, ""),
        ("rmse", 2, 2.1, "at most 2"),
        ("rmse", 2, math.nan, "never passes"),
        ("auc", None, math.nan, "never passes"),
        ("auc", None, 0.1, ""),
    ],
)
def test_the_floor_is_a_ceiling_for_a_loss(metric, floor, score, reason):
    found = Gate.of(metric, 0.5, floor, None).floor_failure(score)
    assert reason in found
    assert bool(found) == bool(reason)


@pytest.mark.parametrize(
    ("metric", "floor", "message"),
    [
        (None, 0, "Name that one as `compare`"),
        ("auc", 80, "best possible auc is 1"),
        ("mae", -1, "best possible mae is 0"),
        ("auc", math.nan, "but is nan"),
        ("aucrp", None, "Did you mean 'aucpr'"),
        ("ndcg@5", None, "as `group`"),
    ],
)
def test_a_gate_that_no_model_could_pass_is_refused(metric, floor, message):
    with pytest.raises(HeteroError, match=message):
        Gate.of(metric, 0, floor, None)


def test_different_positive_classes_allow_only_symmetric_metrics():
    check_same_positive("auc", ["a", "b"], ["b", "a"])
    check_same_positive("f1", [0, 1], [False, True])
    with pytest.raises(HeteroError, match="positive class is 1, but the new model's is 0"):
        check_same_positive("recall", [0, 1], [1, 0])


@pytest.mark.parametrize(
    ("trained", "seen"),
    [("2026-02-01 to 2026-02-26", None), ("2026-02-27", "2026-02-27"), (None, "2026-02-28")],
)
def test_the_days_that_the_current_model_has_seen(trained, seen):
    run = Latest("runs/a", date(2026, 2, 28), datetime.now(UTC))
    notes = {"training days": trained} if trained else {}
    warning = overlap_warning(notes, run, daily(window_days=9, valid_days=3).validation_days)
    assert f"trained on {seen}, which" in warning if seen else warning == ""


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (lambda frame, training: frame, True),
        (task(lambda frame, *, training=True: frame, name="step"), True),
        (functools.partial(lambda scale, frame, training: frame, 2), True),
        (lambda frame, **options: frame, False),
        pytest.param(lambda training: training, False, id="the-frame-has-that-name"),
    ],
)
def test_which_steps_are_told_whether_rows_have_labels(step, expected):
    assert takes_training(step) is expected


@pytest.mark.parametrize("flow", [train_flow, retrain_flow])
@pytest.mark.parametrize(
    ("positive", "missing"), [(0, 0), (False, -0.5), ("1", "n/a"), (2**60 + 1, 2**60 + 1), ("", "")]
)
def test_a_class_and_a_missing_value_keep_their_types(flow, positive, missing):
    job = {"data": "d", "label": "y", "out": "o", "positive": positive, "missing": missing}
    # The server checks a deployment's parameters against the schema, and then the flow does.
    schema_tools.validate(job, flow.parameters.model_dump_for_openapi(), raise_on_error=True)
    valid = flow.validate_parameters(job)
    passed = column_arguments("y", [], [], "", "", valid["positive"], valid["missing"])
    expected = [None if value == "" else value for value in (positive, missing)]
    assert repr([passed["positive"], passed["missing"]]) == repr(expected)


@pytest.mark.parametrize(
    ("flow", "line"), [(train_flow, "train d --label y"), (predict_flow, "predict m d")]
)
def test_the_commands_take_what_their_flows_take(flow, line):
    flags = vars(build_parser().parse_args([*line.split(), "--out=o"]))
    spelt = {"params": "param", "features": "feature", "early_stopping_rounds": "early_stopping"}
    spelt |= {"storage_options": "storage_option", "read_options": "format"}
    assert {spelt.get(name, name) for name in inspect.signature(flow.fn).parameters} <= set(flags)


def test_the_command_takes_every_output():
    for output in get_args(Output):
        line = f"predict m d --out=o --output={output}"
        assert build_parser().parse_args(line.split()).output == output
