"""The decisions behind nightly retraining, the log's rate limit and the reports."""

import logging
import math
from collections import Counter
from datetime import UTC, date, datetime
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from prefect_hetero import HeteroError
from prefect_hetero.clusters.versions import mismatches
from prefect_hetero.flows import days, gate
from prefect_hetero.models.files import Latest
from prefect_hetero.report import charts
from prefect_hetero.report.page import render_page
from prefect_hetero.report.placement import build_report, overview, placement_rows
from prefect_hetero.report.text import as_cell, markdown_table, sanitize
from prefect_hetero.run_store.log_buffer import LINES_AT_ONCE, LINES_PER_SECOND, LogBuffer, LogLine
from prefect_hetero.run_store.records import Usage, WorkerLog

NOW = datetime(2026, 11, 5, 12, tzinfo=UTC)
MARKUP = st.lists(st.sampled_from([*"<>&|\\`*_[]()!#~:/@.;\"' \n\x00a1", "www", "<b>"])).map(
    "".join
)


@pytest.mark.parametrize(
    ("given_day", "scheduled", "zone", "expected"),
    [
        pytest.param(None, "2026-03-01T02:30Z", "UTC", "2026-02-28", id="a-late-run-keeps-its-day"),
        pytest.param(None, "2026-03-01T02:30Z", "America/New_York", "2026-02-27", id="west"),
        pytest.param(None, "2026-03-01T22:00Z", "Asia/Tokyo", "2026-03-01", id="east"),
        pytest.param(None, "2026-03-29T22:30Z", "Europe/Berlin", "2026-03-29", id="a-23-hour-day"),
        pytest.param(date(2020, 1, 1), "2026-03-01T02:30Z", "UTC", "2020-01-01", id="backfill"),
    ],
)
def test_the_day_to_train_for(given_day, scheduled, zone, expected):
    assert str(days.day_of(given_day, datetime.fromisoformat(scheduled), NOW, zone)) == expected


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: days.day_of(None, NOW, NOW, "Mars/Olympus"), "no time zone 'Mars/Olympus'"),
        (lambda: days.day_of(None, NOW, NOW, ""), "no time zone ''"),
        (lambda: days.day_of(date(2062, 3, 1), NOW, NOW, "UTC"), "is in the future"),
        (lambda: days.dated("lake/{Date}/", NOW.date()), "neither {date} nor"),
        (lambda: Latest.from_bytes(b"[]", "out/latest"), "out/latest is not the file"),
        (lambda: Latest.from_bytes(b'{"format_version": 9}', "x"), "newer release"),
    ],
)
def test_what_nightly_retraining_refuses(call, message):
    with pytest.raises(HeteroError, match=message):
        call()


def test_of_two_runs_for_a_day_the_later_counts_but_never_an_earlier_day():
    stored = Latest("runs/a", date(2026, 3, 2), NOW).to_bytes()
    current = Latest.from_bytes(stored, "latest")
    follows = {
        (day, hour): Latest("", date(2026, 3, day), NOW.replace(hour=hour)).follows(current)
        for day in (1, 2, 3)
        for hour in (11, 13)
    }
    assert [when for when, moves in follows.items() if moves] == [(2, 13), (3, 11), (3, 13)]


@pytest.mark.parametrize(
    ("metric", "new", "current", "tolerance", "expected"),
    [
        ("auc", 0.81, 0.80, 0, True),
        ("auc", 0.80, 0.80, 0, True),
        ("auc", 0.795, 0.80, 0, False),
        ("auc", 0.795, 0.80, 0.01, True),
        ("accuracy", 0.7, 0.8, 0.01, False),
        ("f1", 0.7, 0.8, 0, False),
        ("ndcg@5", 0.9, 0.8, 0, True),
        ("r2", -0.505, -0.5, 0.02, True),
        ("r2", -0.6, -0.5, 0.02, False),
        ("mape", 0.2, 0.1, 0, False),
        ("rmse", 9, 10, 0, True),
        ("rmse", 10.2, 10, 0.01, False),
        ("logloss", math.nan, 0.5, 1, False),
        ("logloss", 0.5, math.nan, 0, True),
    ],
)
def test_whether_a_new_model_is_good_enough(metric, new, current, tolerance, expected):
    assert gate.is_good_enough(metric, new, current, tolerance) is expected


