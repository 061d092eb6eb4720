"""A hyperparameter search as figures, a table of trials, charts and CSV. No I/O."""

import io
import math
from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from prefect_hetero.report import charts
from prefect_hetero.report.text import count, shortened

if TYPE_CHECKING:
    import pandas as pd

Search = Mapping[str, Any]
Trial = Mapping[str, Any]

_STATES = {"COMPLETE": "completed", "PRUNED": "pruned", "FAIL": "failed"}
_MAX_ROWS, _MAX_FAILED_ROWS = 100, 10
_MAX_CELL = 200
_MAX_DOTS = 1000
_MAX_BARS = 20


def search_figures(
    trials: "pd.DataFrame", importances: Mapping[str, float], metric: str, direction: str
) -> dict[str, Any]:
    """Return the part of `report.json` that describes a search."""
    rows = [{name: _plain(v) for name, v in row.items()} for row in trials.to_dict("records")]
    search = {"metric": metric, "direction": direction, "trials": rows}
    best = next((trial for trial in ranked(search) if _has_score(trial, "COMPLETE")), None)
    return {"best": best, "importances": dict(importances), **search}


def _plain(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value if isinstance(value, str | int | float | None) else str(value)


def _has_score(trial: Trial, state: str) -> bool:
    return trial["state"] == state and trial["value"] is not None


def _sign(search: Search) -> int:
    """Return the factor that makes a lower score the better one."""
    return -1 if search["direction"] == "maximize" else 1


def ranked(search: Search) -> list[Trial]:
    """Return the completed, the pruned and then the failed trials, each with the best first."""

    def rank(trial: Trial) -> tuple[int, float]:
        score = math.inf if trial["value"] is None else _sign(search) * trial["value"]
        return list(_STATES).index(trial["state"]), score

    return sorted(search["trials"], key=rank)


def summary(search: Search) -> str:
    """Describe a search in two sentences."""
    states = Counter(trial["state"] for trial in search["trials"])
    ends = ", ".join(
        f"{states[state]:,} {word}" for state, word in _STATES.items() if states[state]
    )
    text = count(len(search["trials"]), "trial") + (f": {ends}." if ends else ".")
    if not (best := search["best"]):
        return f"{text} None has a final score."
    return (
        f"{text} The best is trial {best['number']}, with {search['metric']} {best['value']:.5g}."
    )


def best_parameters(search: Search) -> dict[str, Any]:
    """Return the tuned parameters of the best trial."""
    # Imported here, so that a report without a search does not import XGBoost.
    from prefect_hetero.training.tuning.result import OWN_COLUMNS

    best = search["best"] or {}
    return {k: _rounded(v) for k, v in best.items() if k not in OWN_COLUMNS and v is not None}


def trial_rows(search: Search) -> tuple[list[dict[str, Any]], str]:
    """Return the rows of the table of trials, and a caption that says which trials they are."""
    every = ranked(search)
    failed = [trial for trial in every if trial["state"] == "FAIL"]
    scored = every[: len(every) - len(failed)]
    # However many trials did well, some failed ones are shown, for their errors.
    shown = scored[: _MAX_ROWS - min(len(failed), _MAX_FAILED_ROWS)]
    shown += failed[: _MAX_ROWS - len(shown)]
    first = ("number", "state", "value")
    rows = [
        {
            name: _rounded(
                round(trial[name], 2) if name == "seconds" and trial[name] else trial[name]
            )
            for name in dict.fromkeys([*first, *trial])
            if name != "error" or failed
        }
        for trial in shown
    ]
    which = "All trials" if len(shown) == len(every) else f"{len(shown)} of {len(every):,} trials"
    return rows, f"{which}, with the best first. The value is {search['metric']}."


def _rounded(value: Any) -> Any:
    """Shorten a cell. A column of whole numbers with a gap in it holds floats.

    >>> _rounded(0.123456789), _rounded(1234567.0), _rounded(None)
    (0.12346, 1234567, '')
    """
    if isinstance(value, float):
        return int(value) if value.is_integer() and abs(value) < 2**53 else float(f"{value:.5g}")
    return shortened(value or "", _MAX_CELL) if isinstance(value, str | None) else value


def chart_svgs(search: Search) -> dict[str, str]:
    """Return the search's history and the parameters' importance, as SVG by name."""
    svgs = {}
    if any(trial["value"] is not None for trial in search["trials"]):
        trials = count(len(search["trials"]), "trial")
        svgs["Search history"] = _history(search).svg("Search history", trials)
    if shares := dict(list(search["importances"].items())[:_MAX_BARS]):
        svgs["Parameter importance"] = charts.importance_bars(shares, "Parameter importance")
    return svgs


def _history(search: Search) -> charts.Plot:
    trials, sign = search["trials"], _sign(search)
    scores = sorted(sign * trial["value"] for trial in trials if trial["value"] is not None)
    # One trial that diverged would press all the others into a line.
    typical = scores[len(scores) * 3 // 4]
    limit = typical + 4 * (typical - scores[0]) if typical > scores[0] else math.inf
    worst = max(score for score in scores if score <= limit)
    low, high = sorted([sign * scores[0], sign * worst])
    margin, last = (high - low) / 20 or abs(high) / 20 or 1, trials[-1]["number"]
    note = "Blue: completed. Grey: pruned. Line: the best so far."
    if beyond := sum(score > worst for score in scores):
        note += f" {beyond:,} off the scale."
    numbers, values = (trials[0]["number"] - 0.5, last + 0.5), (low - margin, high + margin)
    plot = charts.Plot("Trial", numbers, shortened(search["metric"], 30), values, note, x_step=1)

    def points(state: str) -> list[tuple[float, float]]:
        found = [(each["number"], each["value"]) for each in trials if _has_score(each, state)]
        return [(number, value) for number, value in found if low <= value <= high]

    completed = points("COMPLETE")
    records = completed[:1]
    for number, value in completed:
        if sign * value < sign * records[-1][1]:
            records.append((number, value))
    stride = len(trials) // _MAX_DOTS + 1
    plot.dots(points("PRUNED")[::stride], is_muted=True)
    plot.dots([*completed[::stride], *records[-1:]])
    records = [*records[:-1][:: len(records) // _MAX_DOTS + 1], *records[-1:]]
    ends = [*(number for number, _ in records[1:]), last]
    plot.line(
        [(x, y) for (start, y), end in zip(records, ends, strict=False) for x in (start, end)]
    )
    return plot


def trials_csv(search: Search) -> bytes:
    """Return all the trials in their order. A spreadsheet runs none of the text as a formula."""
    # Imported here, as only a report with a search needs Arrow.
    import pyarrow as pa

    from prefect_hetero.data.formats.output import OutputFormat, write_table

    columns = {}
    for name in search["trials"][0]:
        values = [trial[name] for trial in search["trials"]]
        # A list of choices may mix numbers and text, which one column of Arrow cannot.
        is_mixed = len({type(value) for value in values if value is not None}) != 1
        is_numeric = {type(value) for value in values} <= {int, float, type(None)}
        if is_mixed and not is_numeric:
            values = [value if value is None else str(value) for value in values]
        columns[name] = [None if value == "" else value for value in values]
    file = io.BytesIO()
    write_table(file, pa.table(columns), OutputFormat("csv", "none", escape_formulas=True), True)
    return file.getvalue()
