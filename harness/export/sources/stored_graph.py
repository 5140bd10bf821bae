"""Saves and loads `inference.meta`, the inference graph of a user's own model.

Training stores it among the run's assets, so that `harness.freeze` needs none of the user's code.
"""

import os
from pathlib import Path

from harness.checkpoints import assets, stored_names
from harness.checkpoints.loading import Checkpoint
from harness.compat import side_graph, tf
from harness.errors import InputError
from harness.export import inference
from harness.export.graph import writes
from harness.export.sources import graph_files
from harness.export.sources.graph_files import MetaGraph
from harness.spec import NoInferenceGraph, Serving
from harness.storage import files

NAME = "inference.meta"


def assets_of(serving: Serving) -> dict[str, bytes]:
    """Builds a model's inference graph, and returns the files to store with its checkpoints.

    `serving` describes how to build that graph. The result maps file names to contents:
    `inference.meta`, and any vocabulary files that its lookup tables read. Nothing is written to
    disk.
    """
    with side_graph().as_default():
        inputs, outputs = inference.build(serving)
        saver = stored_names.saver(allow_empty=True)
        proto = saver.export_meta_graph(collection_list=[], clear_devices=True)
        signature = inference.signature(serving, inputs, outputs)
        if init_op := inference.init_op():
            proto.collection_def[tf.saved_model.MAIN_OP_KEY].node_list.value.append(init_op.name)
        named = tf.get_collection(tf.GraphKeys.ASSET_FILEPATHS)
    proto.signature_def["serving_default"].CopyFrom(signature)
    found = {}
    for number, tensor in enumerate(named):
        path = Path(os.fsdecode(tf.get_static_value(tensor).item()))
        if path.is_file():
            name = f"{number}-{path.name}"
            found[name] = files.read_bytes(path, name, assets.MAX_BYTES)
            proto.asset_file_def.add(filename=name).tensor_info.name = tensor.name
    content: bytes = proto.SerializeToString()
    if len(content) > assets.MAX_BYTES:
        raise NoInferenceGraph(
            f"the model's inference graph is over {assets.MAX_BYTES >> 20} MB without its weights"
        )
    return {**found, NAME: content}


def require_variables(content: bytes) -> None:
    """Checks that the training graph saves every variable that the inference graph restores.

    Args:
        content: The serialized inference MetaGraphDef. The training graph is the default graph.

    Raises:
        NoInferenceGraph: A variable is not saved by training, or has another size there.
    """
    nodes = {node.name: node for node in tf.MetaGraphDef.FromString(content).graph_def.node}
    saved = {name for _, name in stored_names.of_variables()}
    saved |= {
        x.name for each in tf.get_collection(tf.GraphKeys.SAVEABLE_OBJECTS) for x in each.specs
    }
    for node in (node for node in nodes.values() if node.op == "RestoreV2"):
        for name in map(bytes.decode, nodes[node.input[1]].attr["value"].tensor.string_val):
            if name not in saved:
                raise NoInferenceGraph(
                    f"prediction needs the variable {name}, which training does not make"
                )
    for variable in tf.global_variables():
        if (node := nodes.get(variable.op.name)) and node.op in writes.VARIABLES:
            shape = tf.TensorShape(node.attr["shape"].shape)
            if shape.num_elements() != variable.shape.num_elements():
                raise NoInferenceGraph(
                    f"the variable {node.name} has shape {shape} in prediction and "
                    f"{variable.shape} in training"
                )


def read(checkpoint: Checkpoint) -> MetaGraph:
    """Returns the inference graph that training stored beside a checkpoint of a user's model."""
    path = assets.find(checkpoint.prefix.parent, NAME)
    if path is None:
        raise InputError(
            f"--checkpoint: there is no assets/{NAME}, the model's inference graph, beside "
            f"{checkpoint.prefix}. Copy the run's assets directory there. If the run has no such "
            "file and trains a plain model_fn, run harness.train again with --serving_input_fn. Or "
            "export nodes of the training graph with --output_node_names; --list_nodes suggests "
            "node names."
        )
    return graph_files.read_graph(path, checkpoint.prefix)
