"""Replaces the ops that would run a slow or wrong oneDNN kernel with others of the same result.

For some shapes oneDNN falls back to reference kernels, which are 100 times slower, and for a few
it computes wrong values.
"""

import platform
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from harness.compat import Tensor, onednn_is_on, reroute, tf
from harness.graph_edits.rule import Rule
from harness.host import hardware

_SCOPE = "onednn_workaround/"
_FILTER_GRADIENTS = (
    "Conv2DBackpropFilter",
    "Conv3DBackpropFilterV2",
    "DepthwiseConv2dNativeBackpropFilter",
)
_WIDEST_FAST_KERNEL = 13
CHANNELS_IN_A_BLOCK = 16
# TensorFlow keeps a gradient with explicit padding for its own kernel.
_WITHOUT_ONEDNN = {"padding": "EXPLICIT", "explicit_paddings": [0] * 8}


def is_in_use() -> bool:
    """Returns whether TensorFlow uses oneDNN's x86 kernels in this process."""
    return onednn_is_on() and platform.machine() == "x86_64"


class OneDnnWorkarounds(Rule):
    """A graph edit that replaces each op which oneDNN runs slowly or wrongly with equivalent ops.

    It edits nothing unless TensorFlow uses oneDNN's x86 kernels in this process.

    Args:
        also_in_control_flow: Whether to select the ops inside TF1's `cond` and `while_loop`. Those
            take no new ops once they are built, so only an imported copy of them can be edited.
    """

    def __init__(self, also_in_control_flow: bool = False) -> None:
        self._everywhere = also_in_control_flow

    def select(self, graph: Any) -> Iterable[Any]:
        for op in graph.get_operations() if is_in_use() else ():
            is_affected = op.type in _WORKAROUNDS and _WORKAROUNDS[op.type][0](op)
            if is_affected and (self._everywhere or graph.is_fetchable(op)):
                yield op

    def edit(self, op: Any) -> None:
        with op.graph.as_default() as graph:
            with graph.name_scope(f"{_SCOPE}{op.name}/"), _beside(op):
                result = _WORKAROUNDS[op.type][1](op)
            reroute(op.outputs[0], tf.identity(result, _SCOPE + op.name))


def remove_workarounds(graph_def: Any) -> Any:
    """Undoes the edits of `OneDnnWorkarounds` in `graph_def`, in place, and returns it.

    The replacement ops are deleted, and their consumers read the original ops again. Call it before
    storing a graph, which may later run on a machine that needs no workaround.
    """
    for place, node in reversed(list(enumerate(graph_def.node))):
        if node.name.startswith(_SCOPE):
            del graph_def.node[place]
        else:
            node.input[:] = [name.removeprefix(_SCOPE) for name in node.input]
    return graph_def


def _is_plain(op: Any) -> bool:
    """Returns whether a convolution, or its filter gradient, is simple enough to be replaced.

    The image's rank and channels and the filter's shape must be static, the convolution must not be
    grouped, and its padding must not be EXPLICIT.
    """
    image, kernel = op.inputs[0], op.inputs[1] if op.type == "Conv2D" else op.outputs[0]
    if not (image.shape.rank and kernel.shape.is_fully_defined()):
        return False
    channels = image.shape.as_list()[op.get_attr("data_format").index(b"C")]
    return bool(channels == kernel.shape[-2] and op.get_attr("padding") != b"EXPLICIT")


def _may_get_one_image(op: Any) -> bool:
    """Returns whether a `Conv2D` may run at batch size 1 on a slow oneDNN kernel.

    At batch size 1, TensorFlow passes a non-constant filter to oneDNN in TensorFlow's HWIO layout,
    without reordering it. oneDNN has fast code for that layout only on CPUs with AVX-512.
    """
    image, kernel = op.inputs
    if image.dtype != tf.float32 or kernel.op.type == "Const" or not _is_plain(op):
        return False
    return image.shape.as_list()[0] in (None, 1) and not hardware.has_avx512()


