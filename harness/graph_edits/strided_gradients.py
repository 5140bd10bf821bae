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
    """Patches TensorFlow's gradients of `Conv2D` and `Conv3D` to avoid a bug in oneDNN.

    oneDNN gives a wrong filter gradient for a strided 1x1 convolution with fewer than 16 input
    channels. From now on, this process builds such a gradient as that of an unstrided convolution
    on a slice of the image. Nothing is patched if oneDNN is not in use.

    Args:
        also_in_plain_graphs: Whether the patch also covers graph ops outside functions, branches
            and loops. Pass False if `OneDnnWorkarounds`, which can replace those ops later, will
            edit every graph. Only the first call's value counts.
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
    """Presents a strided 1x1 convolution op as an equal one with stride 1, on a slice of its image.

    It is passed to TensorFlow's gradient function in place of the real op, because oneDNN computes
    the strided filter gradient wrongly for few input channels.
    """

    def __init__(self, op: Any) -> None:
        self._op, (image, kernel) = op, op.inputs
        picked = tuple(slice(None, None, stride) for stride in op.get_attr("strides"))
        self.inputs = (image[picked], kernel)

    def get_attr(self, name: str) -> Any:
        value = self._op.get_attr(name)
        return [1] * len(value) if name == "strides" else value
