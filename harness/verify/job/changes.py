"""Judges how the losses and the variables changed, against the reference's own noise."""

import collections
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from harness.verify.job.history import History, Runs, Vector, length, size_of

# Two releases round in many more places than one nudge of the weights reaches.
_TIMES_NOISE, _TIMES_COARSE = 10, 2
# These shares of a change always pass. The second is for moving averages, since float32 holds
# `1 - 0.9999` only to 3 parts in 10,000, and releases compute that in different types.
_WEIGHT_FLOOR, _STATE_FLOOR, _LOSS_FLOOR = 1e-4, 5e-4, 3e-5
_EPSILONS = {"float64": 2.0**-52, "float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}
# A change that is within this many times its noise is itself only rounding.
_ALL_NOISE = 3
# An error counts as lying along a direction if the cosine is this large. With this many values,
# chance does that less than once in 100,000 times.
_ALIGNED, _MIN_ALIGNED_SIZE = 0.7, 32
# The reference has crossed a kink, such as a ReLU's, if a coarse nudge moves a change this much.
# That can reverse a small gradient, which Adam scales to a whole step. Large variables have such
# reversed steps in every run, but a small one may have a few in ours alone.
_KINK, _OUTLIERS = 0.01, 3
# Past this noise in the weights' change or in the loss, a fault could hide in what is allowed.
CALM_WEIGHTS, CALM_LOSS = 0.05, 1e-3
# The nudged run alone may cross a kink. If every change of ours is this close to the reference's,
# nothing hides in that noise, and only this many times as much is taken for chaos.
CLOSE, _TIMES_CALM = 1e-3, 5


@dataclass(frozen=True)
class Gap:
    """How far a variable's change, or a loss, is from the reference's after one update.

    Attributes:
        index: The variable's index in the reference, or the loss's place in the update.
        update: The update, counted from 1.
        size: The norm of the reference's change since its start, or the size of the loss.
        error: The norm of the difference from the reference.
        noise: The same for the reference against itself, with its weights nudged.
        allowed: The largest error that passes.
        pattern: What the error looks like, if it is too regular to be noise.
    """

    index: int
    update: int
    size: float
    error: float
    noise: float
    allowed: float
    pattern: str = ""

    @property
    def is_different(self) -> bool:
        """Whether the error is more than noise."""
        return bool(self.pattern) or not self.error <= self.allowed

    @property
    def is_all_noise(self) -> bool:
        """Whether the reference's own change is only rounding, as where the true gradient is 0."""
        return self.noise > 0 and self.size <= _ALL_NOISE * self.noise

    def share(self, value: float) -> float:
        """Returns `value` as a share of the reference's change."""
        return value / self.size if self.size else math.inf if value else 0.0


class Changes:
    """The gaps of all variables and losses, in each update that all runs made.

    Attributes:
        variables: Each paired variable's gaps, in the order of the updates, by its reference index.
        losses: The gaps of the losses, in the order of the updates.
        ours: Our index of each variable in `variables`.
        raced: The reference indices of the moving statistics that are left out, since the order
            of their updates is up to the threads.
    """

    def __init__(self, runs: Runs) -> None:
        self._runs, self._described = runs, runs.reference.variables
        self.ours = dict(runs.ours.index_of)
        self.variables: dict[int, list[Gap]] = collections.defaultdict(list)
        guesses = self._guess_pairs()
        self.ours |= guesses
        self.raced = [i for i in self.ours if _is_raced(self._described[i])]
        self.ours = {i: own for i, own in self.ours.items() if i not in self.raced}
        for update in range(1, runs.updates + 1):
            for gap in self._variable_gaps(update):
                self.variables[gap.index].append(gap)
        # A slot that fits no other may just be kept in another form. The weights show any fault.
        for index in guesses:
            if any(x.is_different for x in self.variables[index]):
                del self.variables[index], self.ours[index]
        self.variables = {index: gaps for index, gaps in self.variables.items() if gaps}
        self.losses = list(self._loss_gaps())

    def _guess_pairs(self) -> dict[int, int]:
        """Pairs the variables that names could not, such as Keras's slots, by their last change."""
        reference, ours, last = self._runs.reference, self._runs.ours, self._runs.updates
        spare = collections.defaultdict[tuple[int, ...], dict[int, Vector]](dict)
        for index, item in enumerate(ours.variables if last else ()):
            if "paired" not in item and (change := ours.change(index, last)) is not None:
                spare[tuple(item["shape"])][index] = change
        pairs = {}
        for index, item in enumerate(self._described if last else ()):
            theirs, others = reference.change(index, last), spare[tuple(item["shape"])]
            if index not in self.ours and not item["is_trained"] and others and np.any(theirs):
                pairs[index] = min(others, key=lambda x: length(others[x] - theirs))
        return pairs

    def _errors(self, runs: Sequence[History], index: int, update: int) -> list[Vector]:
        """Returns how a variable's change in each of these runs differs from the reference's."""
        expected = self._runs.reference.change(index, update)
        changes = (x.change(x.index_of[index], update) for x in runs if index in x.index_of)
        return [x - expected for x in changes if x is not None]

    def _variable_gaps(self, update: int) -> Iterator[Gap]:
        runs, rough = self._runs, []
        for index, ours in self.ours.items():
            expected, found = runs.reference.change(index, update), runs.ours.change(ours, update)
            if expected is None or found is None:
                continue
            noise = max(map(length, self._errors([runs.noise], index, update)), default=0.0)
            error = length(found - expected)
            if runs.reference.not_finite(index, update) != runs.ours.not_finite(ours, update):
                error = math.inf
            rough.append(Gap(index, update, length(expected), error, noise, 0))
        usual = self.usual_noise(rough)
        peers = collections.defaultdict(list)
        for gap in (x for x in rough if x.size and not x.is_all_noise):
            peers[self._kind(gap.index)].append(gap.size / self._root_size(gap.index))
        has_kink = any(
            length(error) > _KINK * gap.size
            for gap in rough
            if self._described[gap.index]["is_trained"] and gap.size and not gap.is_all_noise
            for error in self._errors(runs.coarse, gap.index, update)
        )
        for gap in rough:
            usual_change = np.median(peers[self._kind(gap.index)] or 0) * self._root_size(gap.index)
            judged = self._judged(gap, usual, float(usual_change))
            yield self._with_outliers(judged, has_kink)

    def _with_outliers(self, gap: Gap, has_kink: bool) -> Gap:
        """Returns a gap that also allows the errors of a few values, as far as Adam can make them.

        Adam magnifies the rounding of a gradient that is near its epsilon. So a few values make up
        most of a run's error, and two coarse runs say little of how large those get.
        """
        runs, index, update = self._runs, gap.index, gap.update
        if not (runs.coarse and self._described[index]["is_trained"] and math.isfinite(gap.error)):
            return gap
        expected = runs.reference.change(index, update)
        limits = [_TIMES_NOISE * _peak(x) for x in self._errors(runs.coarse, index, update)]
        limit = 2 * _peak(expected) if has_kink else max(limits, default=0.0)
        errors = np.abs(runs.ours.change(self.ours[index], update) - expected)
        largest = np.sort(errors)[::-1][: min(_OUTLIERS, errors.size // 4)]
        return replace(gap, allowed=math.hypot(gap.allowed, length(np.minimum(largest, limit))))

    def _kind(self, index: int) -> str:
        """Returns what variables of like scale share: being trained, or else their last name."""
        item = self._described[index]
        return "" if item["is_trained"] else str(item["name"].rpartition("/")[2])

    def _root_size(self, index: int) -> float:
        return math.sqrt(max(size_of(self._described[index]), 1))

    def usual_noise(self, gaps: Sequence[Gap]) -> float:
        """Returns the noise of the median trained value, as a share of its variable's change."""
        return self.median(gaps, [x.share(x.noise) for x in gaps])

    def median(self, gaps: Sequence[Gap], values: Sequence[float]) -> float:
        """Returns the median of one value for each gap, over all trained values that changed."""
        counted = sorted(
            (value, size_of(self._described[gap.index]))
            for gap, value in zip(gaps, values, strict=True)
            if gap.size and self._described[gap.index]["is_trained"]
        )
        sizes = np.cumsum([size for _, size in counted])
        return counted[int(np.searchsorted(sizes, sizes[-1] / 2))][0] if counted else 0.0

    def _judged(self, gap: Gap, usual_noise: float, usual_change: float) -> Gap:
        """Returns a gap with what is allowed for it, and with the pattern of its error.

        Args:
            gap: The gap, with its error and its noise.
            usual_noise: The model's noise, as a share. One variable's own may be small by chance.
            usual_change: How much a like variable of this size has changed.
        """
        runs, index, update = self._runs, gap.index, gap.update
        item, start = self._described[index], runs.reference.start(index)
        expected = runs.reference.change(index, update)
        coarse = self._errors(runs.coarse, index, update)
        earlier = max((x.noise for x in self.variables[index]), default=0.0)
        allowed = _TIMES_NOISE * max(gap.noise, earlier)
        allowed = max([allowed, *(_TIMES_COARSE * length(x) for x in coarse)])
        if item["dtype"] not in _EPSILONS:
            return replace(gap, allowed=allowed)
        # Each update rounds the variable itself, which the nudged run does in step with the other.
        rounding = _EPSILONS[item["dtype"]] * max(length(start), length(start + expected))
        floor = (_WEIGHT_FLOOR if item["is_trained"] else _STATE_FLOOR) * gap.size
        floor = max(floor, rounding * math.sqrt(update), _WEIGHT_FLOOR / 10 * usual_change)
        if gap.is_all_noise:
            # Adam scales a gradient of pure rounding up to a whole step, or not, as it happens.
            return replace(gap, allowed=max(allowed, floor, 2 * usual_change))
        allowed = max(allowed, floor, _TIMES_NOISE * usual_noise * gap.size)
        # Noise that is this large has regular parts too.
        if max(usual_noise, gap.share(gap.noise)) > CALM_WEIGHTS:
            return replace(gap, allowed=allowed)
        error = runs.ours.change(self.ours[index], update) - expected
        noises = self._errors([runs.noise], index, update)

        def regular_part(direction: Vector) -> float:
            """Returns the error as a multiple of `direction`, or 0 if noise may explain that."""
            if error.size < _MIN_ALIGNED_SIZE or not (norm := length(direction)):
                return 0
            along = float(error @ direction) / norm
            chance = [_TIMES_NOISE * _reach(x, direction) for x in noises]
            chance += [_TIMES_COARSE * _reach(x, direction) for x in coarse]
            limit = max(_ALIGNED * length(error), floor, rounding * update, *chance)
            return along / norm if abs(along) > limit else 0

        pattern = ""
        if factor := regular_part(expected):
            pattern = f"{1 + factor:.5g} times the reference's"
        elif factor := regular_part(start):
            pattern = f"off by {factor:.2g} times the weights, as with another weight decay"
        return replace(gap, allowed=allowed, pattern=pattern)

    def _loss_gaps(self) -> Iterator[Gap]:
        runs, noise = self._runs, collections.defaultdict[int, float](float)
        updates = range(1, runs.updates + 1)
        for update in updates:
            expected, found = runs.reference.losses(update), runs.ours.losses(update)
            others = [x.losses(update) for x in (runs.noise, *runs.coarse)]
            if any(len(x) != len(expected) for x in (found, *others)):
                continue
            for place, (theirs, ours, *nudged) in enumerate(
                zip(expected, found, *others, strict=True)
            ):
                # A loss may pass through 0, as a WGAN's does, so its scale is its largest value.
                like = (runs.reference.losses(x) for x in updates)
                scale = max(abs(x[place]) for x in like if len(x) == len(expected))
                fine, *coarse = (abs(x - theirs) for x in nudged)
                noise[place] = max(noise[place], fine)
                allowed = max(_TIMES_NOISE * noise[place], _LOSS_FLOOR * scale)
                allowed = max([allowed, *(_TIMES_COARSE * x for x in coarse)])
                # One number's noise may be small by chance, but the weights' noise is not.
                before = self.usual_noise(self.in_update(update - 1))
                allowed = max(allowed, min(before, CALM_LOSS * _TIMES_NOISE) * scale)
                if math.isfinite(theirs):
                    yield Gap(place, update, scale, abs(ours - theirs), fine, allowed)

    def in_update(self, update: int) -> list[Gap]:
        """Returns the gaps of all variables after one update."""
        return [x for gaps in self.variables.values() for x in gaps if x.update == update]

    def differences(self) -> list[Gap]:
        """Returns the gaps of the variables that differ, each at its first such update."""
        firsts = (
            next((x for x in gaps if x.is_different), None) for gaps in self.variables.values()
        )
        return sorted(filter(None, firsts), key=lambda x: (x.update, -x.share(x.error)))

    def calm_updates(self) -> int:
        """Returns for how many updates the reference stays close enough to itself to be judged."""
        for update in range(1, self._runs.updates + 1):
            loss = max((x.share(x.noise) for x in self.losses if x.update == update), default=0)
            gaps = self.in_update(update)
            is_close = all(x.share(x.error) <= CLOSE or x.is_all_noise for x in gaps)
            times = _TIMES_CALM if is_close else 1
            if not (self.usual_noise(gaps) <= times * CALM_WEIGHTS and loss <= times * CALM_LOSS):
                return update - 1
        return self._runs.updates


def _is_raced(item: dict[str, Any]) -> bool:
    # Counts add up in any order, and weights are always compared.
    return bool(item.get("is_raced") and not item["is_trained"] and item["dtype"] in _EPSILONS)


def _peak(vector: Vector) -> float:
    return float(np.abs(vector).max(initial=0))


def _reach(noise: Vector, direction: Vector) -> float:
    """Returns how far a noise vector goes along a direction, or might go on another draw."""
    return max(abs(float(noise @ direction)) / length(direction), length(noise) / noise.size**0.5)
