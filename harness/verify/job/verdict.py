"""Turns the runs of a job into a verdict, with a sentence for each difference."""

import math
from collections.abc import Iterator, Sequence

from harness.verify.job import first_values, inputs
from harness.verify.job.changes import CLOSE, Changes, Gap
from harness.verify.job.history import Runs, length
from harness.verify.job.parting import Parting
from harness.verify.outcome import Verdict

_NAMED = 4
# If the noise excuses this share of the change of the weights, agreement shows nothing.
_BLIND = 0.5
_UNSEEDED = " If the script draws from a generator of its own, or in threads, give that a seed."


def share(value: float) -> str:
    """Returns a share as text: in percent, unless it is tiny."""
    if not math.isfinite(value):
        return "all"
    if value >= 1e-3:
        return f"{100 * value:.3g}%"
    return f"{value:.0e}".replace("e-0", "e-") if value else "0"


def counted(count: int, noun: str) -> str:
    """Returns a count with its noun, such as "1 update" or "2 updates"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(names: Sequence[str]) -> str:
    """Returns the first few names, and the count of the rest."""
    rest = f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else ""
    return ", ".join(names[:_NAMED]) + rest


class Judgement:
    """Everything that the comparison of a job's runs shows.

    Args:
        runs: The runs. The reference has made at least one update.
        failure: How our run failed, if it did.

    Attributes:
        changes: The gaps of the losses and the variables.
        first_values: How each variable's first values differ, by its index in the reference.
        inputs: The inputs that were replayed.
        first_update: The first update in which a loss or a variable differs, or None.
        calm_updates: For how many updates the reference stays close to itself.
        unshared: The inputs and random ops that could not be given the same values.
    """

    def __init__(self, runs: Runs, failure: str = "") -> None:
        self.runs, self._failure = runs, failure
        self.changes, self.inputs = Changes(runs), inputs.paired(runs)
        self.first_values = first_values.differences(runs)
        self._differences = self.changes.differences()
        differing = [*self._differences, *(x for x in self.changes.losses if x.is_different)]
        self.first_update = min((x.update for x in differing), default=None)
        self.calm_updates = self.changes.calm_updates()
        both = (x.notes.data["unshared"] for x in (runs.ours, runs.reference))
        self.unshared: list[str] = next(filter(None, both), [])

    def name(self, index: int) -> str:
        """Returns the name of a variable of the reference."""
        return self.runs.reference.labels[index]

    def first_differences(self) -> list[Gap]:
        """Returns the gaps of the variables that differ in `first_update`, the largest first."""
        return [x for x in self._differences if x.update == self.first_update]

    def first_loss_differences(self) -> list[Gap]:
        """Returns the gaps of the losses that differ in `first_update`."""
        return [x for x in self.changes.losses if x.is_different and x.update == self.first_update]

    def may_be_a_tie(self) -> bool:
        """Returns whether the two sides part as they do when one takes another branch at a tie.

        That changes the weights in no regular way, and a loss only once the weights have drifted.
        """
        if not self.first_update or self.verdict()[0] is not Verdict.DIFFERENT:
            return False
        if any([self._failure, *self._structural_findings(), *self._hidden_findings()]):
            return False
        before = self.changes.in_update(self.first_update - 1)
        drift = self.changes.median(before, [x.share(x.error) for x in before])
        if not all(x.share(x.error) <= drift for x in self.first_loss_differences()):
            return False
        firsts = self.first_differences()
        return all(math.isfinite(x.error) and x.size and not x.pattern for x in firsts)

    def trained(self) -> list[int]:
        """Returns the indices of the variables that the reference trains."""
        return [i for i, x in enumerate(self.runs.reference.variables) if x["is_trained"]]

    def compared(self) -> list[int]:
        """Returns the trained variables that both sides have, and that the reference changed."""
        gaps = self.changes.variables
        return [i for i in self.trained() if any(x.size for x in gaps.get(i, ()))]

    def idle_weights(self) -> list[str]:
        """Returns the weights that did not change. Keras may not have taken their gradients yet."""
        described = self.runs.reference.variables
        return [
            self.name(index)
            for index, gaps in sorted(self.changes.variables.items())
            if described[index]["is_trained"]
            or ("values" in described[index] and "float" in described[index]["dtype"])
            if not any(x.size for x in gaps)
        ]

    def smallest_fault(self) -> float:
        """Returns the share of the median weight's first change by which it may differ and pass."""
        return next(filter(None, self._allowed_shares()), 0.0)

    def _allowed_shares(self) -> Iterator[float]:
        for gaps in map(self.changes.in_update, range(1, self.runs.updates + 1)):
            yield self.changes.median(gaps, [x.share(x.allowed) for x in gaps])

    def _most_excused(self) -> float:
        """Returns the largest share of a change that may pass, unless ours is close regardless."""
        shares = [0.0]
        for update, allowed in enumerate(self._allowed_shares(), 1):
            gaps = self.changes.in_update(update)
            if self.changes.median(gaps, [x.share(x.error) for x in gaps]) > CLOSE:
                shares.append(allowed)
        return max(self.smallest_fault(), *shares)

    def verdict(self) -> tuple[Verdict, str]:
        """Returns the verdict, and a sentence with its reason."""
        runs, first, calm = self.runs, self.first_update, self.calm_updates
        updates = counted(runs.updates, "update")
        if self._failure:
            return Verdict.DIFFERENT, "The script runs on the reference, and fails under harness."
        if first and first <= calm + 1 and not self.unshared:
            return Verdict.DIFFERENT, f"The two sides part in update {first}."
        if any(self._structural_findings()):
            return Verdict.DIFFERENT, "The two sides do not build or train the same model."
        if any(self._hidden_findings()):
            return (
                Verdict.DIFFERENT,
                "The two sides start from other values, or read other batches.",
            )
        if first and self.unshared:
            return Verdict.INCONCLUSIVE, (
                f"The two sides part in update {first}, but they could not be given the same "
                f"values for {listed(self.unshared)}."
            )
        if not all(map(math.isfinite, self._reference_losses())):
            return Verdict.INCONCLUSIVE, "The loss on the reference is not finite. Lower the rate."
        if spoilt := self._not_finite():
            return Verdict.INCONCLUSIVE, (
                f"Training on the reference makes {listed(spoilt)} not finite. Lower the rate."
            )
        if calm < runs.updates and self.unshared:
            return Verdict.INCONCLUSIVE, (
                f"In update {calm + 1} the reference parts from itself. Its runs could not be "
                f"given the same values for {listed(self.unshared)}."
            )
        if calm < runs.updates or runs.updates < runs.reference.updates:
            remedy = f" Pass --updates={calm} to judge only those before." if calm else _UNSEEDED
            return Verdict.INCONCLUSIVE, (
                f"In update {calm + 1} the reference parts from itself when its weights change in "
                f"their last bit, so a fault could hide in its noise.{remedy}"
            )
        if not self.compared():
            return Verdict.INCONCLUSIVE, (
                f"No trained variable changed in {updates}. Raise --updates, or the rate."
            )
        if (excused := self._most_excused()) > _BLIND:
            return Verdict.INCONCLUSIVE, (
                f"The reference's runs differ so much from each other that a fault of "
                f"{share(excused)} of an update could hide in that.{_UNSEEDED}"
            )
        count = counted(len(self.changes.variables), "variable")
        agreeing = f"the losses and {count}" if self.changes.losses else count
        summary = f"Over {updates}, {agreeing} agree to within the noise."
        if idle := len(self.idle_weights()):
            summary += f" That leaves {counted(idle, 'weight')} that these updates do not train."
        return Verdict.MATCH, summary

    def _not_finite(self) -> list[str]:
        """Returns the weights that start finite on the reference, and end otherwise."""
        reference = self.runs.reference
        spoilt = (i for i in self.trained() if reference.not_finite(i, reference.updates))
        return [self.name(i) for i in spoilt if math.isfinite(reference.variables[i].get("std", 0))]

    def _reference_losses(self) -> Iterator[float]:
        for update in range(1, self.runs.reference.updates + 1):
            yield from self.runs.reference.losses(update)

    def findings(self, parting: Parting | None) -> list[str]:
        """Returns a sentence for each difference, the most telling first."""
        failure = [f"Under harness {self._failure}"] if self._failure else []
        changes = list(self._change_findings())
        changes[1:1] = [_parting_finding(parting)] if parting else []
        return [*failure, *self._structural_findings(), *changes, *self._hidden_findings()]

    def _structural_findings(self) -> Iterator[str]:
        reference, ours = self.runs.reference, self.runs.ours
        if self._failure:
            return
        # Our run is stopped as it begins an update that the reference did not make.
        if (begun := len(ours.notes.data["updates"])) != reference.updates:
            made = "more" if begun > reference.updates else f"{begun:,}"
            yield f"The reference makes {counted(reference.updates, 'update')}, and harness {made}."
        if not ours.updates:
            return
        missing = [self.name(i) for i in self.trained() if i not in ours.index_of]
        if missing and ours.updates == reference.updates:
            yield f"Under harness nothing has the place and shape of {listed(missing)}."
        added = [x["name"] for x in ours.variables if x["is_trained"] and "paired" not in x]
        if added:
            yield f"On the reference nothing has the place and shape of {listed(added)}."

    def _change_findings(self) -> Iterator[str]:
        if firsts := self.first_differences():
            count = f"{len(firsts):,} of {counted(len(self.changes.variables), 'variable')}"
            names = listed([self.name(x.index) for x in firsts])
            yield f"In update {self.first_update}, {count} changed differently: {names}."
            trained = [x for x in firsts if x.index in self.trained()]
            yield self._gap_finding((trained or firsts)[0])
        if gap := next((x for x in self.changes.losses if x.is_different), None):
            theirs, ours = (
                x.losses(gap.update)[gap.index] for x in (self.runs.reference, self.runs.ours)
            )
            yield (
                f"In update {gap.update}, the loss is {ours:.7g}, and on the reference "
                f"{theirs:.7g}. Its noise is {gap.noise:.1g}."
            )
        if later := [self.name(x.index) for x in self._differences if x not in firsts]:
            yield f"Later updates also differ in {listed(later)}."

    def _gap_finding(self, gap: Gap) -> str:
        name = self.name(gap.index)
        if not math.isfinite(gap.error):
            return f"{name} has values that are not finite on one side only."
        if not gap.size:
            return f"{name} changes under harness, and not on the reference."
        if not length(self.runs.ours.change(self.changes.ours[gap.index], gap.update)):
            return f"{name} changes on the reference, and not under harness."
        how = gap.pattern or f"{share(gap.share(gap.error))} off the reference's"
        return f"The change of {name} is {how}. Its noise is {share(gap.share(gap.noise))}."

    def _hidden_findings(self) -> Iterator[str]:
        """Yields the differences that the replay would hide: in first values, and in batches."""
        for index, text in self.first_values.items():
            yield f"The variable {self.name(index)} {text}."
        yield from inputs.kinds_differ(self.runs)
        for entry in self.inputs:
            if text := entry.difference():
                yield f"The input {entry.name} {text}."


def _parting_finding(parting: Parting) -> str:
    start = "The first op that differs is" if parting.is_exact else "They part at or before"
    line = f", from {parting.line}" if parting.line else ""
    values = ""
    if parting.values:
        values = " It gives {:.7g}, and on the reference {:.7g}.".format(*parting.values)
    return f"{start} {parting.name} ({parting.type}){line}.{values}"
