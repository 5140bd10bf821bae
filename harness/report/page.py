"""Renders a report as one self-contained HTML page, which needs no other file and no network."""

from collections.abc import Sequence
from html import escape

from harness.report import bottleneck, charts, formatting, shell
from harness.report.charts import Chart
from harness.report.contents import Report
from harness.report.summary import Summary


def as_html(report: Report) -> str:
    """Returns the report as an HTML page, with its styles, scripts and Plotly embedded."""
    names = [shell.text(run.name) for run in report.runs]
    title = report.runs[0].name if len(names) == 1 else f"{len(names)} runs"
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
    footer = "A dash means that the log does not hold the figure."
    return shell.document("Training report", title, body, footer)


def _card(number: int, run: Summary) -> str:
    trains = run.train.throughput or not run.eval.throughput
    speed = run.train if trains else run.eval
    unit = f"{shell.text(run.unit or 'examples')}/s" + ("" if trains else " in evaluation")
    figures = {
        unit: formatting.figure(speed.throughput),
        "of peak": formatting.percent(run.share_of_peak),
        "last loss": formatting.figure(run.loss),
    }
    ranks = f"{run.ranks} rank{'s' * (run.ranks > 1)}" if run.ranks else ""
    return f"""<article style="--run: {charts.colour(number)}">
<header><label><input type="checkbox" data-run="{number}" checked>{shell.text(run.name)}</label>
<small>{ranks}</small></header>
<dl>{"".join(f"<div><dt>{label}</dt><dd>{x}</dd></div>" for label, x in figures.items())}</dl>
{_time_bar(run)}
<p>{shell.with_flags_marked(bottleneck.sentence(run))}</p>
{"".join(f'<p class="note">{shell.text(note)}</p>' for note in run.notes)}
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
    return f"<h2>{title}</h2>{shell.figures(found)}" if found else ""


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
