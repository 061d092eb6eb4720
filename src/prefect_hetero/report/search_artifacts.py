"""Shows a hyperparameter search in the Prefect UI."""

import pandas as pd
from prefect.artifacts import create_table_artifact
from prefect.runtime import task_run

from prefect_hetero._compat.prefect_engine import publish_markdown
from prefect_hetero.report import search as searches
from prefect_hetero.report.artifacts import optional_artifact
from prefect_hetero.report.current import publish_card
from prefect_hetero.report.model_card import model_figures
from prefect_hetero.report.text import as_cell, as_markdown, markdown_image, markdown_table
from prefect_hetero.training.tuning.result import Direction, FinishedTrial, TuningResult

_SUMMARY_KEY = "tuning-summary"
_TRIALS_KEY = "tuning-trials"


class SearchArtifacts:
    """A `SearchListener`, so that the table explains a search in which every trial failed too."""

    def started(self, total: int, metric: str, direction: Direction) -> None:
        self._metric, self._direction = metric, direction

    def trial_finished(self, trial: FinishedTrial) -> None:
        """The run's `Reporter` publishes the progress."""

    def finished(self, trials: pd.DataFrame, importances: dict[str, float]) -> None:
        if not task_run.id or trials.empty:
            return
        search = searches.search_figures(trials, importances, self._metric, self._direction)
        with optional_artifact(_TRIALS_KEY):
            rows, caption = searches.trial_rows(search)
            cells = [
                {as_cell(k): v if type(v) in (int, float) else as_cell(v) for k, v in row.items()}
                for row in rows
            ]
            create_table_artifact(cells, _TRIALS_KEY, as_markdown(caption))
        with optional_artifact(_SUMMARY_KEY):
            description = as_markdown(searches.summary(search))
            publish_markdown(summary_markdown(search) or description, _SUMMARY_KEY, description)


def publish_best_model(result: TuningResult) -> None:
    if task_run.id:
        with optional_artifact("model-card"):
            publish_card(model_figures(result.model))


def summary_markdown(search: searches.Search) -> str:
    parts = [markdown_image(name, svg) for name, svg in searches.chart_svgs(search).items()]
    if best := searches.best_parameters(search):
        if not search["importances"]:
            parts.append("The parameters' importance needs more completed trials that differ.")
        parts += ["### The best trial", markdown_table(["Parameter", "Value"], best.items())]
    return "\n\n".join(parts)
