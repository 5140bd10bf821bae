"""Compares two models: loads them, runs both on the same inputs, and judges each output."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from harness.cli.flagset import Flags
from harness.errors import InputError
from harness.verify.exports import (
    detections,
    feeding,
    judging,
    loading,
    pairing,
    reporting,
    running,
)
from harness.verify.exports.flags import Pair, pairs
from harness.verify.exports.judging import Case, Judged, Rule
from harness.verify.exports.sides import Side
from harness.verify.outcome import Outcome, Verdict

_OUTPUTS = "output_node_names"


def decide(first: Path, second: Path, flags: Flags, reference_python: Path | None) -> Outcome:
    """Does the work of `comparing.compare`, which describes the arguments."""
    with loading.opened(first, second, flags, reference_python) as sides:
        given = pairing.given(pairs(flags, _OUTPUTS), sides[0].outputs, sides[1].outputs, _OUTPUTS)
        feed = feeding.connect(sides[0], sides[1], flags)
        examples = (feeding.read if flags.validation_files else feeding.make)(feed, flags)
        results = running.run(feed, examples)
    notes = [*sides[0].notes, *sides[1].notes, *results.notes]
    for side in (side for side in sides if side.constants):
        fed = ", ".join(f"{name}={value:g}" for name, value in side.constants.items())
        notes.append(f"{side.path} was fed {fed}.")
    if not flags.validation_files:
        notes.append(
            f"The inputs were random: {feeding.describe(feed, examples)}. Real ones, in "
            "--validation_files, show more, above all of a quantized model."
        )
    paired = given or _paired(sides, results.cases[0])
    rule = Rule.of(sides, flags)
    judged = list(_judged(sides, paired, results.cases, rule, flags.transpose_images, notes))
    _allow_for_randomness(judged, sides, results)
    problems: list[tuple[Verdict, str]] = []
    problems += [(x.verdict, x.reason) for x in judged if x.verdict is not Verdict.MATCH]
    problems += [(Verdict.DIFFERENT, results.failure)] * bool(results.failure)
    problems += _doubts(sides, paired, judged, bool(given), notes)
    return reporting.outcome(feed, results, judged, rule, problems, notes, flags)


def _paired(sides: Sequence[Side], case: Case) -> list[Pair]:
    """Pairs the outputs by name, or else by the shapes that they have in one example."""

    def fits(a: str, b: str) -> bool:
        first, second = case.first[a], case.second[b]
        kinds = {x.dtype.kind.replace("u", "i") for x in (first, second)}
        return first.shape == second.shape and len(kinds) == 1

    found = pairing.complete([], sides[0].outputs, sides[1].outputs, fits, _OUTPUTS)
    if not found:
        listed = (", ".join(f"{k} {list(x.shape)}" for k, x in run.items()) for run in case[1:])
        raise InputError(
            "no output of the first model ({}) has the name or the shape of one of the second "
            "({}). Pair them with --{}=FIRST=SECOND.".format(*listed, _OUTPUTS)
        )
    return found


def _judged(
    sides: Sequence[Side],
    paired: Sequence[Pair],
    cases: Sequence[Case],
    rule: Rule,
    may_transpose: bool,
    notes: list[str],
) -> Iterator[Judged]:
    """Yields the judgement of each pair of outputs. It may add to `notes`."""
    names = {x: [*sides[0].outputs[x.first], *sides[1].outputs[x.second]] for x in paired}
    if where := detections.layout(names, cases):
        overall, aligned = detections.judge(where, cases, rule)
        yield overall
        yield from (judging.judge(*each, rule, has_classes=False) for each in aligned.items())
        paired = [x for x in paired if x not in (*where[:4], *where.others)]
    for pair in paired:
        values = [Case(x.label, x.first[pair.first], x.second[pair.second]) for x in cases]
        fitted = [_fitted(case, may_transpose) for case in values]
        judged = judging.judge(pair, fitted, rule)
        if (shapes := [list(x[0].second.shape) for x in (values, fitted)])[0] != shapes[1]:
            notes.append(f"The second model's {pair.second} is {shapes[0]}, and not {shapes[1]}.")
        if judged.verdict is Verdict.DIFFERENT:
            judged.reason = f"{judged.reason} {judging.likely_cause(pair, cases, rule)}".strip()
        yield judged


def _fitted(case: Case, may_transpose: bool) -> Case:
    """Gives the second value the first's shape, if only its layout or dimensions of 1 differ."""
    label, first, second = case
    if first.shape == second.shape:
        return case
    for axes in feeding.LAYOUT_CHANGES if may_transpose and second.ndim == 4 else ():
        if second.transpose(axes).shape == first.shape:
            return Case(label, first, second.transpose(axes))
    if np.squeeze(first).shape == np.squeeze(second).shape:
        return Case(label, first, second.reshape(first.shape))
    return case


def _allow_for_randomness(
    judged: Sequence[Judged], sides: Sequence[Side], results: running.Results
) -> None:
    """Changes the judgements of the outputs that one of the models does not repeat."""
    for each in judged:
        is_whole = each.pair.first not in sides[0].outputs
        in_first, in_second = (
            name in unsteady or (is_whole and bool(unsteady))
            for name, unsteady in zip(each.pair, results.unsteady, strict=True)
        )
        if in_first or any(side.is_random for side in sides):
            which = "first" if in_first or sides[0].is_random else "second"
            remedy = "Name a tensor before its random ops in --output_node_names"
            each.fail(Verdict.INCONCLUSIVE, f"may be random in the {which} model. {remedy}")
        elif in_second:
            cause = "It may have dropout that was left on"
            each.fail(Verdict.DIFFERENT, f"changes from run to run in the second model. {cause}")


def _doubts(
    sides: Sequence[Side],
    paired: Sequence[Pair],
    judged: Sequence[Judged],
    were_chosen: bool,
    notes: list[str],
) -> list[tuple[Verdict, str]]:
    """Returns the reasons why equal outputs would not show a match. It may add to `notes`."""
    doubts = []
    if were_chosen:
        notes.append("Only the outputs in --output_node_names were compared.")
    rest = pairing.unpaired(paired, sides[0].outputs, sides[1].outputs)
    for which, lone in zip(("first", "second"), rest, strict=True):
        if lone and not were_chosen:
            doubts.append(
                f"The {which} model's {', '.join(lone)} has no partner in the other. To compare "
                f"only the rest, pass {pairing.as_flag(_OUTPUTS, paired)}"
            )
    constant = [x.name for x in judged if x.is_constant and x.verdict is Verdict.MATCH]
    if constant:
        said = f"{', '.join(constant)} is the same for every example."
        (doubts if all(x.is_constant for x in judged) else notes).append(f"The output {said}")
    return [(Verdict.INCONCLUSIVE, doubt) for doubt in doubts]
