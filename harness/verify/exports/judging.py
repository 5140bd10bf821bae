"""Decides whether one output of the second model is that of the first."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from harness.cli.flagset import Flags
from harness.export.comparison import TOLERANCE
from harness.verify.exports.flags import Pair
from harness.verify.exports.sides import Side
from harness.verify.outcome import Verdict

# The largest relative error that passes by default, for the narrowest type of either model.
_MAX_ERRORS = {"int8": 0.1, "float16": 0.01}
_MIN_AGREEMENT = 0.9
# Rounding can change a decision between two tied scores, but not more than this share of them.
RARE = 0.01
# Models add -10000 or less to the scores of masked positions.
_MASKED = -9000
_SCORES = re.compile(r"logit|prob|score|softmax|pred", re.IGNORECASE)


class Case(NamedTuple):
    """The values of one output, or of all outputs by name, that the models gave for an example."""

    label: str
    first: Any
    second: Any


@dataclass(frozen=True)
class Rule:
    """What counts as the same.

    Attributes:
        max_error: The largest relative error, or None if only rounding may differ.
        min_agreement: The least share of decisions that must agree, or None for all of them.
        cause: Why more than rounding is allowed.
    """

    max_error: float | None
    min_agreement: float | None
    cause: str

    @classmethod
    def of(cls, sides: Sequence[Side], flags: Flags) -> "Rule":
        """Returns the rule that the flags give, or else the one that suits the models' types."""
        precisions: list[str] = [side.precision for side in sides]
        narrowest = next((x for x in _MAX_ERRORS if x in precisions), "")
        error, agreement, cause = flags.max_error, flags.min_agreement, "--max_error"
        if error is None:
            error, cause = _MAX_ERRORS.get(narrowest), narrowest
        if agreement is None and error is not None:
            agreement = _MIN_AGREEMENT
        return cls(error, agreement, cause)

    def __str__(self) -> str:
        agreement = "all" if self.min_agreement is None else f"{100 * self.min_agreement:g}% of"
        error = (
            f"no value may differ by more than {TOLERANCE:g} of its output's largest"
            if self.max_error is None
            else f"for {self.cause}, the relative error may be {self.max_error:g}"
        )
        return f"{error}, and {agreement} classes and detections must agree"


@dataclass
class Judged:
    """The comparison of one output over all examples. A figure that does not apply is None.

    Attributes:
        pair: The output's names.
        verdict: The result.
        reason: A sentence that gives the cause of any other verdict than a match.
        largest: The largest absolute difference.
        scaled: That, divided by the largest absolute value of the first model's output.
        relative: The norm of the difference over the norm of the first model's output.
        agreement: The share of equal top classes, integers, strings or detections.
        errors: For each example, the figure that the rule limits, or else the share that differs.
        is_constant: Whether the output is the same for all examples.
    """

    pair: Pair
    verdict: Verdict = Verdict.MATCH
    reason: str = ""
    largest: float | None = None
    scaled: float | None = None
    relative: float | None = None
    agreement: float | None = None
    errors: Mapping[str, float] = field(default_factory=dict)
    is_constant: bool = False

    @property
    def name(self) -> str:
        """The output's name in messages."""
        first, second = (name.removesuffix(":0") for name in self.pair)
        return first if first == second else f"{first} ({self.pair.second} in the second)"

    def fail(self, verdict: Verdict, predicate: str) -> "Judged":
        """Sets the verdict, and a reason that reads "The output NAME `predicate`."."""
        self.verdict, self.reason = verdict, f"The output {self.name} {predicate}."
        return self


