"""Fake quantizers, with the variables that hold their ranges."""

from typing import Any, NamedTuple

from harness.compat import Tensor, internals, tf

_STEP = "fake_quantization_step"
_DECAY, _FIRST_BOUND = 0.999, 6.0


class Settings(NamedTuple):
    """How a graph is quantized."""

    is_training: bool
    weight_bits: int
    activation_bits: int
    symmetric: bool
    quant_delay: int | None
    scope: str | None


def has_reached(step: int) -> Tensor:
    """Whether the graph has run that often. All users share one counter."""
    graph = tf.get_default_graph()
    try:
        count = graph.get_tensor_by_name(f"{_STEP}/Identity:0")
    except KeyError:
        with graph.name_scope(None):
            counter = tf.get_variable(_STEP, [], tf.int64, tf.zeros_initializer(), trainable=False)
        with graph.name_scope(f"{counter.op.name}/"):
            count = tf.identity(tf.assign_add(counter, 1))
    return count >= step


def fake_quantized(
    x: Tensor, name: str, settings: Settings, is_weight: bool, least: float
) -> Tensor:
    """A weight's range is its own. An activation's is a moving average, first from `least`."""
    bits = settings.weight_bits if is_weight else settings.activation_bits
    with tf.variable_scope(None, name) as scope:
        scope.set_partitioner(None)
        low, high = (
            tf.get_variable(
                side,
                [],
                initializer=tf.constant_initializer(start),
                trainable=False,
                aggregation=tf.VariableAggregation.MEAN,
            )
            for side, start in (("min", least), ("max", _FIRST_BOUND))
        )
        if settings.is_training:
            seen = _range_of(x, settings.symmetric, 1 if is_weight else 1 - 2 / 2**bits)
            low, high = (_follow(*pair, is_weight) for pair in zip((low, high), seen, strict=True))
        result = tf.fake_quant_with_min_max_vars(x, low, high, bits, narrow_range=is_weight)
    if not settings.quant_delay:
        return result
    is_on = has_reached(settings.quant_delay)
    return tf.cond(is_on, lambda: result, lambda: x, name=f"{name}/delayed_quant")


def _range_of(x: Tensor, symmetric: bool, ratio: float) -> tuple[Tensor, Tensor]:
    """It holds 0. If it is symmetric, its top is `ratio` times minus its bottom."""
    low, high = tf.reduce_min(x, name="BatchMin"), tf.reduce_max(x, name="BatchMax")
    if symmetric:
        return tf.minimum(low, -high / ratio), tf.maximum(high, -low * ratio)
    return tf.minimum(low, 0.0), tf.maximum(high, 0.0)


def _follow(variable: Any, value: Tensor, at_once: bool) -> Tensor:
    if at_once:
        return tf.assign(variable, value)
    return internals.assign_moving_average(variable, value, _DECAY)
