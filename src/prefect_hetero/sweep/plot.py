"""A sweep's result, for the UI and as a page. No I/O."""

import base64
from collections.abc import Sequence

from prefect_hetero.report.charts import interval_curve
from prefect_hetero.report.page import as_page
from prefect_hetero.report.text import as_html, as_markdown, count, html_table, markdown_table
from prefect_hetero.sweep.samples import PHASES, Sample, intervals

FILE = "sweep.html"
_NAMES = {"xgboost": "XGBoost", "forest": "A random forest"}


def caption(samples: Sequence[Sample]) -> str:
    first, hardware = samples[0], dict.fromkeys(each.hardware for each in samples)
    data = "the same data" if first.scaling == "fixed" else "data that grows with the workers"
    return (
        f"{_NAMES[first.estimator]} with {count(first.trees, 'tree')} of depth {first.max_depth}, "
        f"on {data} ({first.data}). Hardware: {'; '.join(hardware)}. "
        f"Times are means in seconds with 95% confidence intervals."
    )


def table(samples: Sequence[Sample]) -> tuple[list[str], list[list[str]]]:
    by_phase, rows = [intervals(samples, phase) for phase in PHASES], []
    for workers in by_phase[0]:
        taken = [each for each in samples if each.gpu_workers == workers]
        times = [str(phase[workers]) for phase in by_phase]
        rows.append([str(workers), f"{taken[0].rows:,}", str(len(taken)), *times])
    return ["GPU workers", "Rows", "Samples", *map(str.capitalize, PHASES)], rows


def pictures(samples: Sequence[Sample]) -> dict[str, str]:
    axis = "GPU workers" if samples[0].device == "cuda" else "GPU-pool workers, with no card"
    return {
        phase: interval_curve(
            f"Seconds to {phase}",
            axis,
            {at: (each.mean, each.margin or 0) for at, each in intervals(samples, phase).items()},
        )
        for phase in PHASES
    }


def markdown(samples: Sequence[Sample]) -> str:
    encoded = {phase: base64.b64encode(svg.encode()) for phase, svg in pictures(samples).items()}
    images = [
        f"![Seconds to {phase}](data:image/svg+xml;base64,{svg.decode()})"
        for phase, svg in encoded.items()
    ]
    return "\n\n".join([as_markdown(caption(samples)), markdown_table(*table(samples)), *images])


def page(samples: Sequence[Sample]) -> str:
    body = [
        f"<h1>Scaling sweep</h1><p>{as_html(caption(samples))}</p>",
        f'<div class="grid">{"".join(pictures(samples).values())}</div>',
        f'<h2>Seconds</h2><div class="box">{html_table(*table(samples))}</div>',
    ]
    return as_page("Scaling sweep", body)
