"""What running a user's own `model_fn` and `input_fn` needs, and TensorFlow keeps private."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple


class Slice(NamedTuple):
    """Where a variable lies in a checkpoint."""

    name: str
    shape: list[int]
    # SaveV2's `shape_and_slices`. It is empty for a variable that is not partitioned.
    spec: str


def slice_of(variable: Any) -> Slice:
    if info := getattr(variable, "_save_slice_info", None):
        return Slice(info.full_name, list(map(int, info.full_shape)), info.spec)
    return Slice(variable.op.name, variable.shape.as_list() if variable.shape else [], "")


def set_attribute(op: Any, name: str, value: Any) -> None:
    """Changes a finished op. The value is a bool, an int, a string or a `TensorProto`."""
    import tensorflow as tf

    field = {bool: "b", int: "i", str: "s"}.get(type(value), "tensor")
    op._set_attr(name, tf.compat.v1.AttrValue(**{field: value.encode() if field == "s" else value}))


def is_seeded_by_place(op: Any) -> bool:
    """Whether a random op was given no seed, and so took the number of an op just before it."""
    return bool(0 < op._id - op.get_attr("seed2") <= 4)


def iterator_handle(iterator: Any) -> Any:
    return iterator._iterator_resource


def loops_around(op: Any) -> list[str]:
    """The frame names of the `while_loop`s of TF1's kind that it lies in."""
    context, names = op._get_control_flow_context(), []
    while context is not None:
        names += [context.name] * context.IsWhileContext()
        context = context.outer_context
    return names


def runs_whenever(op: Any, other: Any) -> bool:
    """Whether each TF1 branch and loop that holds the outputs of `op` also holds `other`."""
    from tensorflow.python.ops import control_flow_util

    own, context = control_flow_util.GetOutputContext(op), other._get_control_flow_context()
    return bool(control_flow_util.IsContainingContext(context, own))


def successors(op: Any) -> list[Any]:
    """The ops that read an output of this one, or have it as a control input."""
    return [*(x for output in op.outputs for x in output.consumers()), *op._control_outputs]


@contextlib.contextmanager
def in_branch_of(op: Any) -> Iterator[None]:
    """New ops go into the graph and the `tf.cond` branch of this one, even if it is finalized."""
    graph = op.graph
    with graph.as_default(), graph.control_dependencies(None):
        outer = graph._get_control_flow_context(), graph._finalized
        graph._set_control_flow_context(op._get_control_flow_context())
        graph._finalized = False
        try:
            yield
        finally:
            graph._set_control_flow_context(outer[0])
            graph._finalized = outer[1]


@contextlib.contextmanager
def noting_static_shapes() -> Iterator[dict[Any, Any]]:
    """Maps each constant that `tf.shape` or `tf.size` gives in the block to the op it measured."""
    import tensorflow as tf
    from tensorflow.python.ops import array_ops

    found: dict[Any, Any] = {}

    def noting(measure: Callable[..., Any], input: Any, *arguments: Any, **keywords: Any) -> Any:
        result = measure(input, *arguments, **keywords)
        if all(map(tf.is_symbolic_tensor, (input, result))) and result.op.type == "Const":
            found[result.op] = input.op
        return result

    originals = {name: getattr(array_ops, name) for name in ("shape_internal", "size_internal")}
    vars(array_ops).update({name: functools.partial(noting, x) for name, x in originals.items()})
    try:
        yield found
    finally:
        vars(array_ops).update(originals)


@contextlib.contextmanager
def after_tracing(change: Callable[[Any, bool], None]) -> Iterator[None]:
    """Calls `change` with each function's graph, and whether that is only a loop or a branch."""
    from tensorflow.python.framework import func_graph

    original = func_graph.func_graph_from_py_func

    def trace(*arguments: Any, **keywords: Any) -> Any:
        outer = graph = original(*arguments, **keywords)
        while getattr(outer, "is_control_flow_graph", False):
            outer = outer.outer_graph
        change(graph, not outer.building_function)
        return graph

    func_graph.func_graph_from_py_func = trace
    try:
        yield
    finally:
        func_graph.func_graph_from_py_func = original


def export_without_variables(estimator: Any, serving_input_fn: Any, directory: str) -> None:
    """Writes the graph and the assets that `export_saved_model` would. It needs no checkpoint."""
    import tensorflow as tf

    builder = tf.compat.v1.saved_model.Builder(directory)
    builder._has_saved_variables = True
    estimator._add_meta_graph_for_mode(
        builder, {"infer": serving_input_fn}, None, save_variables=False, check_variables=False
    )
    builder.save()
