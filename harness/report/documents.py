"""A report as JSON or CSV, for other programs."""

import csv
import dataclasses
import io
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from harness.logs.text import plain
from harness.report import bottleneck, formatting
from harness.report.contents import Report
from harness.report.summary import Summary

VERSION = 1

# A spreadsheet runs a cell that begins with one of these.
_FORMULA_STARTS = ("=", "+", "-", "@")


def as_json(report: Report) -> str:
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
    return json.dumps(_finite({"version": VERSION, **content}), indent=2, allow_nan=False)


def as_csv(report: Report) -> str:
    """A row for each run. Columns that depend on the logs come last."""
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
    entry["slowest_rank"] = entry["slowest_rank"] or dict.fromkeys(("rank", "delay", "input_wait"))
    entry["scaling"] = entry["scaling"] or dict.fromkeys(
        ("efficiency", "reference", "reference_ranks")
    )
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
    """JSON has no NaN or infinity."""
    if isinstance(value, Mapping):
        return {key: _finite(member) for key, member in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
