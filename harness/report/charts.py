"""Builds the charts of the HTML report, as Plotly figures."""

import html
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from harness.logs.text import plain
from harness.report.contents import Report
from harness.report.history import finite

MAX_POINTS = 1500
MAX_SCORE_CHARTS = 36

# A palette that is safe for colour blindness. Further runs reuse it with dashed lines.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6f4bb8", "#7f7f7f")
_DASHES = ("solid", "dash", "dot", "dashdot")
_MARKED_UP_TO = 24

Curve = Sequence[tuple[float, float | None]]


class Chart(NamedTuple):
    """One chart of the HTML report: its title, a subtitle and the Plotly figure."""

    title: str
    # Shown after the title. It is usually the unit.
    remark: str
    figure: dict[str, Any]


def colour(run: int) -> str:
    """Returns the colour that the HTML report uses for the run with this index."""
    return _COLOURS[run % len(_COLOURS)]


def training(report: Report) -> list[Chart]:
    """Returns the charts of loss, learning rate, throughput and scaling efficiency of all runs."""
    units = {plain(run.unit or "examples") for run in report.runs}
    kinds = {
        "loss": ("Loss", ""),
        "learning_rate": ("Learning rate", ""),
        "rate": ("Throughput", f"{' or '.join(sorted(units))} a second"),
    }
    found: list[Chart] = []
    for key, (title, remark) in kinds.items():
        curves = [
            [(x.step, value) for x in history.points if (value := getattr(x, key)) is not None]
            for history in report.histories
        ]
        found += _chart(report, title, remark, "step", curves, from_zero=key != "loss")
    return found + list(_scaling(report))


def evaluation(report: Report) -> list[Chart]:
    """Returns a chart for each evaluation metric, with a curve for each run.

    Results whose step the log does not give are plotted in a separate chart, by their order.
    """
    found: list[Chart] = []
    for name in dict.fromkeys(name for run in report.runs for name in run.scores):
        scored = [
            [(x.step, x.values[name]) for x in history.scores if name in x.values]
            for history in report.histories
        ]
        by_step = [[(step, x) for step, x in own if step is not None] for own in scored]
        in_order = [list(enumerate((x for step, x in own if step is None), 1)) for own in scored]
        found += _chart(report, plain(name), "", "step", by_step)
        found += _chart(report, plain(name), "", "evaluation", in_order)
    return found[:MAX_SCORE_CHARTS]


def thinned(curve: Curve) -> Curve:
    """Returns a curve of (step, value) pairs, reduced to at most `MAX_POINTS` points for plotting.

    Consecutive points are averaged, and each average is placed at the last step of its group. A
    group with a NaN or an infinity gets the value None, which is drawn as a gap.
    """
    size = math.ceil(len(curve) / MAX_POINTS) or 1
    points = []
    for start in range(0, len(curve), size):
        group = curve[start : start + size]
        values = [value / len(group) for _, y in group if (value := finite(y)) is not None]
        points.append((group[-1][0], finite(sum(values)) if len(values) == len(group) else None))
    return points


def _chart(
    report: Report,
    title: str,
    remark: str,
    axis: str,
    curves: Sequence[Curve],
    from_zero: bool = False,
) -> Iterator[Chart]:
    traces = [trace(report.runs[n].name, n, thinned(x)) for n, x in enumerate(curves) if x]
    if traces:
        layout = {
            "xaxis": {"title": {"text": axis}},
            "yaxis": {"rangemode": "tozero" if from_zero else "normal"},
        }
        yield Chart(title, remark, {"data": traces, "layout": layout})


def label(text: str) -> str:
    """Returns plain text for Plotly, which reads some HTML tags in its text."""
    return html.escape(plain(text), quote=False)


def trace(name: str, run: int, curve: Curve) -> dict[str, Any]:
    """Returns a curve as a Plotly trace, in the colour of the run with this index."""
    return {
        "type": "scatter",
        "meta": run,
        "name": label(name),
        "x": [x for x, _ in curve],
        "y": [y for _, y in curve],
        "mode": "lines+markers" if len(curve) <= _MARKED_UP_TO else "lines",
        "line": {
            "color": colour(run),
            "width": 1.8,
            "dash": _DASHES[run // len(_COLOURS) % len(_DASHES)],
        },
        "marker": {"size": 6},
    }


def _scaling(report: Report) -> Iterator[Chart]:
    traces, ranks = [], set()
    for number, run in enumerate(report.runs):
        if (scaled := report.scaling.get(run.name)) and run.ranks:
            curve = [(scaled.reference_ranks, 100.0), (run.ranks, 100 * scaled.efficiency)]
            traces.append(trace(run.name, number, curve))
            ranks |= {scaled.reference_ranks, run.ranks}
    if traces:
        layout = {
            "xaxis": {"title": {"text": "ranks"}, "type": "log", "tickvals": sorted(ranks)},
            "yaxis": {"rangemode": "tozero", "ticksuffix": "%"},
        }
        remark = "throughput per rank"
        yield Chart("Scaling efficiency", remark, {"data": traces, "layout": layout})
