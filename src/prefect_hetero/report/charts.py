"""Charts as SVG text. No I/O.

They are drawn here because importing a plotting library would take longer than a small run.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from prefect_hetero.report.placement import PlacementReport
from prefect_hetero.report.text import as_html, shortened
from prefect_hetero.run_store.records import merge_spans

POOL_COLOURS = {"cpu": "#2563eb", "gpu": "#16a34a"}

_SERIES_COLOURS = ("#2563eb", "#ea580c", "#16a34a", "#9333ea", "#64748b")
_WIDTH, _WIDE = 560, 1120
_ROW = 22
_MAX_POINTS = 400
_MAX_LANES = 30

_Pair = tuple[float, float]


@dataclass(frozen=True)
class _Scale:
    """Maps values onto pixels."""

    low: float
    high: float
    start: float
    stop: float

    def __call__(self, value: float) -> float:
        share = (value - self.low) / (self.high - self.low) if self.high > self.low else 0.5
        return round(self.start + share * (self.stop - self.start), 1)


def ticks(low: float, high: float, min_step: float = 0) -> list[float]:
    """Return about five round tick values between `low` and `high`.

    >>> ticks(0, 100), ticks(0.71, 0.84), ticks(1, 3, min_step=1)
    ([0, 20, 40, 60, 80, 100], [0.75, 0.8], [1, 2, 3])
    """
    if not 1e-12 < high - low < math.inf:
        return [low]
    rough = max((high - low) / 6, min_step)
    unit = 10 ** math.floor(math.log10(rough))
    step = next(unit * times for times in (1, 2, 5, 10) if unit * times >= rough)
    first, last = math.ceil(low / step), math.floor(high / step)
    return [round(index * step, 14) for index in range(first, last + 1)]


class Plot:
    """A chart with two labelled axes and a note under its title. Points are given as values."""

    def __init__(
        self, x_label: str, x: _Pair, y_label: str, y: _Pair, note: str, x_step: float = 0
    ) -> None:
        self._x, self._y = _Scale(*x, 84, _WIDTH - 28), _Scale(*y, 252, 60)
        left, right = self._x.start, self._x.stop
        self._parts = [
            _text(16, 38, note),
            _text((left + right) / 2, 288, x_label, "middle"),
            f'<g transform="translate(16 156) rotate(-90)">{_text(0, 0, y_label, "middle")}</g>',
        ]
        for tick in ticks(*y):
            height = self._y(tick)
            self._parts += [_line(left, height, right, height)]
            self._parts += [_text(left - 8, height, f"{tick:g}", "end")]
        for tick in ticks(*x, x_step):
            self._parts += [_text(self._x(tick), 268, f"{tick:.10g}", "middle")]

    def line(self, points: Sequence[_Pair], dots: bool = False) -> None:
        colour = _SERIES_COLOURS[0]
        self._shape("polyline", points, f'fill="none" stroke="{colour}" stroke-width="2"')
        if dots:
            self.dots(points)

    def dots(self, points: Sequence[_Pair], is_muted: bool = False) -> None:
        colour = "#b6c0cf" if is_muted else _SERIES_COLOURS[0]
        for x, y in points:
            self._parts += [f'<circle cx="{self._x(x)}" cy="{self._y(y)}" r="3" fill="{colour}"/>']

    def guide(self, start: _Pair, stop: _Pair) -> None:
        self._shape("polyline", [start, stop], 'stroke="#64748b" stroke-dasharray="4"')

    def band(self, xs: Sequence[float], lows: Sequence[float], highs: Sequence[float]) -> None:
        outline = zip([*xs, *reversed(xs)], [*lows, *reversed(highs)], strict=True)
        colour = f"{_SERIES_COLOURS[0]}26"
        self._shape("polygon", list(outline), f'fill="{colour}" stroke="{colour}"')

    def bars(self, edges: Sequence[float], heights: Sequence[float]) -> None:
        for left, right, top in zip(edges, edges[1:], heights, strict=False):
            corners = [(left, 0), (left, top), (right, top), (right, 0)]
            self._shape("polygon", corners, f'fill="{_SERIES_COLOURS[0]}" stroke="#fff"')

    def svg(self, title: str, caption: str) -> str:
        heading = [_title(title), _text(_WIDTH - 16, 20, caption, "end")]
        return _svg(_WIDTH, 306, [*heading, *self._parts])

    def _shape(self, tag: str, points: Sequence[_Pair], style: str) -> None:
        path = " ".join(f"{self._x(x)},{self._y(y)}" for x, y in points)
        self._parts.append(f'<{tag} points="{path}" {style}/>')


def learning_curve(metric: str, by_set: Mapping[str, Sequence[float]], best: int | None) -> str:
    """Draw one metric by round, with a line for each data set and a mark at the best round."""
    finite = [value for values in by_set.values() for value in values if math.isfinite(value)]
    rounds = max(map(len, by_set.values()))
    low, high = min(finite, default=0), max(finite, default=1)
    margin = (high - low) / 20
    x, y = _Scale(1, rounds, 64, _WIDTH - 20), _Scale(low - margin, high + margin, 236, 44)
    parts = [_title(f"{shortened(metric, 30)} by round")]
    for tick in ticks(y.low, y.high):
        parts += [_line(x.start, y(tick), x.stop, y(tick)), _text(56, y(tick), f"{tick:g}", "end")]
    parts += [_text(x(tick), 254, f"{tick:g}", "middle") for tick in ticks(1, rounds, 1)]
    if best is not None and best < rounds - 1:
        parts += [_line(x(best + 1), y.start, x(best + 1), y.stop, "#94a3b8")]
        parts += [_text(x(best + 1) + 4, y.stop + 8, "best")]
    legend = float(x.stop)
    for index, (name, values) in reversed(list(enumerate(by_set.items()))):
        colour = _SERIES_COLOURS[index % len(_SERIES_COLOURS)]
        shown = sorted({*range(0, len(values), len(values) // _MAX_POINTS + 1), len(values) - 1})
        points = [(x(i + 1), y(values[i])) for i in shown if math.isfinite(values[i])]
        path = " ".join(f"{a},{b}" for a, b in points)
        parts += [f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>']
        parts += [f'<circle cx="{a}" cy="{b}" r="3" fill="{colour}"/>' for a, b in points[-1:]]
        parts += [_text(legend, 20, label := f"● {shortened(name, 14)}", "end", colour)]
        legend -= 7 * len(label) + 10
    return _svg(_WIDTH, 272, parts)


def interval_curve(title: str, axis: str, points: Mapping[int, tuple[float, float]]) -> str:
    """Draw a line through means with error bars. `points` maps each x to a mean and a margin."""
    highest, pad = max(map(sum, points.values())), (max(points) - min(points)) / 16
    x = _Scale(min(points) - pad, max(points) + pad, 64, _WIDTH - 20)
    y, colour = _Scale(0, highest * 1.05 or 1, 236, 44), _SERIES_COLOURS[0]
    parts = [_title(title), _text((x.start + x.stop) / 2, 274, axis, "middle")]
    for tick in ticks(y.low, y.high):
        parts += [_line(x.start, y(tick), x.stop, y(tick)), _text(56, y(tick), f"{tick:g}", "end")]
    path = " ".join(f"{x(at)},{y(mean)}" for at, (mean, _) in points.items())
    parts += [f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>']
    for at, (mean, margin) in points.items():
        ends = (y(max(mean - margin, 0)), y(mean + margin))
        parts += [_line(x(at), ends[0], x(at), ends[1], colour)]
        parts += [_line(x(at) - 5, end, x(at) + 5, end, colour) for end in ends if margin]
        parts += [f'<circle cx="{x(at)}" cy="{y(mean)}" r="4" fill="{colour}"/>']
        parts += [_text(x(at), 254, str(at), "middle")]
    return _svg(_WIDTH, 292, parts)


def importance_bars(shares: Mapping[str, float], title: str = "Feature importance") -> str:
    """Draw each feature's or parameter's share of the importance, in the order given."""
    names = [shortened(name, 28) for name in shares]
    left = 24 + 7 * max(map(len, names))
    x = _Scale(0, max(shares.values()), left, _WIDTH - 64)
    parts = [_title(title)]
    for index, (name, share) in enumerate(zip(names, shares.values(), strict=True)):
        middle = 50 + index * _ROW
        parts += [
            _text(left - 8, middle, name, "end"),
            _bar(left, x(share), middle, _SERIES_COLOURS[0]),
            _text(x(share) + 6, middle, f"{share:.1%}"),
        ]
    return _svg(_WIDTH, 50 + len(names) * _ROW, parts)


def timeline(report: PlacementReport) -> str:
    """Draw when each task ran, and below that when each pool's workers computed."""
    x = _Scale(0, report.seconds or 1, 190, _WIDE - 24)
    parts, middle = [], 22
    for heading, lanes in [("Tasks", _task_lanes(report)), *_worker_lanes(report)]:
        parts.append(_title(heading, middle))
        for name, pool, spans in lanes:
            middle += _ROW
            parts += [_text(x.start - 10, middle, shortened(name, 24), "end")]
            parts += [_bar(x.start, x.stop, middle, "#f1f5f9")]
            colour = POOL_COLOURS.get(pool, "#64748b")
            parts += [_bar(x(a), x(b), middle, colour) for a, b in merge_spans(spans, x.high / 900)]
        middle += _ROW + 8
    for tick in ticks(0, x.high):
        parts += [_line(x(tick), 32, x(tick), middle - 16, "#64748b33")]
        parts += [_text(x(tick), middle - 4, f"{tick:g} s", "middle")]
    return _svg(_WIDE, middle + 14, parts)


