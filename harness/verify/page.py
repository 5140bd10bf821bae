"""Renders the outcome of a verification as one HTML page, to attach to a review."""

import math
from collections.abc import Sequence
from typing import Any

from harness.report import charts, shell
from harness.report.charts import Chart, Curve
from harness.report.history import finite
from harness.verify.outcome import Outcome, Plot, Table

# Curves that match lie on top of each other. So the first is a wide, pale band, and the later ones
# have other dashes and markers.
_STYLES = (
    {"line": {"width": 7}, "marker": {"size": 12}, "opacity": 0.4},
    {"line": {"width": 1.8}, "marker": {"size": 5}},
    {"line": {"dash": "dash"}, "marker": {"size": 9, "symbol": "diamond-open"}},
    {"line": {"dash": "dot"}, "marker": {"size": 11, "symbol": "square-open"}},
)
_MAX_TICKS = 7
_UNBROKEN_CHARACTERS = 28


def as_html(outcome: Outcome, time: str) -> str:
    """Returns the page. `time` says when the verification ended."""
    plots = [_chart(plot) for plot in outcome.plots if any(plot.curves.values())]
    body = [
        _verdict(outcome),
        shell.figures(plots) if plots else "",
        f"<h2>Notes</h2>{_sentences('ul', outcome.notes)}" if outcome.notes else "",
        *(_table(table) for table in outcome.tables if table.rows),
    ]
    return shell.document("Verification", outcome.subject, body, f"Compared at {time}.")


def _verdict(outcome: Outcome) -> str:
    figures = "".join(
        f"<div><dt>{shell.text(label)}</dt><dd>{shell.text(value)}</dd></div>"
        for label, value in outcome.figures.items()
    )
    verdict = outcome.verdict.value
    return f"""<article class="outcome {verdict}">
<p><strong>{verdict.capitalize()}</strong> {shell.with_flags_marked(outcome.summary)}</p>
{_sentences("ol", outcome.findings)}
{figures and f"<dl>{figures}</dl>"}
</article>"""


def _sentences(tag: str, sentences: Sequence[str]) -> str:
    items = "".join(f"<li>{shell.with_flags_marked(x)}</li>" for x in sentences)
    return items and f'<{tag} class="sentences">{items}</{tag}>'


def _table(table: Table) -> str:
    heads = "".join(f"<th>{shell.text(name)}</th>" for name in table.columns)
    rows = "".join(
        ('<tr class="failed">' if number in table.failed else "<tr>")
        + f"<th>{shell.text(name)}</th>{''.join(map(_cell, cells))}</tr>"
        for number, (name, *cells) in enumerate(table.rows)
    )
    count, choice = "", ""
    if table.failed:
        count = f'<small class="failed">{len(table.failed):,} of {len(table.rows):,} failed</small>'
    if 0 < len(table.failed) < len(table.rows):
        choice = '<label><input type="checkbox"> Show only the failed rows</label>'
    remark = table.remark and f'<p class="note">{shell.text(table.remark)}</p>'
    return (
        f'<section class="listing">{choice}<h2>{shell.text(table.title)}{count}</h2>{remark}'
        f'<div class="sheet"><table><thead><tr>{heads}</tr></thead><tbody>{rows}</tbody></table>'
        "</div></section>"
    )


def _cell(text: str) -> str:
    tag = '<td class="long">' if len(text) > _UNBROKEN_CHARACTERS else "<td>"
    return f"{tag}{shell.text(text)}</td>"


def _chart(plot: Plot) -> Chart:
    # Points are not averaged, as they are in a training report, since that would hide an outlier.
    curves = {
        name: [(float(x), finite(float(y))) for x, y in points if math.isfinite(x)]
        for name, points in plot.curves.items()
    }
    traces = [_trace(name, number, curve) for number, (name, curve) in enumerate(curves.items())]
    places = sorted({x for curve in curves.values() for x, _ in curve})
    across: dict[str, Any] = {"title": {"text": charts.label(plot.axis)}}
    if len(places) <= _MAX_TICKS and all(x.is_integer() for x in places):
        across["tickvals"] = places  # Plotly would put ticks between the updates.
    up = _make_logarithmic(traces) if plot.is_logarithmic else {}
    remarks = [plot.remark]
    if any(y is None for curve in curves.values() for _, y in curve):
        remarks.append("a gap is a NaN or an infinity")
    layout = {"xaxis": across, "yaxis": up, "showlegend": True}
    return Chart(plot.title, "; ".join(filter(None, remarks)), {"data": traces, "layout": layout})


def _trace(name: str, number: int, curve: Curve) -> dict[str, Any]:
    trace = charts.trace(name, number, curve)
    style: dict[str, Any] = _STYLES[min(number, len(_STYLES) - 1)]
    return {**trace, **style, "line": {**trace["line"], **style["line"]}}


def _make_logarithmic(traces: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Returns a logarithmic axis with a tick for 0, and moves the traces' zeros to that tick.

    Plotly would leave the zeros out, though an error of exactly 0 is the best result.
    """
    values = [y for trace in traces for y in trace["y"] if y is not None]
    if any(y < 0 for y in values) or not any(values):
        return {"rangemode": "tozero"}
    powers = [min(max(math.log10(y), -250), 250) for y in values if y]
    low, high = math.floor(min(powers)), math.ceil(max(powers))
    stride = math.ceil((high - low + 1) / _MAX_TICKS)
    ticks = {10.0**power: f"{10.0**power:.0e}" for power in range(low, high + stride, stride)}
    if 0 in values:
        ticks[zero := 10.0 ** (low - stride)] = "0"
        for trace in traces:
            trace["customdata"], trace["hovertemplate"] = trace["y"], "%{customdata:.5~g}"
            trace["y"] = [zero if y == 0 else y for y in trace["y"]]
    ends = [math.log10(min(ticks)) - stride / 4, math.log10(max(ticks)) + stride / 4]
    return {"type": "log", "range": ends, "tickvals": list(ticks), "ticktext": list(ticks.values())}
