"""Reads and edits finished graphs through private parts of TensorFlow."""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from harness.compat._users_graphs import set_attribute

_RESERVATIONS = weakref.WeakKeyDictionary[Any, Any]()


def op_definition(op: str) -> Any:
    """Returns the `OpDef` of an op type, or None if this TensorFlow has no such op."""
    from tensorflow.python.framework import op_def_registry

    return op_def_registry.get(op)


def function_body(function: Any, library: Any) -> tuple[Any, list[str]]:
    """Returns a `FunctionDef` as a `GraphDef`, and the names of the tensors that it returns.

    The function's arguments become placeholders. `library` is a `FunctionDefLibrary` with the
    functions that it calls.
    """
    import tensorflow as tf
    from tensorflow.python.framework import function_def_to_graph

    with tf.Graph().as_default():
        # The conversion looks up the functions that this one calls in the default graph.
        tf.import_graph_def(tf.compat.v1.GraphDef(library=library))
        body, flat_names = function_def_to_graph.function_def_to_graph_def(function)
    return body, [flat_names[function.ret[result.name]] for result in function.signature.output_arg]


def optimization_barrier(*tensors: Any) -> list[Any]:
    """Returns the same values behind a barrier, across which XLA neither moves nor fuses ops."""
    from tensorflow.compiler.tf2xla.python import xla

    return list(xla.optimization_barrier(*tensors))


@contextlib.contextmanager
def reserved(graph: Any) -> Iterator[None]:
    """A context manager in which only this thread can add ops to `graph`, or reserve it.

    It first waits for any op, or any whole `tf.while_loop`, that another thread is building. It
    may be nested.
    """
    owner, lock = threading.get_ident(), _RESERVATIONS.setdefault(graph, threading.RLock())
    # The lock with which a session loads the graph holds back every thread that builds an op.
    with lock, graph._session_run_lock():
        usual = graph._mutation_lock
        graph._mutation_lock = lambda: (
            contextlib.nullcontext() if threading.get_ident() == owner else usual()
        )
        try:
            yield
        finally:
            graph._mutation_lock = usual


def reroute(old: Any, new: Any, readers: list[Any] | None = None) -> None:
    """Edits the graph in place, so that the ops that read the tensor `old` read `new` instead.

    If `readers` is given, only those ops are changed.
    """
    for op in old.consumers() if readers is None else readers:
        for place, tensor in enumerate(list(op.inputs)):
            if tensor is old:
                op._update_input(place, new)


def wait_for(op: Any, other: Any) -> None:
    """Adds `other` to the control inputs of `op`, which has already been built."""
    op._add_control_input(other)


def set_xla_scope(op: Any, scope: str) -> None:
    """Puts an op into a named scope. XLA never clusters ops of different scopes together."""
    set_attribute(op, "_XlaInternalScope", scope)


def keep_out_of_xla(op: Any) -> None:
    """Excludes an op from XLA's clusters, so that it runs with TensorFlow's own kernel."""
    set_attribute(op, "_XlaCompile", False)


def parse_saved_model(content: bytes) -> list[Any]:
    """Returns the `MetaGraphDef`s in the content of a saved_model.pb file."""
    from tensorflow.core.protobuf import saved_model_pb2

    return list(saved_model_pb2.SavedModel.FromString(content).meta_graphs)


def parse_asset(content: bytes) -> Any:
    """Parses a serialized `AssetFileDef`, which names one asset file of a SavedModel."""
    from tensorflow.core.protobuf import meta_graph_pb2

    return meta_graph_pb2.AssetFileDef.FromString(content)


def extend_graph(graph: Any, graph_def: Any) -> list[Any]:
    """Adds the nodes of `graph_def` to `graph` under their exact names, and returns the new ops.

    Unlike with `tf.import_graph_def`, their inputs may name ops that are already in the graph.
    """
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