_Lane = tuple[str, str, list[tuple[float, float]]]


def _task_lanes(report: PlacementReport) -> list[_Lane]:
    lanes: dict[tuple[str, str], list[tuple[float, float]]] = {}
    for row in report.tasks:
        if row.worker:
            lanes.setdefault((row.task, row.pool), []).append((row.start, row.start + row.seconds))
    return _limit_lanes([(*key, spans) for key, spans in lanes.items()], "")


def _worker_lanes(report: PlacementReport) -> Iterator[tuple[str, list[_Lane]]]:
    for pool in POOL_COLOURS:
        if lanes := [(each.name, pool, each.busy) for each in report.workers if each.pool == pool]:
            yield f"{pool.upper()} pool", _limit_lanes(lanes, pool)


def _limit_lanes(lanes: list[_Lane], pool: str) -> list[_Lane]:
    if len(lanes) <= _MAX_LANES:
        return lanes
    rest = lanes[_MAX_LANES - 1 :]
    spans = [span for lane in rest for span in lane[2]]
    return [*lanes[: _MAX_LANES - 1], (f"{len(rest):,} others", pool, spans)]


def _svg(width: int, height: int, parts: list[str]) -> str:
    # The opaque background keeps a chart readable in the UI's dark theme.
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" role="img" '
        f'viewBox="0 0 {width} {height}" font-family="system-ui, sans-serif" font-size="12">'
        f'<rect x=".5" y=".5" width="{width - 1}" height="{height - 1}" rx="8" fill="#fff" '
        f'stroke="#e2e8f0"/>{"".join(parts)}</svg>'
    )


def _title(text: str, y: float = 20) -> str:
    return f'<g font-size="13" font-weight="600">{_text(16, y, text, colour="#0f172a")}</g>'


def _text(x: float, y: float, text: str, anchor: str = "start", colour: str = "#475569") -> str:
    place = f'x="{x:g}" y="{y + 4:g}" text-anchor="{anchor}"'
    return f'<text {place} fill="{colour}">{as_html(text)}</text>'


def _line(x1: float, y1: float, x2: float, y2: float, colour: str = "#e2e8f0") -> str:
    return f'<line x1="{x1}" y1="{y1}" x2="{x2}" y2="{y2}" stroke="{colour}"/>'


def _bar(start: float, stop: float, middle: float, colour: str) -> str:
    size = f'width="{max(stop - start, 1):.1f}" height="14"'
    return f'<rect x="{start}" y="{middle - 7}" {size} rx="2" fill="{colour}"/>'
