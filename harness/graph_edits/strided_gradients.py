"""Builds the gradients of a thin, strided 1x1 convolution without the kernel that gets them wrong.

With fewer input channels than fill a vector register, oneDNN's filter gradient gives wrong values
and writes out of bounds. `OneDnnWorkarounds` replaces that op in a finished graph, but cannot
reach eager code, functions, conditions and loops. So the gradient is built another way from the
start: such a convolution equals one with no stride, on the pixels that the stride picks.
"""

import functools
from collections.abc import Callable
from typing import Any

from harness.compat import Tensor, tf, wrap_gradient
from harness.graph_edits import onednn


@functools.cache
def mend(also_in_plain_graphs: bool) -> None:
    """Changes the gradients that this process builds from now on, if it uses oneDNN.

    Leave `also_in_plain_graphs` off if `OneDnnWorkarounds` will see every graph.
    """

    def gradients(original: Callable[..., Any], op: Any, upstream: Tensor) -> Any:
        if not _is_thin_and_strided(op) or (not also_in_plain_graphs and _can_be_replaced(op)):
            return original(op, upstream)
        unstrided = _Unstrided(op)
        of_pixels, of_kernel = original(unstrided, upstream)
        shape = tf.shape(op.inputs[0])
        of_image = tf.raw_ops.StridedSliceGrad(
            shape=shape, begin=0 * shape, end=shape, strides=op.get_attr("strides"), dy=of_pixels
        )
        return [of_image, of_kernel]

    if onednn.is_in_use():
        for op_type in ("Conv2D", "Conv3D"):
            wrap_gradient(op_type, gradients)


def _is_thin_and_strided(op: Any) -> bool:
    kernel = op.inputs[1].shape
    if not kernel.is_fully_defined() or op.get_attr("padding") == b"EXPLICIT":
        return False
    *window, channels, _ = kernel.as_list()
    is_thin = channels < onednn.CHANNELS_IN_A_BLOCK
    return bool(is_thin and max(window) == 1 and max(op.get_attr("strides")) > 1)


def _can_be_replaced(op: Any) -> bool:
    return not (tf.executing_eagerly() or op.graph.building_function) and op.graph.is_fetchable(op)


class _Unstrided:
    """What a gradient function reads of a convolution, with the stride moved into the input."""

    def __init__(self, op: Any) -> None:
        self._op, (image, kernel) = op, op.inputs
        picked = tuple(slice(None, None, stride) for stride in op.get_attr("strides"))
        self.inputs = (image[picked], kernel)

    def get_attr(self, name: str) -> Any:
        value = self._op.get_attr(name)
        return [1] * len(value) if name == "strides" else value
