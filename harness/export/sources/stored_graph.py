"""The inference graph that a run of a user's model keeps among its assets."""

from harness.checkpoints import assets
from harness.checkpoints.loading import Checkpoint
from harness.compat import side_graph, tf
from harness.errors import InputError
from harness.export import inference
from harness.export.sources import graph_files
from harness.export.sources.graph_files import MetaGraph
from harness.spec import NoInferenceGraph, Serving

NAME = "inference.meta"


def serialise(serving: Serving) -> bytes:
    with side_graph().as_default():
        inputs, outputs = inference.build(serving)
        saver = tf.train.Saver(allow_empty=True)
        proto = saver.export_meta_graph(collection_list=[], clear_devices=True)
        signature = inference.signature(serving, inputs, outputs)
    proto.signature_def["serving_default"].CopyFrom(signature)
    content: bytes = proto.SerializeToString()
    if len(content) > assets.MAX_BYTES:
        raise NoInferenceGraph(f"its graph is over {assets.MAX_BYTES >> 20} MB without its weights")
    return content


def read(checkpoint: Checkpoint) -> MetaGraph:
    path = assets.find(checkpoint.prefix.parent, NAME)
    if path is None:
        raise InputError(
            f"--checkpoint: there is no assets/{NAME} beside {checkpoint.prefix}. Copy it too, or "
            "name nodes of the training graph with --output_node_names; --list_nodes suggests some."
        )
    return graph_files.read_graph(path, checkpoint.prefix)
