"""Suggests a stored graph's inputs and outputs, for `--list_nodes`."""

import re
from collections.abc import Iterator

from harness.export.graph import flow
from harness.export.graph.editable import Graph, Node, data_inputs, node_of, reachable
from harness.export.sources.graph_files import LAYERS, MetaGraph, feeders, shape_of, tensors_of
from harness.export.sources.switches import value_by_name

_SCORING_OPS = {"Softmax", "Sigmoid", "ArgMax", "TopKV2", "LogSoftmax"}
_SCORING_NAME = re.compile(r"(logit|prob|pred|score|output|class|embedding)[^/]*$", re.IGNORECASE)
_TRAINING_SCOPE = re.compile(
    r"gradient|^save|loss|xent|cross_?entropy|accuracy|metric|summar", re.IGNORECASE
)
_NOT_FORWARD = re.compile(r"gradient|^save|summar", re.IGNORECASE)
_MAX_SUGGESTED = 20


def describe(meta: MetaGraph) -> Iterator[str]:
    """Yields the lines that --list_nodes prints: likely inputs, training switches and outputs.

    Training switches are placeholders or variables such as `is_training`.
    """
    graph = Graph(meta.proto.graph_def, [], [])
    nodes = list(graph.nodes.values())
    inputs, outputs = _likely_inputs(nodes), [x.removesuffix(":0") for x in meta.last_nodes]
    outputs = outputs or _likely_outputs(graph, inputs)
    if meta.signature.outputs:
        inputs, outputs = (
            [tensor for _, tensor in tensors_of(tensor_infos)]
            for tensor_infos in (meta.signature.inputs, meta.signature.outputs)
        )
    switches = [node.name for node in nodes if value_by_name(node) is not None]
    yield f"{meta.path} has {len(nodes)} nodes."
    for title, tensors in (
        ("Likely inputs", inputs),
        ("Training switches, which are set for inference", switches),
        ("Likely outputs", outputs),
    ):
        yield f"\n{title}:" + " none" * (not tensors)
        for tensor in tensors[:_MAX_SUGGESTED]:
            yield f"  {tensor:<40} {graph.producer(tensor).op:<24} {shape_of(graph, tensor)}"
    behind = reachable(outputs, lambda tensor: data_inputs(graph.producer(tensor)))
    if needed := [tensor for tensor in inputs if tensor in behind]:
        chosen = ",".join(outputs[:_MAX_SUGGESTED])
        yield f"\nTry --input_node_names={','.join(needed)} --output_node_names={chosen}"


def _likely_inputs(nodes: list[Node]) -> list[str]:
    """Returns the names of the tensors that are probably a stored graph's inputs for inference.

    These are the outputs of its input pipeline, and its placeholders, except those whose names
    suggest a flag such as `is_training`, a loss, a metric or a Saver.
    """
    plain = [node for node in nodes if node.op == "Placeholder" and value_by_name(node) is None]
    names = [node.name for node in plain if not _TRAINING_SCOPE.search(node.name)]
    return names + [tensor for node in nodes for tensor in feeders(node)]


def _likely_outputs(graph: Graph, inputs: list[str]) -> list[str]:
    """Returns the names of the nodes that are probably a stored graph's outputs for inference.

    It searches forwards from the tensors named in `inputs`. It prefers nodes after the last matmul
    or convolution whose op type or name suggests scores, and falls back on the last layers
    themselves.
    """
    reached, scopes = set(map(node_of, inputs)), flow.scopes(graph)
    forward = []
    for node in graph.ancestors(graph.nodes):
        is_reached = any(node_of(tensor) in reached for tensor in data_inputs(node))
        if is_reached and not _NOT_FORWARD.search(f"{node.name} {node.op}"):
            reached.add(node.name)
            forward.append(node)
    layers = [node for node in forward if node.op in LAYERS]
    inner = {node.name for node in graph.ancestors(x for node in layers for x in node.input)}
    last = {x.name for x in forward if x.name not in inner and not scopes[x.name]}
    kept = [x for x in graph.nodes.values() if x.name in last and "pred_id" not in x.name]
    plain = [node for node in kept if not _TRAINING_SCOPE.search(node.name)]
    scoring = [x.name for x in plain if x.op in _SCORING_OPS or _SCORING_NAME.search(x.name)]
    ending = [x.name for x in kept if x.op in ("Softmax", "Tanh")]
    sums = [node.name for node in kept if node.op == "BiasAdd"]
    return scoring or ending or sums or [node.name for node in kept if node.op in LAYERS]