def judge(pair: Pair, cases: Sequence[Case], rule: Rule, has_classes: bool = True) -> Judged:
    """Compares the values that one output has for each example.

    Without `has_classes`, its last dimension is never taken for the scores of classes.
    """
    judged = Judged(pair)
    for label, first, second in cases:
        if first.shape != second.shape or (first.dtype == object) != (second.dtype == object):
            forms = [
                f"{x.dtype.name.replace('object', 'string')} {list(x.shape)}"
                for x in (first, second)
            ]
            predicate = (
                f"is {forms[0]} in the first model and {forms[1]} in the second, for {label}"
            )
            return judged.fail(Verdict.DIFFERENT, predicate)
    if not any(case.first.size for case in cases):
        return judged.fail(Verdict.INCONCLUSIVE, "is empty for every example")
    if cases[0].first.dtype.kind in "biuO":
        return _judge_decisions(judged, cases, rule)
    judged.agreement = _top_class_agreement(pair, cases) if has_classes else None
    return _judge_numbers(judged, cases, rule)


def _judge_decisions(judged: Judged, cases: Sequence[Case], rule: Rule) -> Judged:
    """Compares an output of integers, booleans or strings."""
    wrong = {x.label: int(np.count_nonzero(x.first != x.second)) for x in cases}
    judged.errors = {x.label: wrong[x.label] / max(1, x.first.size) for x in cases}
    count, total = sum(wrong.values()), sum(case.first.size for case in cases)
    judged.agreement = 1 - count / total
    judged.is_constant = all(np.array_equal(case.first, cases[0].first) for case in cases)
    judged.is_constant &= len(cases) > 1 or len(set(cases[0].first.flat)) == 1
    return judge_agreement(judged, rule, f"differs in {count} of its {total} values")


def judge_agreement(judged: Judged, rule: Rule, predicate: str) -> Judged:
    """Fails `judged`, for the reason `predicate`, if too few of its decisions agree."""
    assert judged.agreement is not None
    if judged.agreement >= (1 if rule.min_agreement is None else rule.min_agreement):
        return judged
    if rule.min_agreement is None and judged.agreement >= 1 - RARE:
        doubt = "Rounding can do that where two scores tie; --min_agreement accepts it"
        return judged.fail(Verdict.INCONCLUSIVE, f"{predicate}. {doubt}")
    return judged.fail(Verdict.DIFFERENT, predicate)


def _judge_numbers(judged: Judged, cases: Sequence[Case], rule: Rule) -> Judged:
    """Compares an output of floats."""
    usable, undefined = [], 0
    for label, first, second in cases:
        wide = np.result_type(first.dtype, np.float64)
        first, second = first.astype(wide), second.astype(wide)
        # The huge values of masks would otherwise make any other difference look small.
        is_masked = (first.real < _MASKED) & np.isclose(first, second, TOLERANCE, 0)
        is_masked &= bool(np.any(first.real > _MASKED / 10))
        is_odd = ~(np.isfinite(first) & np.isfinite(second))
        if not np.array_equal(first[is_odd], second[is_odd], equal_nan=True):
            judged.errors = {label: np.inf}
            return judged.fail(
                Verdict.DIFFERENT, f"is NaN or infinite in only one model, for {label}"
            )
        undefined += int(np.isnan(first).sum())
        usable.append(Case(label, *(np.where(is_odd | is_masked, 0, x) for x in (first, second))))
    peak = max(float(np.abs(case.first).max(initial=0)) for case in usable)
    gaps = {x.label: float(np.abs(x.first - x.second).max(initial=0)) for x in usable}
    norms = {x.label: _norm([x.first - x.second]) for x in usable}
    error, size = _norm(list(norms.values())), _norm([case.first for case in usable])
    judged.largest = max(gaps.values())
    judged.scaled, judged.relative = _ratio(judged.largest, peak), _ratio(error, size)
    if rule.max_error is None:
        judged.errors = {label: _ratio(gap, peak) for label, gap in gaps.items()}
    else:
        judged.errors = {x: _ratio(norm, size / len(cases) ** 0.5) for x, norm in norms.items()}
    changes = _changes([case.first for case in usable])
    judged.is_constant = max(np.abs(x).max(initial=0) for x in changes) <= TOLERANCE * peak

    if rule.max_error is None and judged.scaled > TOLERANCE:
        predicate = f"differs by up to {judged.largest:.3g}, which is {judged.scaled:.2g} of its"
        return judged.fail(Verdict.DIFFERENT, f"{predicate} largest value")
    if rule.max_error is not None and judged.relative > rule.max_error:
        predicate = f"has a relative error of {judged.relative:.3g}, over the {rule.max_error:g}"
        return judged.fail(Verdict.DIFFERENT, f"{predicate} that --max_error allows")
    if undefined:
        return judged.fail(Verdict.INCONCLUSIVE, f"has {undefined} NaN values in both models")
    if judged.is_constant:
        return judged.fail(Verdict.INCONCLUSIVE, "hardly depends on these inputs")
    if error > _norm(changes) / 2:
        predicate = "differs between the models about as much as it does between the examples"
        return judged.fail(Verdict.INCONCLUSIVE, predicate)
    # Scores that agree up to rounding can have another top class only where two of them tie.
    if judged.agreement is None or rule.min_agreement is None:
        return judged
    return judge_agreement(judged, rule, f"keeps its top class in only {judged.agreement:.1%}")


