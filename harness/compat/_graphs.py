"""What rewriting a GraphDef needs, and TensorFlow keeps private."""

import functools
from collections.abc import Callable
from typing import Any


def op_definition(op: str) -> Any:
    """The OpDef, or None if this TensorFlow has no such op."""
    from tensorflow.python.framework import op_def_registry

    return op_def_registry.get(op)


def function_body(function: Any, library: Any) -> tuple[Any, list[str]]:
    """A FunctionDef as a GraphDef whose arguments are placeholders, and its result tensors."""
    import tensorflow as tf
    from tensorflow.python.framework import function_def_to_graph

    with tf.Graph().as_default():
        # The conversion looks up the functions that this one calls in the default graph.
        tf.import_graph_def(tf.compat.v1.GraphDef(library=library))
        body, flat_names = function_def_to_graph.function_def_to_graph_def(function)
    return body, [flat_names[function.ret[result.name]] for result in function.signature.output_arg]


def optimization_barrier(*tensors: Any) -> list[Any]:
    """The same tensors. XLA moves and merges no op across it."""
    from tensorflow.compiler.tf2xla.python import xla

    return list(xla.optimization_barrier(*tensors))


def reroute(old: Any, new: Any, readers: list[Any] | None = None) -> None:
    """Makes every op that reads the tensor `old`, or each of `readers`, read `new`."""
    for op in old.consumers() if readers is None else readers:
        for place, tensor in enumerate(list(op.inputs)):
            if tensor is old:
                op._update_input(place, new)


def wait_for(op: Any, other: Any) -> None:
    """Gives a finished op one more control input."""
    op._add_control_input(other)


def set_xla_scope(op: Any, scope: str) -> None:
    """XLA's auto-clustering keeps ops of different scopes apart."""
    from tensorflow.core.framework import attr_value_pb2

    op._set_attr("_XlaInternalScope", attr_value_pb2.AttrValue(s=scope.encode()))


def keep_out_of_xla(op: Any) -> None:
    """Has a finished op run with TensorFlow's own kernel, between XLA's clusters."""
    from tensorflow.core.framework import attr_value_pb2

    op._set_attr("_XlaCompile", attr_value_pb2.AttrValue(b=False))


def parse_saved_model(content: bytes) -> list[Any]:
    """The meta graphs of a saved_model.pb."""
    from tensorflow.core.protobuf import saved_model_pb2

    return list(saved_model_pb2.SavedModel.FromString(content).meta_graphs)


def parse_asset(content: bytes) -> Any:
    """An AssetFileDef."""
    from tensorflow.core.protobuf import meta_graph_pb2

    return meta_graph_pb2.AssetFileDef.FromString(content)


def lite() -> Any:
    """TF2's `tf.lite`, whose converter keeps signatures."""
    import tensorflow as tf

    return tf.lite


def extend_graph(graph: Any, graph_def: Any) -> list[Any]:
    """Adds nodes that may read the graph's own, under their very names. Returns their ops."""
    from tensorflow.python.client import pywrap_tf_session as c_api
    from tensorflow.python.framework import c_api_util

    scoped, added = c_api_util.ScopedTFImportGraphDefOptions(), {x.name for x in graph_def.node}
    c_api.TF_ImportGraphDefOptionsSetValidateColocationConstraints(scoped.options, False)
    for source in {source for node in graph_def.node for source in node.input}:
        name, _, index = source.removeprefix("^").partition(":")
        if name in added:
            continue
        op, place = graph.get_operation_by_name(name), int(index or 0)
        if source.startswith("^"):
            c_api.TF_ImportGraphDefOptionsRemapControlDependency(scoped.options, name, op._c_op)
        else:
            output = op.outputs[place]._as_tf_output()
            c_api.TF_ImportGraphDefOptionsAddInputMapping(scoped.options, name, place, output)
    with c_api_util.tf_buffer(graph_def.SerializeToString()) as data, graph._c_graph.get() as inner:
        results = c_api.TF_GraphImportGraphDefWithResults(inner, data, scoped.options)
    c_api.TF_DeleteImportGraphDefResults(results)
    return list(graph._add_new_tf_operations(compute_devices=False))


def wrap_gradient(op_type: str, wrapper: Callable[..., Any]) -> None:
    """Puts `wrapper` in the place of an op type's gradient function, which it is given first."""
    from tensorflow.python.framework import ops

    entry = ops._gradient_registry._registry[op_type]
    entry["type"] = functools.partial(wrapper, entry["type"])
