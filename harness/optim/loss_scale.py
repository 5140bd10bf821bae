"""Loss scaling for float16, under the originals' variable names."""

from typing import Literal

from harness.compat import Tensor, Variable, tf

_MAX_SCALE = 2.0**64


def _state(name: str, value: float, dtype: tf.DType) -> Variable:
    return tf.get_variable(name, initializer=tf.constant(value, dtype), trainable=False)


class StaticLossScale:
    """A loss scale that never changes."""

    def __init__(self, value: float) -> None:
        self.value = tf.constant(value, tf.float32)

    def update(self, finite: Tensor) -> Tensor:
        return tf.no_op()


class LossScale:
    """A dynamic loss scale.

    Halves on each overflow ("amp") or on every second one ("manual"), and never below 1.
    """

    def __init__(self, kind: Literal["amp", "manual"], initial: float, window: int) -> None:
        self._window = window
        manual = kind == "manual"
        self._scale = _state("loss_scale" if manual else "current_loss_scale", initial, tf.float32)
        self._good = _state("good_steps", 0, tf.int32 if manual else tf.int64)
        self._bad = _state("bad_steps", 0, tf.int32) if manual else None
        self.value = self._scale.read_value()

    def update(self, finite: Tensor) -> Tensor:
        good = tf.where_v2(finite, self._good + 1, tf.zeros_like(self._good))
        double, halve = good >= self._window, ~finite
        writes = []
        if self._bad is not None:
            bad = self._bad + tf.cast(~finite, tf.int32)
            halve = bad >= 2
            writes.append(self._bad.assign(tf.where_v2(halve | double, 0, bad)))
        scale = self.value * tf.where_v2(double, 2.0, tf.where_v2(halve, 0.5, 1.0))
        writes.append(self._scale.assign(tf.clip_by_value(scale, 1.0, _MAX_SCALE)))
        writes.append(self._good.assign(tf.where_v2(double, tf.zeros_like(good), good)))
        return tf.group(writes)