@pytest.mark.parametrize(
    ("theirs", "fatal"),
    [
        ({"dask": "2026.7.1", "xgboost": "3.2.0"}, []),
        ({"dask": "2026.7.0", "xgboost": "3.4.1"}, [False, False]),
        ({"dask": "2026.11.0", "xgboost": "2.1.0"}, [True, True]),
        ({"dask": "unknown", "xgboost": None}, [True]),
    ],
)
def test_which_differences_of_packages_stop_a_run(theirs, fatal):
    found = mismatches("A worker", theirs, {"dask": "2026.7.1", "xgboost": "3.2.0"}, True)
    assert [each.fatal for each in found] == fatal


@given(st.lists(st.floats(0, 0.2), min_size=1, max_size=40), st.integers(1, 30))
def test_lines_pass_in_order_and_within_the_limit(pauses, burst):
    outbox, now, sent = LogBuffer(), 1000.0, 0
    for pause in pauses:
        now += pause
        for _ in range(burst):
            outbox.put(LogLine("task", "worker", "", logging.INFO, str(sent := sent + 1), now))
    outbox.put(LogLine("other", "worker", "", logging.INFO, "x" * 10**6, now))

    *lines, other = outbox.take()
    passed = [int(line.text) for line in lines if not line.logger]
    assert passed == sorted(passed)
    assert min(sent, LINES_AT_ONCE) <= len(passed) <= LINES_AT_ONCE + LINES_PER_SECOND * sum(pauses)
    assert len(lines) - len(passed) == (len(passed) < sent)
    assert (len(other.text) < 5000, outbox.take()) == (True, [])


def test_the_gpus_stand_idle_whenever_they_have_none_of_the_work():
    logs = {
        "a": WorkerLog("cpu-0", "cpu", [(100, 104)]),
        "b": WorkerLog("gpu-0", "gpu", [(103, 105), (106, 110)]),
        "c": WorkerLog("gpu-1", "gpu"),
    }
    usage = [
        Usage("read", worker="a", start=100, stop=104, stages=Counter(read=7, concat=1)),
        Usage("train", ("gpu",), worker="b", start=104, stop=110, steps=Counter(b=2)),
    ]
    report = build_report(usage, logs, [])
    assert [(row.gpu_idle_seconds, row.partitions) for row in report.tasks] == [(3.5, 7), (3.5, 0)]
    assert overview(report).endswith("The GPU pool stood idle for 7.0 s (70%).")

    many = placement_rows(build_report(usage * 500, logs, []))
    assert [(row["Task"], row["Seconds"]) for row in many] == [
        ("read (500 runs)", "2,000.0"),
        ("train (500 runs)", "3,000.0"),
    ]


class _Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = Counter(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags[tag] += 1

    def handle_data(self, data):
        self.text += data


@given(MARKUP)
@example("a\\|b `c` <script>alert(1)</script> ![x](http://example.org) __d__ &amp;")
def test_any_name_stays_text_in_markdown_html_and_pictures(name):
    def as_table(text):
        markdown = markdown_table(["Name"], [[f"({text})"]])
        return _Parsed(MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(markdown))

    def as_artifact(text):
        return _Parsed(MarkdownIt("commonmark").render(as_cell(f"({text})")))

    def as_page(text):
        logs = {"a": WorkerLog(f"w{text}", "cpu", [(1, 2)])}
        report = build_report([Usage(text, (text,), worker="a", start=1, stop=2)], logs, [])
        return _Parsed(render_page(f"({text})", report, None))

    for render in (as_table, as_page):
        assert render(name).tags == render("x").tags
        assert sanitize(f"({name})") in render(name).text
    assert as_artifact(name).tags.keys() <= {"p", "code"}
    assert sanitize(f"({name})") in as_artifact(name).text
    ElementTree.fromstring(charts.importance_bars({name: 1.0}))


@given(st.lists(st.floats(width=32), min_size=1, max_size=900))
def test_any_history_can_be_drawn(values):
    svg = charts.learning_curve("auc", {"valid": values}, best=0)
    (line,) = ElementTree.fromstring(svg).findall("{*}polyline")
    points = [tuple(map(float, point.split(","))) for point in line.get("points").split()]
    assert all(0 <= x <= 560 and 0 <= y <= 272 for x, y in points)
