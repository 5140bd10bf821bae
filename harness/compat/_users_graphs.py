"""Inspects and edits the graph of a user's `model_fn` through private parts of TensorFlow.

If those parts changed, some of these functions would give a wrong answer and no error.
tests/unit/test_patches.py checks such functions.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from harness.patching import Patch, When, within

_STATIC_SHAPES = Patch(
    When.PLAIN_MODEL_FN,
    within("tensorflow.python.ops.array_ops", "shape_internal size_internal"),
    "Records which constants came from `tf.shape` or `tf.size`, so that gradient accumulation can "
    "tell which values depend on the batch size.",
)
_TRACING = Patch(
    When.PLAIN_MODEL_FN,
    "tensorflow.python.framework.func_graph.func_graph_from_py_func",
    "Lets harness edit the graph of each function, loop and branch that is traced, which cannot be "
    "done once the model is built.",
)


class Slice(NamedTuple):
    """The name and full shape of a variable's tensor in a checkpoint, and the variable's part.

    A partitioned variable is saved as a slice of a larger tensor, which `spec` describes.
    """

    name: str
    shape: list[int]
    # SaveV2's `shape_and_slices`. It is empty for a variable that is not partitioned.
    spec: str


def slice_of(variable: Any) -> Slice:
    """Returns the name and shape under which a variable is saved, and its part if partitioned."""
    if info := getattr(variable, "_save_slice_info", None):
        return Slice(info.full_name, list(map(int, info.full_shape)), info.spec)
    return Slice(variable.op.name, variable.shape.as_list() if variable.shape else [], "")


def set_attribute(op: Any, name: str, value: Any) -> None:
    """Sets an attribute of an existing op to a bool, an int, a string or a `TensorProto`."""
    import tensorflow as tf

    field = {bool: "b", int: "i", str: "s"}.get(type(value), "tensor")
    op._set_attr(name, tf.compat.v1.AttrValue(**{field: value.encode() if field == "s" else value}))


def iterator_handle(iterator: Any) -> Any:
    """Returns the resource tensor of a TF1 `tf.data` iterator."""
    return iterator._iterator_resource


def loops_around(op: Any) -> list[str]:
    """Returns the frame names of the TF1 `while_loop`s that contain an op, innermost first."""
    context, names = op._get_control_flow_context(), []
    while context is not None:
        names += [context.name] * context.IsWhileContext()
        context = context.outer_context
    return names


def runs_whenever(op: Any, other: Any) -> bool:
    """Returns whether `other` lies inside every TF1 branch and loop that holds `op`'s outputs.

    If so, whenever the op `other` runs, the `tf.cond` branches around `op` have been taken too. It
    compares only control flow contexts, and not dependencies.
    """
    from tensorflow.python.ops import control_flow_util

    own, context = control_flow_util.GetOutputContext(op), other._get_control_flow_context()
    return bool(control_flow_util.IsContainingContext(context, own))


def successors(op: Any) -> list[Any]:
    """Returns the ops that read an output of `op`, or have it as a control input."""
    return [*(x for output in op.outputs for x in output.consumers()), *op._control_outputs]


@contextlib.contextmanager
def in_branch_of(op: Any) -> Iterator[None]:
    """Makes the block add its ops to the graph of `op`, in the same TF1 branch or loop as `op`.

    It works even if the graph is finalized, and clears any enclosing control dependencies.
    """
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
    """Yields a dictionary of the constants that `tf.shape` and `tf.size` return in the block.

    Each Const op is mapped to the op whose output's static shape it was taken from.
    """
    import tensorflow as tf

    found: dict[Any, Any] = {}

    def noting(measure: Callable[..., Any], input: Any, *arguments: Any, **keywords: Any) -> Any:
        result = measure(input, *arguments, **keywords)
        if all(map(tf.is_symbolic_tensor, (input, result))) and result.op.type == "Const":
            found[result.op] = input.op
        return result

    with _STATIC_SHAPES.wrapping(noting):
        yield found


def after_tracing(change: Callable[[Any, bool], None]) -> contextlib.AbstractContextManager[None]:
    """Returns a context that calls `change` after TensorFlow traces a function, loop or branch.

    Args:
        change: Gets the traced `FuncGraph`, which it may edit in place, and a bool. That is true if
            the graph is the body of a loop or a branch that lies in no `tf.function`.
    """

    def trace(original: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        outer = graph = original(*arguments, **keywords)
        while getattr(outer, "is_control_flow_graph", False):
            outer = outer.outer_graph
        change(graph, not outer.building_function)
        return graph

    return _TRACING.wrapping(trace)


def export_without_variables(estimator: Any, serving_input_fn: Any, directory: str) -> None:
    """Writes an Estimator's SavedModel to `directory`, with its graph and assets but no variables.

    It needs no checkpoint, so it can show before training whether the real export would fail.
    """
    import tensorflow as tf

    builder = tf.compat.v1.saved_model.Builder(directory)
    builder._has_saved_variables = True
    estimator._add_meta_graph_for_mode(
        builder, {"infer": serving_input_fn}, None, save_variables=False, check_variables=False
    )
    builder.save()
