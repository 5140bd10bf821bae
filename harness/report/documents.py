"""Formats a report as JSON or CSV, for other programs to read."""

import csv
import dataclasses
import io
import json
from collections.abc import Iterator, Mapping
from typing import Any

from harness.logs.text import plain
from harness.report import bottleneck, formatting
from harness.report.comparing import Scaling
from harness.report.contents import Report
from harness.report.summary import SlowestRank, Summary

VERSION = 1

# A spreadsheet evaluates a cell that begins with one of these as a formula.
_FORMULA_STARTS = ("=", "+", "-", "@")


def as_json(report: Report) -> str:
    """Returns the report as a JSON document: each run's figures, and the comparisons."""
    baseline = {
        "run": report.runs[0].name,
        "max_slowdown": report.max_slowdown,
        "changes": list(map(dataclasses.asdict, report.changes)),
    }
    content = {
        "runs": [_entry(run, report) for run in report.runs],
        "differing_flags": report.differing_flags,
        "baseline": baseline if report.changes else None,
    }
    return versioned_json(content)


def versioned_json(content: Mapping[str, Any]) -> str:
    """Returns `content` as indented JSON text, with the output format's number under "version".

    NaN and infinity become null.
    """
    return json.dumps(_finite({"version": VERSION, **content}), indent=2, allow_nan=False)


def as_csv(report: Report) -> str:
    """Returns the report as CSV text, with one row for each run.

    The columns for metrics, slowest ops and flags come last, since they vary with the logs.
    """
    rows = [dict(_row(run, report)) for run in report.runs]
    names = dict.fromkeys(name for row in rows for name in row)
    ordered = sorted(names, key=lambda name: name.startswith(("scores.", "slowest_ops.", "flags.")))
    writer = csv.DictWriter(text := io.StringIO(), ordered, lineterminator="\n")
    writer.writeheader()
    writer.writerows({name: _cell(value) for name, value in row.items()} for row in rows)
    return text.getvalue().removesuffix("\n")


def _entry(run: Summary, report: Report) -> dict[str, Any]:
    entry, scaled = dataclasses.asdict(run), report.scaling.get(run.name)
    for stage in (entry["train"], entry["eval"]):
        stage["latency_ms"] = {**dict.fromkeys(formatting.LATENCIES), **stage["latency_ms"]}
    return {
        **entry,
        "scaling": dataclasses.asdict(scaled) if scaled else None,
        "bottleneck": bottleneck.sentence(run),
    }


def _row(run: Summary, report: Report) -> Iterator[tuple[str, Any]]:
    entry = _finite(_entry(run, report))
    parameters = entry.pop("parameters")
    entry["notes"] = " ".join(run.notes)
    for key, kind in (("slowest_rank", SlowestRank), ("scaling", Scaling)):
        entry[key] = entry[key] or dict.fromkeys(field.name for field in dataclasses.fields(kind))
    own = {x.stage: x.slowdown for x in report.changes if x.run == run.name}
    entry["slowdown"] = {stage: own.get(stage) for stage in ("training", "evaluation")}
    yield from _flat({"version": VERSION, **entry})
    for name in report.differing_flags:
        yield f"flags.{plain(name)}", parameters.get(name)


def _flat(entry: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in entry.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield plain(prefix + key), value


def _cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        value = json.dumps(value)
    if not isinstance(value, str):
        return value
    text = plain(value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text


def _finite(value: Any) -> Any:
    """Returns a nested value with NaN and infinity replaced by None, since JSON has neither."""
    return json.loads(json.dumps(value), parse_constant=lambda name: None)
