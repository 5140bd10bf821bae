"""Evaluates small elementwise subgraphs with NumPy, to find out what they compute.

Every library builds dropout or a moving average from different ops, so these are recognised by
their results on chosen numbers. Opening a session for each subgraph would be far too slow.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from harness.compat import tf
from harness.export.graph.editable import COPIES, Graph, Node, data_inputs

# Ops that output the values of their first input, at most in another shape.
PASS_THROUGH = COPIES | {
    *("StopGradient", "Snapshot", "CheckNumerics", "EnsureShape"),
    *("Reshape", "Squeeze", "ExpandDims", "Tile", "BroadcastTo"),
}
_FORMULAS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("Add", "AddV2"), np.add),
    **dict.fromkeys(("Div", "RealDiv"), np.divide),
    **dict.fromkeys(("Select", "SelectV2"), np.where),
    "AddN": lambda *terms: sum(terms),
    "Ceil": np.ceil,
    "DivNoNan": lambda x, y: np.where(y == 0, 0, np.divide(x, y)),
    "Equal": np.equal,
    "Exp": np.exp,
    "Floor": np.floor,
    "Greater": np.greater,
    "GreaterEqual": np.greater_equal,
    "Less": np.less,
    "LessEqual": np.less_equal,
    "LogicalAnd": np.logical_and,
    "LogicalNot": np.logical_not,
    "LogicalOr": np.logical_or,
    "Maximum": np.maximum,
    "Minimum": np.minimum,
    "Mul": np.multiply,
    "Neg": np.negative,
    "NotEqual": np.not_equal,
    "Pow": np.power,
    "Reciprocal": np.reciprocal,
    "Relu": lambda x: np.maximum(x, 0),
    "Round": np.rint,
    "Rsqrt": lambda x: 1 / np.sqrt(x),
    "Sign": np.sign,
    "Sqrt": np.sqrt,
    "Square": np.square,
    "Sub": np.subtract,
}
OPS = {*PASS_THROUGH, *_FORMULAS, "Cast", "Fill", "ZerosLike"}

_MAX_DEPTH = 100


class Unknown(Exception):
    """Raised when a tensor cannot be evaluated, because it needs a value that was not given."""


def _unknown(tensor: str) -> Any:
    raise Unknown(tensor)


def operands(node: Node) -> list[str]:
    """Returns the names of the inputs whose values `evaluate` needs for a node of a type in `OPS`.

    It leaves out inputs that do not affect the values, such as a Reshape's shape or a Switch's
    predicate. For a node of any other type, it returns all data inputs.
    """
    inputs = data_inputs(node)
    if node.op in PASS_THROUGH:
        return inputs[:1]
    return {"Fill": inputs[1:], "ZerosLike": []}.get(node.op, inputs)


def is_number(value: Any) -> bool:
    """Returns whether an array can be treated as one number: it has one element, or only zeros."""
    return value.dtype != object and (value.size == 1 or not (value.flat[:8].any() or value.any()))


def evaluate(
    graph: Graph,
    tensor: str,
    given: Mapping[str, Any] | None = None,
    otherwise: Callable[[str], Any] = _unknown,
) -> Any:
    """Computes the value of a tensor with NumPy, in float64 and ignoring shapes.

    Args:
        graph: The graph that holds the tensor.
        tensor: The name of the tensor to compute.
        given: Values to assume for some tensors, by name.
        otherwise: Returns the value of a tensor that is not given, not a scalar constant, and not
            the output of an op in `OPS`. The default raises `Unknown`.
    """
    known = dict(given or {})

    def value(tensor: str, depth: int) -> Any:
        if tensor not in known:
            known[tensor] = np.asarray(computed(tensor, depth), np.float64)
        return known[tensor]

    def computed(tensor: str, depth: int) -> Any:
        node = graph.producer(tensor)
        if tensor in graph.values and is_number(graph.values[tensor]):
            return graph.values[tensor].flat[0] if graph.values[tensor].size else 0
        if node.op not in OPS or depth > _MAX_DEPTH:
            return otherwise(tensor)
        inputs = [value(x, depth + 1) for x in operands(node)]
        if node.op == "Cast":
            kind = tf.as_dtype(node.attr["DstT"].type)
            if kind.is_integer:
                return np.trunc(inputs[0])
            return inputs[0] != 0 if kind.is_bool else inputs[0]
        if node.op in _FORMULAS:
            return _FORMULAS[node.op](*inputs)
        return inputs[0] if inputs else 0

    with np.errstate(all="ignore"):
        return value(tensor, 0)


def truth(graph: Graph, tensor: str) -> bool | None:
    """Returns the value of a boolean tensor if it is computed only from constants, or else None."""
    try:
        return bool(evaluate(graph, tensor))
    except Unknown:
        return None
