"""Avoids oneDNN's wrong filter gradient for strided 1x1 convolutions with few input channels.

With fewer input channels than fill a vector register, oneDNN's filter gradient gives wrong values
and writes out of bounds. `OneDnnWorkarounds` replaces that op in a finished graph, but cannot
reach eager code, functions, conditions and loops. So the gradient is built another way from the
start: such a convolution equals one with no stride, on the pixels that the stride picks.
"""

from collections.abc import Callable
from typing import Any

from harness.compat import Tensor, tf
from harness.graph_edits import onednn
from harness.patching import Patch, When, within

_GRADIENTS = Patch(
    When.TRAINING,
    within(
        "tensorflow.python.framework.ops._gradient_registry",
        "_registry[Conv2D][type] _registry[Conv3D][type]",
    ),
    "With oneDNN, builds the gradient of a strided 1x1 convolution with few input channels from "
    "other ops, because oneDNN's kernel gives wrong values. Old scripts get this too.",
)


def mend(also_in_plain_graphs: bool) -> None:
    """Makes this process build such gradients the safe way from now on, if it uses oneDNN.

    Args:
        also_in_plain_graphs: Whether to do so also outside functions, branches and loops. Pass
            False if `OneDnnWorkarounds` will edit every graph. Only the first call's value counts.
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
        _GRADIENTS.wrap(gradients)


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
    """Stands in for a convolution op, as one with stride 1 on the pixels that its stride picks."""

    def __init__(self, op: Any) -> None:
        self._op, (image, kernel) = op, op.inputs
        picked = tuple(slice(None, None, stride) for stride in op.get_attr("strides"))
        self.inputs = (image[picked], kernel)

    def get_attr(self, name: str) -> Any:
        value = self._op.get_attr(name)
        return [1] * len(value) if name == "strides" else value
