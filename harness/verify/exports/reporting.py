"""Turns the comparison of two models into an `Outcome`, with its figures, tables and chart."""

import math
from collections.abc import Sequence

from harness.cli.flagset import Flags
from harness.export.comparison import TOLERANCE
from harness.report.history import finite
from harness.verify.exports.feeding import Feed
from harness.verify.exports.judging import Judged, Rule
from harness.verify.exports.running import Results
from harness.verify.outcome import Outcome, Plot, Table, Verdict

_WORST = 10
_FIGURES = ("largest", "scaled", "relative", "agreement")


def outcome(
    feed: Feed,
    results: Results,
    judged: Sequence[Judged],
    rule: Rule,
    problems: Sequence[tuple[Verdict, str]],
    notes: Sequence[str],
    flags: Flags,
) -> Outcome:
    """Returns the result of a comparison.

    Args:
        feed: The two models, and how their inputs are paired.
        results: What running them gave.
        judged: The comparison of each output.
        rule: What counted as the same.
        problems: Each reason against a match, with the verdict that it leads to.
        notes: Sentences about how the models were run.
        flags: The flags of `harness.verify`.
    """
    problems = sorted(problems, key=lambda problem: problem[0] is not Verdict.DIFFERENT)
    verdict = problems[0][0] if problems else Verdict.MATCH
    source = "" if flags.validation_files else "random "
    on = f"{results.examples} {source}example{'s' * (results.examples != 1)}"
    within = "up to rounding" if rule.max_error is None else f"within the limit for {rule.cause}"
    summary = {
        Verdict.MATCH: f"The outputs agree {within} on {on}.",
        Verdict.DIFFERENT: f"The outputs do not agree {within} on {on}.",
        Verdict.INCONCLUSIVE: f"The {on} cannot show whether the models agree.",
    }[verdict]
    worst = _worst(judged)
    sides = list(zip(("first", "second"), (feed.first, feed.second), results.seconds, strict=True))
    figures = _figures(judged, worst)
    for which, side, seconds in sides:
        figures[f"{which.capitalize()} model"] = (
            f"{side.kind}, {side.precision}, {side.size_bytes / 1e6:,.3f} MB; "
            f"{1000 * seconds:,.2f} ms for a batch of {side.batch_size or 1} in {side.runtime}"
        )
    details = {
        "examples": results.examples,
        "validation_files": flags.validation_files,
        "rule": {"max_error": rule.max_error, "min_agreement": rule.min_agreement},
        "inputs": [{"first": x.first.key, "second": x.second.key} for x in feed.links],
        "outputs": [
            {**x.pair._asdict(), "verdict": x.verdict.value}
            | {name: finite(getattr(x, name)) for name in _FIGURES}
            for x in judged
        ],
        "worst_examples": [{"example": x, "output": y, "error": finite(e)} for e, x, y in worst],
    }
    for which, side, seconds in sides:
        details[which] = {
            **{"path": str(side.path), "format": side.kind, "precision": side.precision},
            **{"runtime": side.runtime, "size_bytes": side.size_bytes},
            **{"latency_ms": 1000 * seconds, "batch_size": side.batch_size or 1},
        }
    return Outcome(
        "models",
        f"{feed.first.path} and {feed.second.path}",
        verdict,
        summary,
        [reason for _, reason in problems],
        figures,
        [f"The rule: {rule}.", *notes],
        _plots(judged, rule),
        _tables(feed, judged, worst),
        details,
    )


def _worst(judged: Sequence[Judged]) -> list[tuple[float, str, str]]:
    """Returns the error, the label and the worst output of the examples that differ most."""
    found: dict[str, tuple[float, str, str]] = {}
    errors = ((error, label, x.name) for x in judged for label, error in x.errors.items() if error)
    for entry in sorted(errors, reverse=True):
        found.setdefault(entry[1], entry)
    return list(found.values())[:_WORST]


def _figures(judged: Sequence[Judged], worst: Sequence[tuple[float, str, str]]) -> dict[str, str]:
    figures = {}
    if numeric := [x for x in judged if x.scaled is not None]:
        top = max(numeric, key=lambda x: x.scaled or 0)
        figures["Largest difference"] = (
            f"{top.largest:.3g} in {top.pair.first}, or {top.scaled:.2g} of its largest value"
        )
        figures["Relative error"] = f"{max(x.relative or 0 for x in numeric):.2g}"
    if shares := [
        f"{x.agreement:.1%} in {x.pair.first}" for x in judged if x.agreement is not None
    ]:
        figures["Agreement"] = ", ".join(shares)
    if worst:
        figures["Worst examples"] = ", ".join(label for _, label, _ in worst[:3])
    return figures


def _tables(
    feed: Feed, judged: Sequence[Judged], worst: Sequence[tuple[float, str, str]]
) -> list[Table]:
    def cells(each: Judged) -> list[str]:
        numbers = ((getattr(each, x), ".1%" if x == "agreement" else ".3g") for x in _FIGURES)
        shown = ("" if x is None else format(x, form) for x, form in numbers)
        return [*each.pair, *shown, each.verdict.value]

    figures = ("Largest difference", "Of the largest value", "Relative error", "Agreement")
    tables = [
        Table(
            "Outputs",
            ("First model", "Second model", *figures, "Result"),
            list(map(cells, judged)),
            frozenset(n for n, x in enumerate(judged) if x.verdict is not Verdict.MATCH),
            "The relative error is the norm of the difference over the norm of the first model's "
            "output. The agreement is the share of equal top classes, values or detections.",
        ),
        Table(
            "Worst examples",
            ("Example", "Output", "Error"),
            [(label, name, f"{error:.3g}") for error, label, name in worst],
            remark="Examples from a file are counted from 0.",
        ),
        Table(
            "Inputs",
            ("First model", "Type and shape", "Second model", "Type and shape there"),
            [
                [cell for x in (y.first, y.second) for cell in (x.key, f"{x.dtype} {x.shape}")]
                for y in feed.links
            ],
        ),
    ]
    return [table for table in tables if table.rows]


def _plots(judged: Sequence[Judged], rule: Rule) -> list[Plot]:
    curves = {}
    for each in (x for x in judged if x.scaled is not None):
        if errors := sorted((x for x in each.errors.values() if 0 < x < math.inf), reverse=True):
            curves[each.name] = [(float(rank), error) for rank, error in enumerate(errors, 1)]
    if not curves:
        return []
    limit, measure = rule.max_error, "relative error"
    if limit is None:
        limit, measure = TOLERANCE, "largest difference over the output's largest value"
    curves["the limit"] = [(1, limit), (max(map(len, curves.values())), limit)]
    return [Plot("Error of each example", "examples, the worst first", curves, measure, True)]