def _changes(values: Sequence[Any]) -> list[Any]:
    """Returns how far each example's values lie from the mean of all examples.

    If there is only one example, or their shapes differ, the mean is that of all the values.
    """
    if len(values) > 1 and len({value.shape for value in values}) == 1:
        mean = sum(values) / len(values)
    else:
        mean = sum(value.sum() for value in values) / sum(value.size for value in values)
    return [value - mean for value in values]


def _top_class_agreement(pair: Pair, cases: Sequence[Case]) -> float | None:
    """Returns the share of equal top classes, or None if the output does not look like scores."""
    sample = cases[0].first
    if sample.ndim == 0 or sample.shape[-1] < 2 or not all(case.first.size for case in cases):
        return None
    is_distribution = (sample >= 0).all() and np.allclose(sample.sum(-1), 1, atol=0.02)
    if not (is_distribution or _SCORES.search(" ".join(pair))):
        return None
    same = [np.ravel(x.first.argmax(-1) == x.second.argmax(-1)) for x in cases]
    return float(np.concatenate(same).mean())


def _norm(values: Sequence[Any]) -> float:
    return float(np.sqrt(sum(np.sum(np.abs(value) ** 2) for value in values)))


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else np.inf if part else 0.0


def likely_cause(pair: Pair, cases: Sequence[Case], rule: Rule) -> str:
    """Returns a sentence that names a common fault which explains a difference, or else "".

    `cases` hold all outputs of both models, by name.
    """
    cases = cases[:8]

    def fits(name: str, left: Any = lambda x: x, right: Any = lambda x: x) -> bool:
        changed = [Case(x.label, left(x.first[pair.first]), right(x.second[name])) for x in cases]
        return judge(pair, changed, rule).verdict is Verdict.MATCH

    for name in cases[0].second:
        if name != pair.second and fits(name):
            return f"It equals the second model's {name}, so the outputs may be swapped."
    values = (cases[0].first[pair.first], cases[0].second[pair.second])
    if not all(x.dtype.kind == "f" and x.ndim and x.size for x in values):
        return ""
    with np.errstate(all="ignore"):
        for name, function in {"softmax": _softmax, "sigmoid": _sigmoid}.items():
            if fits(pair.second, right=function):
                return f"The second model lacks a {name} at its end."
            if fits(pair.second, left=function):
                return f"The second model has a further {name} at its end."
    return ""


def _softmax(x: Any) -> Any:
    powers = np.exp(x - x.max(-1, keepdims=True, initial=-np.inf))
    return powers / powers.sum(-1, keepdims=True)


def _sigmoid(x: Any) -> Any:
    return 1 / (1 + np.exp(-x))
