"""What all of harness's HTML pages share. A page needs no other file and no network."""

import base64
import hashlib
import json
import re
from collections.abc import Iterable, Sequence
from html import escape
from importlib import resources

from plotly.offline import get_plotlyjs

from harness.logs.text import plain
from harness.report.charts import Chart
from harness.version import __version__


def document(heading: str, subject: str, body: Iterable[str], footer: str) -> str:
    """Returns a whole page, with its styles, scripts and Plotly embedded.

    Args:
        heading: The kind of page, as plain text.
        subject: What this one is about, as plain text.
        body: The page's parts, as HTML.
        footer: Sentences that explain the page, as plain text.
    """
    own = resources.files("harness.report")
    scripts = [get_plotlyjs(), (own / "page.js").read_text(encoding="utf-8")]
    # Only these two scripts may run, and nothing may be fetched.
    hashes = " ".join(f"'sha256-{_digest(script)}'" for script in scripts)
    policy = f"default-src 'none'; script-src {hashes}; style-src 'unsafe-inline'; img-src data:"
    return f"""<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{text(heading)}: {text(subject)}</title>
<style>{(own / "page.css").read_text(encoding="utf-8")}</style>
</head>
<body>
<main>
<h1>{text(heading)} <span>{text(subject)}</span></h1>
{"".join(body)}
<footer>{text(footer)} Drag in a chart to zoom, and double-click to return. Made by harness
{__version__}.</footer>
</main>
{"".join(f"<script>{script}</script>" for script in scripts)}
</body>
</html>
"""


def text(words: str) -> str:
    """Returns plain text as HTML, with its control characters as backslash escapes."""
    return escape(plain(words))


def with_flags_marked(sentence: str) -> str:
    """Returns a sentence as HTML, in which its flags are set as code."""
    return re.sub(r"--\w+(=[\d:]+)?", r"<code>\g<0></code>", text(sentence))


def figures(charts: Sequence[Chart]) -> str:
    """Returns charts as a grid in HTML. The page's script draws them."""
    drawn = "".join(
        f"<figure><figcaption>{text(chart.title)} <small>{text(chart.remark)}</small>"
        f'</figcaption><div data-figure="{_attribute(chart)}"></div></figure>'
        for chart in charts
    )
    return f'<div class="charts">{drawn}</div>'


def _attribute(chart: Chart) -> str:
    return escape(json.dumps(chart.figure, separators=(",", ":"), allow_nan=False))


def _digest(script: str) -> str:
    return base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