def _in_three_dimensions(op: Any) -> Tensor:
    """Builds a `Conv3D` of depth 1 that equals the `Conv2D` op `op`, and returns its result.

    This avoids the slow kernel that oneDNN uses for a `Conv2D` at batch size 1 without AVX-512.
    """
    image, kernel = op.inputs
    layout = op.get_attr("data_format").decode()
    depth = layout.index("H")
    strides, dilations = (
        [*values[:depth], 1, *values[depth:]]
        for values in map(op.get_attr, ("strides", "dilations"))
    )
    result = tf.raw_ops.Conv3D(
        input=tf.expand_dims(image, depth),
        filter=tf.expand_dims(kernel, 0),
        strides=strides,
        padding=op.get_attr("padding"),
        data_format=layout.replace("H", "DH"),
        dilations=dilations,
    )
    return tf.squeeze(result, [depth])


class _Axis(NamedTuple):
    """Describes one spatial axis of the convolution whose filter gradient is being replaced.

    Attributes:
        place: The index of the axis among the image's dimensions.
        size: The image's size along the axis, or None if that is not static.
        taps: The filter's size along the axis.
        stride: The convolution's stride along the axis.
        dilation: The filter's dilation along the axis.
    """

    place: int
    size: int | None
    taps: int
    stride: int
    dilation: int

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation + 1


def _axes(op: Any) -> list[_Axis]:
    layout, strides, dilations = map(op.get_attr, ("data_format", "strides", "dilations"))
    image, kernel = op.inputs[0].shape.as_list(), op.outputs[0].shape.as_list()
    places = [place for place, letter in enumerate(layout) if letter in b"DHW"]
    return [
        _Axis(place, image[place], taps, strides[place], dilations[place])
        for place, taps in zip(places, kernel, strict=False)
    ]


def _has_bad_filter_gradient(op: Any) -> bool:
    kinds = (_skips_thin_pixels, _needs_padding_first, _is_beyond_onednn)
    return _is_plain(op) and any(is_of_kind(op) for is_of_kind in kinds)


def _skips_thin_pixels(op: Any) -> bool:
    """Returns whether `op` is the filter gradient of a strided 1x1 convolution on few channels.

    With fewer than 16 input channels, oneDNN's kernel for that gradient writes out of bounds, so
    the op must be replaced.
    """
    axes = _axes(op)
    is_thin = op.outputs[0].shape[-2] < CHANNELS_IN_A_BLOCK
    return bool(is_thin) and all(x.taps == 1 for x in axes) and any(x.stride > 1 for x in axes)


def _needs_padding_first(op: Any) -> bool:
    """Returns whether the filter gradient `op` has SAME padding that oneDNN has no fast code for.

    That is so if it pads the depth axis of a 3-D convolution, or an image that is smaller than the
    dilated filter. The replacement pads the image with `tf.pad` first, and then uses VALID padding.
    """
    axes = _axes(op)
    pads_depth = len(axes) == 3 and axes[0].taps > 1
    is_small = any(axis.size is not None and axis.size < axis.reach for axis in axes)
    return op.get_attr("padding") == b"SAME" and (pads_depth or is_small)


def _is_beyond_onednn(op: Any) -> bool:
    """Returns whether TensorFlow's own kernel computes this filter gradient faster than oneDNN.

    That is so for very wide filters, as in text models, and for depthwise ones of unusual sizes.
    """
    if op.get_attr("data_format") != b"NHWC":  # TensorFlow's own kernel takes no other.
        return False
    height, width = _axes(op)
    if height.dilation * width.dilation > 1:  # Nor does it dilate.
        return False
    if op.type.startswith("Depthwise") and not height.taps == width.taps in (3, 5, 7):
        return True
    return width.taps > _WIDEST_FAST_KERNEL


