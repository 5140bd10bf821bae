"""Computes the norm of a model's weights, and counts non-finite values, before they are saved."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from harness.compat import Tensor, tf


class WeightCheck:
    """Measures the variables that divergence ruins: weights, optimizer slots, moving statistics.

    Other variables are ignored, because they may rightly be infinite, as a running minimum is
    before its first value.

    Args:
        values: A tensor for each global variable, by the name of the variable's op.
    """

    def __init__(self, values: Mapping[str, Tensor]) -> None:
        self._trainable = {variable.op.name for variable in tf.trainable_variables()}
        self._values = {
            name: value
            for name, value in values.items()
            if value.dtype.is_floating and self._is_watched(name)
        }
        self._halved_squares = {
            name: tf.nn.l2_loss(tf.cast(value, tf.float32)) for name, value in self._values.items()
        }

    def measure(self, run: Callable[[Any], Any]) -> tuple[float, dict[str, int]]:
        """Measures the weights with `run`, a session's run method.

        A variable's values are fetched only if its own norm is not finite.

        Returns:
            The L2 norm of the trainable variables' finite values, and for each watched variable,
            by name, how many of its values are infinite or NaN.
        """
        squares, non_finite = 0.0, dict.fromkeys(self._values, 0)
        for name, halved in run(self._halved_squares).items():
            if not math.isfinite(halved):
                value = np.asarray(run(self._values[name]), np.float64)
                finite = value[np.isfinite(value)]
                halved, non_finite[name] = finite @ finite / 2, value.size - finite.size
            if name in self._trainable:
                squares += 2 * float(halved)
        return math.sqrt(squares), non_finite

    def _is_watched(self, name: str) -> bool:
        owner, _, last = name.rpartition("/")
        return name in self._trainable or owner in self._trainable or last.startswith("moving_")
