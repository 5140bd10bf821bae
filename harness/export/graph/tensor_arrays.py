"""Replaces TensorArrays and TensorLists with dense tensors that hold one element per row."""

from collections.abc import Sequence
from typing import Any

from harness.compat import Tensor, tf
from harness.export.graph.editable import Graph, Node, data_inputs

# The ops of both kinds, by what they do.
OPS = {
    **dict.fromkeys(("TensorArrayV3", "TensorListReserve", "EmptyTensorList"), "create"),
    **dict.fromkeys(("TensorArrayScatterV3", "TensorListScatterIntoExistingList"), "fill"),
    **dict.fromkeys(("TensorArrayWriteV3", "TensorListSetItem"), "write"),
    **dict.fromkeys(("TensorArrayReadV3", "TensorListGetItem"), "read"),
    **dict.fromkeys(("TensorArrayGatherV3", "TensorListGather"), "read"),
    **dict.fromkeys(("TensorArraySizeV3", "TensorListLength"), "size"),
    **dict.fromkeys(("TensorListFromTensor", "TensorListStack"), "keep"),
    **dict.fromkeys(("TensorArrayConcatV3", "TensorListConcatV2"), "join"),
    "TensorListPushBack": "append",
}


class ShapeChanged(Exception):
    """Tells `functional.rebuilt` to start again, because a shape that it assumed was wrong.

    The shape is that of a loop variable, or of a TensorArray's elements. The corrected shape is
    recorded before this is raised, and the user never sees this exception.
    """


class DenseArrays:
    """Builds the dense-tensor equivalents of a graph's TensorArray and TensorList ops.

    It is used when a graph's loops are rebuilt for ONNX or TFLite. Each array becomes a tensor with
    one row for each element. It grows as it is written, and all its elements must have the same
    shape.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        # The shape of each array's elements, by the name of the node that creates the array.
        self._element_shapes: dict[str, Any] = {}

    def apply(self, node: Node, inputs: Sequence[Any]) -> list[Any]:
        """Builds the dense equivalent of a TensorArray or TensorList op, and returns its outputs.

        `node` is the op in the old graph, and `inputs` are its inputs, already rebuilt in the
        default graph. If a write first reveals the shape of an array's elements, this records the
        shape and raises `ShapeChanged`, so that the caller builds the graph again.
        """
        action, is_list = OPS[node.op], "List" in node.op
        if action == "create":
            return self._create(node, inputs)
        # A TensorArray op takes its handle first and its flow last. Here the flow holds the array.
        array, rest = (inputs[0], inputs[1:]) if is_list else (inputs[-1], inputs[1:-1])
        if action == "keep":
            return [array]
        if action == "fill":
            return [rest[0] if is_list else rest[1]]
        if action == "read":
            return [tf.gather(array, rest[0])]
        if action == "size":
            return [tf.shape(array)[0]]
        if action == "join":
            return [tf.reshape(array, tf.concat([[-1], tf.shape(array)[2:]], 0))]
        index, value = rest if action == "write" else (tf.shape(array)[0], rest[0])
        if array.shape.rank != (value.shape.rank or 0) + 1:
            if (name := self._creator(node)) in self._element_shapes:
                raise ValueError(f"the elements of the TensorArray {name} differ in rank")
            self._element_shapes[name] = value.shape
            raise ShapeChanged
        return [_written(array, index, value)]

    def _create(self, node: Node, inputs: Sequence[Any]) -> list[Any]:
        dtype = tf.as_dtype(node.attr["element_dtype" if "List" in node.op else "dtype"].type)
        size = 0 if node.op == "EmptyTensorList" else inputs[-1]
        dims = self._element_shapes.get(node.name, tf.TensorShape([])).as_list()
        array = tf.zeros([size, *(size or 1 for size in dims)], dtype)
        return [array] if "List" in node.op else [None, array]

    def _creator(self, node: Node) -> str:
        while OPS.get(node.op) != "create":
            node = self._graph.producer(data_inputs(node)[0])
        return str(node.name)


def _written(array: Tensor, index: Tensor, value: Tensor) -> Tensor:
    """Returns `array` with row `index` set to `value`, padded first if it is too small."""
    # The converters support neither Pad nor Select on booleans.
    if value.dtype == tf.bool:
        return tf.cast(_written(tf.cast(array, tf.int32), index, tf.cast(value, tf.int32)), tf.bool)
    held = tf.shape(array)
    needed = tf.concat([[tf.maximum(index + 1, held[0])], tf.shape(value)], 0)
    array = tf.pad(array, tf.stack([held * 0, needed - held], 1))
    is_row = tf.reshape(tf.equal(tf.range(needed[0]), index), [-1] + [1] * value.shape.rank)
    result = tf.where_v2(is_row, tf.expand_dims(value, 0), array)
    result.set_shape([None, *value.shape])
    return result
