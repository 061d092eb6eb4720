"""What an MLflow run says about a model, within MLflow's limits on names and values. No I/O."""

import hashlib
import json
import math
import numbers
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from prefect_hetero.errors import HeteroError
from prefect_hetero.models.metadata import json_default
from prefect_hetero.report.model_card import Figures
from prefect_hetero.report.search import Search
from prefect_hetero.training.tuning.result import OWN_COLUMNS, FinishedTrial
from prefect_hetero.utils.urls import redact

# MLflow allows 250 characters. The rest is room for the number that makes a name unique.
_KEY_LENGTH = 240
_VALUE_LENGTH = 5000
_ALIAS = re.compile(r"(?!(?i:latest|v\d+)$)[\w-]{1,255}")

# The name of each metric, with its rounds and values.
_Series = list[tuple[str, list[tuple[int, float]]]]


@dataclass(frozen=True)
class RunContent:
    """The content of one run.

    Attributes:
        metrics: The name, the value and the round of each point.
        datasets: The arguments of an `mlflow.entities.Dataset` for each table that was read.
    """

    name: str | None
    params: dict[str, str]
    metrics: list[tuple[str, float, int]]
    tags: dict[str, str]
    datasets: list[dict[str, str]]


def check_registration(name: str | None, alias: str | None, argument: str = "name") -> None:
    """Raise if MLflow would refuse this model name or alias. `argument` is what gave the name."""
    if name is not None and not (
        isinstance(name, str) and name.strip(". ") and len(name) <= 256 and not {*"/:"} & {*name}
    ):
        raise HeteroError(
            f"`{argument}` must be a name of up to 256 characters without '/' or ':', not {name!r}."
        )
    if alias is not None and name is None:
        raise HeteroError(f"An alias points at a registered model. Give `{argument}` too.")
    if alias is not None and not (isinstance(alias, str) and _ALIAS.fullmatch(alias)):
        raise HeteroError(
            f"`alias` must be made of letters, digits, '_' and '-', such as 'champion', not "
            f"{alias!r}. MLflow reserves 'latest' and names like 'v1'."
        )


def data_params(sources: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Return the path, format and version of the training data, as lists if there are several."""
    params = {}
    for field in ("path", "format", "version"):
        values = [source.get(field) for source in sources]
        if any(value is not None for value in values):
            params[f"data_{field}"] = values[0] if len(values) == 1 else values
    return params


def run_content(
    name: str | None,
    figures: Figures,
    params: Mapping[str, Any],
    metrics: Mapping[str, float],
    tags: Mapping[str, Any],
) -> RunContent:
    """Describe a model, from the figures of its card. The caller's `params` and `tags` win."""
    series = _series(figures)
    for key, value in metrics.items():
        if not isinstance(value, numbers.Real):
            raise HeteroError(f"`metrics` must hold numbers, but {key!r} is {value!r}.")
        series.append((key, [(0, float(value))]))
    tables = [source for source in figures["sources"] if source.get("version") is not None]
    facts = {key: figures[key] for key in ("label", "rows", "rounds", "device") if figures[key]}
    notes = {f"notes.{key}": text for key, text in figures["notes"].items()}
    return RunContent(
        name,
        _as_texts({**figures["parameters"], **facts, **data_params(figures["sources"]), **params}),
        _points(series),
        _as_texts({**notes, **tags}),
        list(map(_dataset, tables)),
    )


def trial_content(trial: FinishedTrial, metric: str) -> RunContent:
    """Describe one trial of a search that optimizes `metric`."""
    series: _Series = [
        (f"{name}-{each}", list(enumerate(values)))
        for name, by in trial.history.items()
        for each, values in by.items()
    ]
    if not math.isnan(trial.value):
        series.append(("value", [(0, trial.value)]))
    tags = {"number": trial.number, "state": trial.state, "metric": metric, "error": trial.error}
    return RunContent(
        f"trial-{trial.number}",
        _as_texts(trial.params),
        _points(series),
        _as_texts({f"trial.{name}": value for name, value in tags.items() if value != ""}),
        [],
    )


def search_content(search: Search) -> RunContent:
    """Describe a search that has ended. The names leave room for a model in the same run."""
    best = search["best"] or {}
    params = {f"best.{k}": v for k, v in best.items() if k not in OWN_COLUMNS and v is not None}
    params |= {f"search.{name}": search[name] for name in ("metric", "direction")}
    values = {"search.trials": len(search["trials"])}
    values |= {f"search.best_{name}": best[name] for name in ("value", "number") if best}
    values |= {f"importance.{name}": share for name, share in search["importances"].items()}
    series: _Series = [(name, [(0, value)]) for name, value in values.items()]
    return RunContent(None, _as_texts(params), _points(series), {}, [])


def _points(series: _Series) -> list[tuple[str, float, int]]:
    return [
        (key, float(value), step)
        for key, (_, values) in zip(valid_keys(key for key, _ in series), series, strict=True)
        for step, value in values
    ]


def _series(figures: Figures) -> _Series:
    """Return each metric's values by round, and its value for the round that the model uses."""
    series = [
        # The history of a continued model may lack its first rounds.
        (f"{name}-{metric}", list(enumerate(values, max(figures["rounds"] - len(values), 0))))
        for name, by in figures["history"].items()
        for metric, values in by.items()
    ]
    if figures["best_iteration"] is not None:
        # MLflow's tables show a metric's last value, which after early stopping is not the model's.
        series.append(("best_iteration", [(0, figures["best_iteration"])]))
        for name, by in figures["metrics"].items():
            series += [(f"best-{name}-{metric}", [(0, value)]) for metric, value in by.items()]
    return series


def valid_keys(names: Iterable[object]) -> list[str]:
    """Return a distinct name that MLflow accepts for each of these.

    >>> valid_keys(["valid-ndcg@5", "a(b)", "a[b]", "../x", "test/auc"])
    ['valid-ndcg_at_5', 'a_b_', 'a_b__2', '_/x', 'test/auc']
    """
    keys: dict[str, str] = {}
    for name in names:
        text = re.sub(r"[^\w. /-]", "_", str(name).replace("@", "_at_"))[:_KEY_LENGTH]
        # A name must also be a normal relative path.
        text = "/".join(re.sub(r"^\.\.+|^\.?$", "_", part) for part in text.split("/"))
        key = first = text[:_KEY_LENGTH].rstrip("/.") or "_"
        number = 1
        # Some of MLflow's databases ignore case.
        while key.lower() in keys:
            key = f"{first}_{(number := number + 1)}"
        keys[key.lower()] = key
    return list(keys.values())


def _as_texts(values: Mapping[str, Any]) -> dict[str, str]:
    return dict(zip(valid_keys(values), map(_as_text, values.values()), strict=True))


def _as_text(value: Any) -> str:
    value = _redacted(value)
    is_nested = isinstance(value, list | dict)
    text = json.dumps(value, default=json_default, ensure_ascii=False) if is_nested else str(value)
    return text if len(text) <= _VALUE_LENGTH else f"{text[: _VALUE_LENGTH - 3]}..."


def _redacted(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(name): _redacted(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_redacted(each) for each in value]
    return redact(value) if isinstance(value, str) else value


def _dataset(table: Mapping[str, Any]) -> dict[str, str]:
    source = _as_text(table)
    return {
        "name": redact(table["path"])[-500:],
        "digest": hashlib.sha256(source.encode()).hexdigest()[:8],
        "source_type": str(table.get("format")),
        "source": source,
    }
