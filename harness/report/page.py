"""Renders a report as one self-contained HTML page, which needs no other file and no network."""

import base64
import hashlib
import json
import re
from collections.abc import Sequence
from html import escape
from importlib import resources

from plotly.offline import get_plotlyjs

from harness.logs.text import plain
from harness.report import bottleneck, charts, formatting
from harness.report.charts import Chart
from harness.report.contents import Report
from harness.report.summary import Summary
from harness.version import __version__


def as_html(report: Report) -> str:
    """Returns the report as an HTML page, with its styles, scripts and Plotly embedded."""
    own = resources.files("harness.report")
    scripts = [get_plotlyjs(), (own / "page.js").read_text(encoding="utf-8")]
    # Only these two scripts may run, and nothing may be fetched.
    hashes = " ".join(f"'sha256-{_digest(script)}'" for script in scripts)
    policy = f"default-src 'none'; script-src {hashes}; style-src 'unsafe-inline'; img-src data:"
    names = [_text(run.name) for run in report.runs]
    title = names[0] if len(names) == 1 else f"{len(names)} runs"
    flags = formatting.flags(report)
    body = [
        *(
            f'<p class="verdict {"failed" if change.is_regression else "passed"}">'
            f"{escape(formatting.verdict(change, report.max_slowdown or 0))}</p>"
            for change in report.changes
        ),
        f'<div class="runs">{"".join(_card(n, run) for n, run in enumerate(report.runs))}</div>',
        _charts("Training", charts.training(report)),
        _charts("Evaluation", charts.evaluation(report)),
        _table(flags.title, names, [flags._replace(title="")]) if flags.rows else "",
        _table("Figures", names, formatting.sections(report)),
    ]
    return f"""<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Training report: {title}</title>
<style>{(own / "page.css").read_text(encoding="utf-8")}</style>
</head>
<body>
<main>
<h1>Training report <span>{title}</span></h1>
{"".join(body)}
<footer>A dash means that the log does not hold the figure. Drag in a chart to zoom, and
double-click to return. Made by harness {__version__}.</footer>
</main>
{"".join(f"<script>{script}</script>" for script in scripts)}
</body>
</html>
"""


def _digest(script: str) -> str:
    return base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()


def _text(text: str) -> str:
    return escape(plain(text))


def _with_flags_marked(sentence: str) -> str:
    return re.sub(r"--\w+(=[\d:]+)?", r"<code>\g<0></code>", _text(sentence))


def _card(number: int, run: Summary) -> str:
    trains = run.train.throughput or not run.eval.throughput
    speed = run.train if trains else run.eval
    unit = f"{_text(run.unit or 'examples')}/s" + ("" if trains else " in evaluation")
    figures = {
        unit: formatting.figure(speed.throughput),
        "of peak": formatting.percent(run.share_of_peak),
        "last loss": formatting.figure(run.loss),
    }
    ranks = f"{run.ranks} rank{'s' * (run.ranks > 1)}" if run.ranks else ""
    return f"""<article style="--run: {charts.colour(number)}">
<header><label><input type="checkbox" data-run="{number}" checked>{_text(run.name)}</label>
<small>{ranks}</small></header>
<dl>{"".join(f"<div><dt>{label}</dt><dd>{x}</dd></div>" for label, x in figures.items())}</dl>
{_time_bar(run)}
<p>{_with_flags_marked(bottleneck.sentence(run))}</p>
{"".join(f'<p class="note">{_text(note)}</p>' for note in run.notes)}
</article>"""


def _time_bar(run: Summary) -> str:
    if run.time_shares.compute is None:
        return ""
    shares = {key: share for key in formatting.SHARES if (share := getattr(run.time_shares, key))}
    parts = (f'<i class="{key}" style="flex: {share:.4f}"></i>' for key, share in shares.items())
    keys = (
        f'<li><i class="{key}"></i>{formatting.SHARES[key]} {formatting.percent(share)}</li>'
        for key, share in shares.items()
    )
    return f'<div class="bar">{"".join(parts)}</div><ul>{"".join(keys)}</ul>'


def _charts(title: str, found: Sequence[Chart]) -> str:
    figures = "".join(
        f"<figure><figcaption>{escape(chart.title)} <small>{escape(chart.remark)}</small>"
        f'</figcaption><div data-figure="{_attribute(chart)}"></div></figure>'
        for chart in found
    )
    return f'<h2>{title}</h2><div class="charts">{figures}</div>' if found else ""


def _attribute(chart: Chart) -> str:
    return escape(json.dumps(chart.figure, separators=(",", ":"), allow_nan=False))


def _table(title: str, names: Sequence[str], sections: Sequence[formatting.Section]) -> str:
    heads = "".join(
        f'<th style="--run: {charts.colour(number)}"><i></i>{name}</th>'
        for number, name in enumerate(names)
    )
    rows = []
    for heading, cells_by_label in sections:
        if heading:
            rows.append(f'<tr class="group"><th colspan="{len(names) + 1}">{heading}</th></tr>')
        for label, cells in cells_by_label.items():
            columns = "".join(f"<td>{escape(cell)}</td>" for cell in cells)
            rows.append(f"<tr><th>{escape(label)}</th>{columns}</tr>")
    return (
        f'<h2>{title}</h2><div class="sheet"><table><thead><tr><th></th>{heads}</tr></thead>'
        f"<tbody>{''.join(rows)}</tbody></table></div>"
    )
