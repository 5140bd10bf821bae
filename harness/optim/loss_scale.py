"""Loss scaling for float16 training: the rule that adjusts a scale, and variables that hold it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from harness.compat import Tensor, Variable, tf
from harness.optim import sparse

_MAX_SCALE = 2.0**64


@dataclass(frozen=True)
class ScalingPolicy:
    """When a dynamic loss scale grows and shrinks, and by how much. It never falls below 1.

    Attributes:
        good_steps: It grows after this many steps in a row whose gradients are finite.
        bad_steps: It shrinks after this many overflows since it last changed.
        growth: The factor by which it grows.
        decay: The factor by which it shrinks.
        limit: The largest loss scale.
    """

    good_steps: int
    bad_steps: int = 1
    growth: float = 2.0
    decay: float = 0.5
    limit: float = math.inf

    def next_state(self, finite: Tensor, scale: Tensor, good: Tensor, bad: Tensor) -> list[Tensor]:
        """Returns `[scale, good, bad]` after one more step, as tensors. It assigns no variable.

        The caller stores them, because each optimizer's checkpoints have other names for them.

        Args:
            finite: Whether this step's gradients were all finite.
            scale: The current loss scale.
            good: The number of steps in a row without an overflow, since the scale last changed.
            bad: The number of overflows since the scale last changed.
        """
        good = tf.where_v2(finite, good + 1, tf.zeros_like(good))
        bad = bad + tf.cast(~finite, bad.dtype.base_dtype)
        grows, shrinks = finite & (good >= self.good_steps), ~finite & (bad >= self.bad_steps)
        larger, smaller = tf.minimum(scale * self.growth, self.limit), scale * self.decay
        scale = tf.where_v2(grows & tf.is_finite(larger), larger, scale)
        scale = tf.where_v2(shrinks, tf.maximum(smaller, 1.0), scale)
        return [scale, *(tf.where_v2(grows | shrinks, tf.zeros_like(x), x) for x in (good, bad))]


def all_finite(gradients: Iterable[sparse.Gradient | None]) -> Tensor:
    """Returns a boolean scalar that is true if no gradient has overflowed."""
    values = (sparse.values_of(gradient) for gradient in gradients if gradient is not None)
    return tf.reduce_all([tf.reduce_all(tf.is_finite(x)) for x in values])


class StaticLossScale:
    """A loss scale that never changes."""

    def __init__(self, value: float) -> None:
        self.value = tf.constant(value, tf.float32)

    def update(self, finite: Tensor) -> Tensor:
        """Returns a no-op, since a static scale ignores whether the gradients were `finite`."""
        return tf.no_op()


class LossScale:
    """A dynamic loss scale for float16, with the variable names of NVIDIA's TF1 checkpoints.

    Multiply the loss by the tensor `value`, and run the op from `update` once for each step.

    Args:
        kind: With "amp" the scale halves on each overflow, and with "manual" on every second one.
            The two also name their variables differently.
        initial: The first loss scale.
        window: The scale doubles after this many steps in a row without an overflow.
    """

    def __init__(self, kind: Literal["amp", "manual"], initial: float, window: int) -> None:
        manual = kind == "manual"
        self._policy = ScalingPolicy(window, bad_steps=2 if manual else 1, limit=_MAX_SCALE)
        self._variables = [
            _state("loss_scale" if manual else "current_loss_scale", initial, tf.float32),
            _state("good_steps", 0, tf.int32 if manual else tf.int64),
            *([_state("bad_steps", 0, tf.int32)] if manual else []),
        ]
        self.value = self._variables[0].read_value()

    def update(self, finite: Tensor) -> Tensor:
        """Returns the op that counts one step, and doubles or halves the loss scale if that is due.

        `finite` is a boolean scalar that says whether the step's gradients were all finite.
        """
        good, bad = [*self._variables[1:], tf.constant(0)][:2]
        state = self._policy.next_state(finite, self.value, good, bad)
        return tf.group(list(map(tf.assign, self._variables, state)))


def _state(name: str, value: float, dtype: tf.DType) -> Variable:
    return tf.get_variable(name, initializer=tf.constant(value, dtype), trainable=False)
