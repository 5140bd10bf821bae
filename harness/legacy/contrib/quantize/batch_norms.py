"""Folds each batch norm into the layer before it, so that the weights that ship are quantized.

In training the weights are scaled by the moving variance, which is steady, and the layer's output
is then corrected to what the batch's own statistics give.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from harness.compat import Tensor, reroute, tf
from harness.legacy.contrib.quantize import quantizers

LAYERS = ("Conv2D", "DepthwiseConv2dNative", "MatMul")


class _Norm(NamedTuple):
    source: Tensor
    output: Tensor
    gamma: Any
    beta: Any
    mean: Tensor
    variance: Tensor
    epsilon: Any
    # The ops that take the moving mean's and variance's distance from the batch's, in training.
    updates: list[Any]


def fold(graph: Any, freeze_delay: int | None) -> None:
    for op in graph.get_operations():
        norm = _fused(op) if op.type.startswith("FusedBatchNorm") else _unfused(op)
        if norm and norm.output.consumers() and (chain := _layer_before(norm.source)):
            scope = chain[0].name.rpartition("/")[0]
            with graph.name_scope(scope and f"{scope}/"), tf.device(chain[0].device):
                reroute(norm.output, _folded(norm, chain, freeze_delay))


def _updates(*statistics: Tensor) -> list[Any]:
    def subtractions(x: Tensor) -> Iterator[Any]:
        for op in x.consumers():
            if op.type == "Sub" and op.inputs[1] is x and "AssignMovingAvg" in op.name:
                yield op
            elif op.type in ("Identity", "Cast") or (
                op.type == "Mul" and len(op.outputs[0].consumers()) == 1
            ):
                yield from subtractions(op.outputs[0])

    found = [next(subtractions(x), None) for x in statistics]
    return found if all(found) else []


def _fused(op: Any) -> _Norm | None:
    source, gamma, beta, mean, variance = op.inputs
    output, updates = op.outputs[0], []
    if source.op.type == "Reshape":  # A dense layer's output is given two axes, and loses them.
        source = source.op.inputs[0]
        output = next((x.outputs[0] for x in output.consumers() if x.type == "Reshape"), None)
    if output is None or not _layer_before(source):
        return None
    if op.get_attr("is_training"):
        if not (updates := _updates(*op.outputs[1:3])):
            return None
        # The op's own statistics have no gradient.
        channels = 1 if op.get_attr("data_format") == b"NCHW" else source.shape.rank - 1
        mean, variance = tf.nn.moments(
            source, [n for n in range(source.shape.rank) if n != channels]
        )
    return _Norm(source, output, gamma, beta, mean, variance, op.get_attr("epsilon"), updates)


def _unfused(op: Any) -> _Norm | None:
    """`tf.nn.batch_normalization` within slim's layer: x * scale + (beta - mean * scale)."""
    if op.type not in ("Add", "AddV2") or "BatchNorm/batchnorm" not in op.name:
        return None
    product, shift = (x.op for x in op.inputs)
    if (product.type, shift.type) != ("Mul", "Sub"):
        return None
    source, scale = product.inputs
    root, gamma = scale.op.inputs if scale.op.type == "Mul" else (scale, 1.0)
    variance, epsilon = root.op.inputs[0].op.inputs
    mean = shift.inputs[1].op.inputs[0]
    updates = _updates(mean, variance)
    return _Norm(source, op.outputs[0], gamma, shift.inputs[0], mean, variance, epsilon, updates)


def _layer_before(x: Tensor) -> list[Any]:
    """The layer, and the op that undoes its dilation if it has one."""
    op = x.op.inputs[0].op if x.op.type == "Identity" else x.op
    chain = [op.inputs[0].op, op] if op.type == "BatchToSpaceND" else [op]
    return chain if chain[0].type in LAYERS else []


def _again(op: Any, first: Tensor, *others: Tensor) -> Tensor:
    name, attributes = f"{op.name.rpartition('/')[2]}_Fold", dict(op.node_def.attr)
    return op.graph.create_op(op.type, [first, *others], name=name, attrs=attributes).outputs[0]


def _folded(norm: _Norm, chain: list[Any], freeze_delay: int | None) -> Tensor:
    layer = chain[0]
    is_nchw = layer.type != "MatMul" and layer.get_attr("data_format") == b"NCHW"

    def per_channel(x: Tensor) -> Tensor:
        return x[:, None, None] if is_nchw else x

    own = tf.rsqrt(norm.variance + norm.epsilon)
    steady = tf.rsqrt(norm.updates[1].inputs[0] + norm.epsilon) if norm.updates else own
    source, weights = layer.inputs
    scale = norm.gamma * steady
    if layer.type == "DepthwiseConv2dNative":
        scale = tf.reshape(scale, weights.shape[2:])
    x = _again(layer, source, tf.multiply(weights, scale, "mul_fold"))
    for op in chain[1:]:
        x = _again(op, x, *op.inputs[1:])
    if norm.updates:
        factor, offset = own / steady, tf.zeros_like(own)
        if freeze_delay is not None:
            is_frozen = quantizers.has_reached(freeze_delay)
            drift = norm.gamma * (norm.mean * own - norm.updates[0].inputs[0] * steady)
            factor, offset = tf.where_v2(is_frozen, 1.0, factor), tf.where_v2(is_frozen, drift, 0.0)
            for distance in (op.outputs[0] for op in norm.updates):
                readers = distance.consumers()
                reroute(distance, tf.where_v2(is_frozen, 0.0, distance), readers)
        x = tf.multiply(per_channel(factor), x, "post_conv_mul")
        x = tf.add(x, per_channel(offset), "correction_add")
    return tf.add(x, per_channel(norm.beta - norm.mean * norm.gamma * own), "add_fold")
