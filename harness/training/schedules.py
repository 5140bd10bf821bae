"""Learning-rate curves: functions of the number of updates applied so far."""

from dataclasses import dataclass

from harness.compat import Tensor, tf


@dataclass(frozen=True)
class WarmUpThenPolynomial:
    """Rises from 0 towards `peak`, then follows `decay_from * (1 - step / total) ** power`."""

    peak: float
    warmup_steps: int
    total_steps: int
    decay_from: float
    power: float = 1.0

    def __call__(self, step: Tensor) -> Tensor:
        done = tf.cast(step, tf.float64)
        rising = self.peak * done / max(self.warmup_steps, 1)
        remaining = tf.nn.relu(1 - done / self.total_steps)
        falling = self.decay_from * remaining**self.power
        return tf.cast(tf.where_v2(step < self.warmup_steps, rising, falling), tf.float32)
