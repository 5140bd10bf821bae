"""Moves the results of long float32 sums by their own rounding error, in runs that measure noise.

A batch norm over 32 images of 112 by 112 pixels can be off by 7e-5. Each release adds in another
order and has another error, which a nudge of the weights is too small to change.
"""

import functools
import inspect
import math
import sys
from typing import Any

from .draws import SCOPE, is_in_input_pipeline
from .hooking import internal, wrap

# Another release's error is of the same size as this one's, but it may lie on either side.
_TIMES_ERROR = 4


def shift(nudge: int) -> None:
    """Patches means and fused batch norms. The sign of `nudge` gives the direction of the shift."""
    factor = math.copysign(_TIMES_ERROR, nudge)
    wrap(internal("ops.gen_math_ops"), "mean", functools.partial(_mean, factor))
    for name in ("_fused_batch_norm", "fused_batch_norm_v2", "fused_batch_norm_v3"):
        wrap(internal("ops.gen_nn_ops"), name, functools.partial(_batch_norm, factor))


def _tf() -> Any:
    return sys.modules["tensorflow"]


def _is_shifted(value: Any) -> bool:
    return value.dtype.name == "float32" and not is_in_input_pipeline()


def _arguments(original: Any, arguments: Any, options: Any) -> Any:
    call = inspect.signature(original).bind(*arguments, **options)
    call.apply_defaults()
    return call.arguments


def _wide(value: Any) -> Any:
    return _tf().cast(_tf().stop_gradient(value), "float64")


def _shifted(value: Any, exact: Any, factor: float) -> Any:
    tf = _tf()
    error = tf.cast(exact - _wide(value), value.dtype)
    result = value + factor * tf.where(tf.math.is_finite(error), error, tf.zeros_like(error))
    result.set_shape(value.shape)
    return result


def _mean(factor: float, original: Any, *arguments: Any, **options: Any) -> Any:
    mean = original(*arguments, **options)
    if not _is_shifted(mean):
        return mean
    given = _arguments(original, arguments, options)
    with _tf().name_scope(SCOPE):
        exact = original(_wide(given["input"]), given["axis"], given["keep_dims"])
        return _shifted(mean, exact, factor)


def _batch_norm(factor: float, original: Any, *arguments: Any, **options: Any) -> Any:
    tf, found = _tf(), original(*arguments, **options)
    given = _arguments(original, arguments, options)
    if not (given["is_training"] and _is_shifted(found[0])):
        return found
    layout = tf.compat.as_str(given["data_format"])
    axes = [i for i, letter in enumerate(layout) if letter != "C"]
    shape = [-1 if letter == "C" else 1 for letter in layout]
    with tf.name_scope(SCOPE):
        x = _wide(given["x"])
        scale, offset = (tf.reshape(_wide(given[name]), shape) for name in ("scale", "offset"))
        centered = x - tf.reduce_mean(x, axes, keepdims=True)
        variance = tf.reduce_mean(tf.square(centered), axes, keepdims=True)
        exact = centered * tf.math.rsqrt(variance + given["epsilon"]) * scale + offset
        return type(found)(_shifted(found[0], exact, factor), *found[1:])
