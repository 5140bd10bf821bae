"""Quantization-aware training, with the arithmetic and variable names of `tf.contrib.quantize`."""

from dataclasses import dataclass
from typing import Any

from harness.compat import Tensor, tf
from harness.nn.compute import Compute
from harness.nn.convolution import statistic

_RANGE_DECAY = 0.999
_INITIAL_LIMIT = 6.0


@dataclass(frozen=True)
class QuantizerSettings:
    """Settings of quantization-aware training: the kind of quantizer ops, and when they begin.

    Attributes:
        symmetric: Whether each range is centered on zero.
        use_qdq: Whether to use signed QuantizeAndDequantize ops without a zero point, as TensorRT
            wants, instead of FakeQuantWithMinMaxVars.
        delay: The number of training steps during which values pass unquantized, while their ranges
            are already tracked.
    """

    symmetric: bool = False
    use_qdq: bool = False
    delay: int = 0


class Quantizers:
    """Adds 8-bit fake-quantization ops to a network, with one range for each tensor.

    The ranges are variables, which are updated in training, and only read otherwise.

    Args:
        compute: Says whether the graph is for training, and collects the ranges' new values for the
            train op to assign. The constructor sets it to average such values over the ranks.
        settings: The kind of quantizer ops, and the step at which they begin.
    """

    def __init__(self, compute: Compute, settings: QuantizerSettings) -> None:
        self._compute, self._settings = compute, settings
        # The ranges shape the forward pass, so ranks with their own would train different networks.
        compute.ranks_share_state = True
        self._is_active = None
        if compute.training and settings.delay:
            step = _counter("fake_quantization_step", tf.int64)
            self._is_active = step >= settings.delay
            compute.with_update.append((step, step + 1))

    def weights(self, x: Tensor, scope: str) -> Tensor:
        """Returns the weights `x`, fake-quantized to 8 bits.

        In training the range comes from their current min and max, and the train op stores it in
        the variables `SCOPE/min` and `SCOPE/max`. Otherwise the stored range is used.
        """
        limits = self._range_variables(scope, -_INITIAL_LIMIT)
        if self._compute.training:
            extremes = self._extremes(x, ratio=-1.0)
            self._compute.with_update += zip(limits, extremes, strict=True)
            limits = extremes
        return self._quantize(x, scope, limits, narrow=True)

    def activations(self, x: Tensor, scope: str) -> Tensor:
        """Returns the activations `x`, fake-quantized to 8 bits.

        The range is a moving average of each training batch's min and max, kept in the variables
        `SCOPE/min` and `SCOPE/max`. Outside training it is only read.
        """
        limits = self._range_variables(
            scope, 0.0 if scope.endswith("act_quant") else -_INITIAL_LIMIT
        )
        if self._compute.training:
            pairs = zip(limits, self._extremes(x, ratio=-254 / 256), strict=True)
            limits = [self._averaged(scope, variable, value) for variable, value in pairs]
        return self._quantize(x, scope, limits, narrow=False)

    def _range_variables(self, scope: str, low: float) -> list[Any]:
        starts = {"min": low, "max": _INITIAL_LIMIT}
        return [statistic(f"{scope}/{end}", [], start) for end, start in starts.items()]

    def _extremes(self, x: Tensor, ratio: float) -> list[Tensor]:
        x = tf.stop_gradient(x)
        low, high = (tf.cast(end(x), tf.float32) for end in (tf.reduce_min, tf.reduce_max))
        if self._settings.symmetric:
            return [tf.minimum(low, high / ratio), tf.maximum(high, low * ratio)]
        return [tf.minimum(low, 0.0), tf.maximum(high, 0.0)]

    def _averaged(self, scope: str, variable: Any, value: Tensor) -> Tensor:
        """Returns the debiased moving average of a range's min or max, with this batch's `value`.

        It assigns nothing itself. With the next update, the train op stores the average in
        `variable`, and its biased sum and step count in two variables that this creates under
        `scope`.
        """
        biased, count = (
            _counter(f"{scope}/{variable.op.name}/{part}", tf.float32)
            for part in ("biased", "local_step")
        )
        total, steps = biased + (1 - _RANGE_DECAY) * (value - biased), count + 1
        average = tf.stop_gradient(total / (1 - _RANGE_DECAY**steps))
        self._compute.with_update += [(biased, total), (count, steps), (variable, average)]
        return average

    def _quantize(self, x: Tensor, scope: str, limits: list[Any], narrow: bool) -> Tensor:
        wide, (low, high) = tf.cast(x, tf.float32), map(tf.convert_to_tensor, limits)
        if self._compute.training:
            high = tf.maximum(high, low + 1e-12)  # A layer that is all zeros has no range.
        if self._settings.use_qdq:
            name = f"{scope}/QuantizeAndDequantizeV3"
            y = tf.raw_ops.QuantizeAndDequantizeV3(
                input=wide, input_min=low, input_max=high, num_bits=8, name=name
            )
        elif self._compute.training and self._compute.on_gpu:
            y = _fake_quant_on_gpu(wide, low, high, narrow)
        else:
            name = f"{scope}/FakeQuantWithMinMaxVars"
            y = tf.quantization.fake_quant_with_min_max_vars(wide, low, high, 8, narrow, name)
        y = y if self._is_active is None else tf.where_v2(self._is_active, y, wide)
        return tf.cast(y, x.dtype)


def _fake_quant_on_gpu(x: Tensor, low: Tensor, high: Tensor, narrow: bool) -> Tensor:
    """Fake-quantizes `x` to 8 bits in [`low`, `high`], with a straight-through gradient for `x`.

    The range gets no gradient. TensorFlow's own gradient op computes one, which op determinism
    forbids on a GPU. `narrow` is the op's `narrow_range`, for 255 levels instead of 256.
    """

    def quantize(values: Tensor) -> Tensor:
        return tf.quantization.fake_quant_with_min_max_vars(values, low, high, 8, narrow)

    @tf.custom_gradient
    def straight_through(x: Tensor) -> Tensor:
        # The op moves the range a little, to make zero exact.
        first, last = tf.unstack(quantize(tf.constant([tf.float32.min, tf.float32.max])), 2)
        return quantize(x), lambda dy: tf.where_v2((x >= first) & (x <= last), dy, 0.0)

    return straight_through(x)


def _counter(name: str, dtype: tf.DType) -> Any:
    return tf.get_variable(name, [], dtype, tf.zeros_initializer(), trainable=False)
