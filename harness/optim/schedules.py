"""Learning-rate schedules. Each maps the global step to the learning rate, as tensors."""

import math
from dataclasses import dataclass, field

from harness.compat import Tensor, tf


@dataclass(frozen=True)
class _WarmUp:
    """The base of the learning-rate schedules, which are called with the global step.

    The rate rises linearly from `first`, at the step `delay`, to `peak` over `warmup_steps`. After
    that it comes from the subclass's `_decayed`.
    """

    peak: float
    warmup_steps: int
    first: float = field(default=0.0, kw_only=True)
    # The step at which the warm-up begins.
    delay: int = field(default=0, kw_only=True)

    def __call__(self, step: Tensor) -> Tensor:
        done = tf.cast(step, tf.float64)
        rise = (self.peak - self.first) * (done - self.delay) / max(self.warmup_steps, 1)
        is_rising = step < self.delay + self.warmup_steps
        rate = tf.where_v2(is_rising, self.first + rise, self._decayed(done))
        return tf.cast(rate, tf.float32)

    def highest_if_unfinished(self, steps: int) -> float | None:
        """Returns the last learning rate of a run that ends before its warm-up does, or else None.

        `steps` is the global step at which the run ends. The result is for a warning that the rate
        never reaches `peak`.
        """
        if not self.warmup_steps or steps >= self.delay + self.warmup_steps:
            return None
        return self.first + (self.peak - self.first) * (steps - 1 - self.delay) / self.warmup_steps

    def _decayed(self, done: Tensor) -> Tensor:
        raise NotImplementedError


@dataclass(frozen=True)
class WarmUpThenPolynomial(_WarmUp):
    """A linear learning-rate warm-up, and then `decay_from * (1 - step / total_steps) ** power`.

    Attributes:
        peak: The learning rate that the warm-up rises towards.
        warmup_steps: The length of the warm-up.
        total_steps: The step at which the rate reaches 0.
        decay_from: The value that the decaying curve would have at step 0.
        power: The exponent of the decay. 1 is linear.
    """

    total_steps: int
    decay_from: float
    power: float = 1.0

    def _decayed(self, done: Tensor) -> Tensor:
        return self.decay_from * tf.nn.relu(1 - done / self.total_steps) ** self.power


@dataclass(frozen=True)
class WarmUpThenCosine(_WarmUp):
    """A learning rate that rises linearly, and then follows half a cosine from `peak` down to 0.

    Attributes:
        peak: The learning rate that the warm-up rises towards.
        warmup_steps: The length of the warm-up.
        total_steps: The step at which the rate reaches 0.
        fall_from: The step at which the cosine is at `peak`, whatever the length of the warm-up.
    """

    total_steps: int
    fall_from: int = 0

    def _decayed(self, done: Tensor) -> Tensor:
        share = (done - self.fall_from) / max(self.total_steps - self.fall_from, 1)
        return self.peak * (1 + tf.cos(math.pi * tf.clip_by_value(share, 0, 1))) / 2


@dataclass(frozen=True)
class WarmUpThenSteps(_WarmUp):
    """A learning rate that rises linearly, and is then constant but for a drop at each boundary.

    Attributes:
        peak: The learning rate between the warm-up and the first boundary.
        warmup_steps: The length of the warm-up.
        boundaries: The steps after which the rate drops, in ascending order.
        rates: The rate after each boundary. If it is empty, each boundary divides the rate by 10.
    """

    boundaries: tuple[int, ...] = ()
    rates: tuple[float, ...] = ()

    def _decayed(self, done: Tensor) -> Tensor:
        rate = self.peak * tf.ones_like(done)
        for place, boundary in enumerate(self.boundaries):
            lowered = self.rates[place] * tf.ones_like(done) if self.rates else rate / 10
            rate = tf.where_v2(done > boundary, lowered, rate)
        return rate


@dataclass(frozen=True)
class WarmUpThenQuadratic(_WarmUp):
    """MLPerf's learning rate for LARS: a linear warm-up, and then a quadratic decay to `floor`.

    The rate reaches `peak` at the step `warmup_steps`, and `floor` just after `total_steps`.
    """

    total_steps: int
    floor: float = 1e-4

    def _decayed(self, done: Tensor) -> Tensor:
        span = max(self.total_steps - self.warmup_steps, 0) + 1
        remaining = tf.nn.relu(1 - tf.nn.relu(done - self.warmup_steps) / span)
        return self.floor + (self.peak - self.floor) * remaining**2
