"""What rewriting a GraphDef needs, and TensorFlow keeps private."""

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


def parse_saved_model(content: bytes) -> list[Any]:
    """The meta graphs of a saved_model.pb."""
    from tensorflow.core.protobuf import saved_model_pb2

    return list(saved_model_pb2.SavedModel.FromString(content).meta_graphs)


def lite() -> Any:
    """TF2's `tf.lite`, whose converter keeps signatures."""
    import tensorflow as tf

    return tf.lite
