"""What an MLflow run says about a model, within MLflow's limits on names and values. No I/O."""

import hashlib
import json
import numbers
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from prefect_hetero.errors import HeteroError
from prefect_hetero.models.history import History
from prefect_hetero.models.metadata import ModelMetadata, json_default
from prefect_hetero.utils.urls import redact

# MLflow allows 250 characters. The rest is room for the number that makes a name unique.
_KEY_LENGTH = 240
_VALUE_LENGTH = 5000
_ALIAS = re.compile(r"(?!(?i:latest|v\d+)$)[\w-]{1,255}")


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


def model_params(metadata: ModelMetadata) -> dict[str, Any]:
    """Return the training's parameters, and which data it had."""
    params = {"label": metadata.label, "rows": metadata.rows or None, "device": metadata.device}
    for field in ("path", "format", "version"):
        values = [source.get(field) for source in metadata.sources]
        if any(value is not None for value in values):
            params[f"data_{field}"] = values[0] if len(values) == 1 else values
    return metadata.parameters | {k: v for k, v in params.items() if v not in (None, "")}


def run_content(
    name: str | None,
    metadata: ModelMetadata,
    history: History,
    best_round: int | None,
    params: Mapping[str, Any],
    metrics: Mapping[str, float],
    tags: Mapping[str, Any],
) -> RunContent:
    """Describe a model. The caller's own `params` win over the model's."""
    curves = [(f"{s}-{metric}", vs) for s, by in history.items() for metric, vs in by.items()]
    series = [(key, list(enumerate(values))) for key, values in curves]
    if best_round is not None:
        # MLflow's tables show a metric's last value, which is not that of the model.
        series.append(("best_iteration", [(0, best_round)]))
        series += [(f"best-{k}", [(0, vs[best_round])]) for k, vs in curves if best_round < len(vs)]
    for key, value in metrics.items():
        if not isinstance(value, numbers.Real):
            raise HeteroError(f"`metrics` must hold numbers, but {key!r} is {value!r}.")
        series.append((key, [(0, float(value))]))
    points = [
        (key, float(value), step)
        for key, (_, values) in zip(valid_keys(key for key, _ in series), series, strict=True)
        for step, value in values
    ]
    tables = [source for source in metadata.sources if source.get("version") is not None]
    return RunContent(
        name,
        _as_texts({**model_params(metadata), **params}),
        points,
        _as_texts(tags),
        list(map(_dataset, tables)),
    )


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