def _plainer_filter_gradient(op: Any) -> Tensor:
    """Builds and returns the result of the filter gradient `op` in a way that oneDNN handles well.

    It first slices the image by the strides of a 1x1 filter, or pads it, so that the new gradient
    op need not. Where TensorFlow's own kernel is faster than oneDNN's, the new op is made to use
    that.
    """
    image, sizes, upstream = op.inputs
    settings = {name: op.get_attr(name) for name in ("strides", "data_format", "dilations")}
    if _skips_thin_pixels(op):
        image = image[tuple(slice(None, None, stride) for stride in settings["strides"])]
        settings["strides"] = [1] * image.shape.rank
    elif op.get_attr("padding") == b"SAME":
        margins = [[0, 0]] * image.shape.rank
        for axis in _axes(op):
            # Not the static shape, since nothing checks what a script has said in `set_shape`.
            size = tf.raw_ops.Shape(input=image)[axis.place]
            total = tf.maximum(axis.reach - 1 - (size - 1) % axis.stride, 0)
            margins[axis.place] = [total // 2, total - total // 2]
        image = tf.pad(image, margins)
    if _is_beyond_onednn(op):
        settings |= _WITHOUT_ONEDNN
    gradient = getattr(tf.raw_ops, op.type)
    return gradient(
        input=image, filter_sizes=sizes, out_backprop=upstream, **{"padding": "VALID", **settings}
    )


def _has_slow_input_gradient(op: Any) -> bool:
    """Returns whether oneDNN would run the `Conv2DBackpropInput` op `op` slowly.

    That is so if the filter is wide and has few input channels, as in a text model, because oneDNN
    vectorizes over channels. Only undilated NHWC convolutions with VALID padding count.
    """
    kernel, image = op.inputs[1].shape, op.outputs[0].shape
    if not (kernel.is_fully_defined() and image.rank and image[-1] == kernel[2]):
        return False
    form = [op.get_attr(name) for name in ("data_format", "padding", "dilations")]
    _, width, channels, _ = kernel.as_list()
    is_wide_and_thin = width > _WIDEST_FAST_KERNEL and channels < CHANNELS_IN_A_BLOCK
    return bool(is_wide_and_thin) and form == [b"NHWC", b"VALID", [1] * 4]


def _own_input_gradient(op: Any) -> Tensor:
    """Returns the result of the `Conv2DBackpropInput` op `op`, from a new op that avoids oneDNN.

    The new op has explicit padding of zero, for which TensorFlow uses its own kernel. That is
    faster for wide filters with few channels. `op` must have VALID padding.
    """
    sizes, kernel, upstream = op.inputs
    return tf.raw_ops.Conv2DBackpropInput(
        input_sizes=sizes,
        filter=kernel,
        out_backprop=upstream,
        strides=op.get_attr("strides"),
        **_WITHOUT_ONEDNN,
    )


def _is_in_constant_layer_norm(op: Any) -> bool:
    """Returns whether the `Rsqrt` op `op` belongs to a layer norm whose gamma is a constant.

    TensorFlow fuses such a norm into a oneDNN op and loses its epsilon, which changes the results.
    So the `Rsqrt` must be replaced with ops that prevent the fusion.
    """
    if not any(term.op.type == "Mean" for term in op.inputs[0].op.inputs):
        return False
    multiplies = (reader for reader in op.outputs[0].consumers() if reader.type == "Mul")
    return any(tf.get_static_value(x) is not None for each in multiplies for x in each.inputs)


def _reciprocal_of_root(op: Any) -> Tensor:
    return tf.reciprocal(tf.sqrt(op.inputs[0]))


def _beside(op: Any) -> Any:
    """Returns a scope whose new ops, even constants, run in the same loop frame as `op`.

    The scope gives them control dependencies. Without those, a constant would lie outside an
    imported TF1 loop, and could not be an input to the ops inside.
    """
    return tf.control_dependencies([tf.identity(op.inputs[0]), *op.control_inputs])


# By op type: whether an op needs the workaround, and what takes its place.
_WORKAROUNDS: dict[str, tuple[Callable[[Any], bool], Callable[[Any], Tensor]]] = {
    "Conv2D": (_may_get_one_image, _in_three_dimensions),
    **dict.fromkeys(_FILTER_GRADIENTS, (_has_bad_filter_gradient, _plainer_filter_gradient)),
    "Conv2DBackpropInput": (_has_slow_input_gradient, _own_input_gradient),
    "Rsqrt": (_is_in_constant_layer_norm, _reciprocal_of_root),
}
