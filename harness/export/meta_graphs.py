"""Reads the graph of a `.meta` file or a SavedModel, without needing the ops that it uses."""

import collections
import functools
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from harness.checkpoints import loading
from harness.compat import parse_saved_model, tf
from harness.errors import InputError
from harness.export.flags import is_saved_model
from harness.export.graph import Node, node_of, port_of
from harness.export.inference_form import PLACEHOLDERS, is_training_switch

log = logging.getLogger(__name__)

MAX_BYTES = 2**31 - 1

_FEEDERS = ("IteratorGetNext", "QueueDequeue")
_PARSERS = ("ParseExample",)
_SCORING_OPS = {"Softmax", "Sigmoid", "ArgMax", "TopKV2", "LogSoftmax"}
_SCORING_NAME = re.compile(r"(logit|prob|pred|score|output|class|embedding)[^/]*$", re.IGNORECASE)
_TRAINING_SCOPE = re.compile(
    r"gradient|^save|loss|xent|cross_?entropy|accuracy|metric|summar", re.IGNORECASE
)
_MAX_SUGGESTED = 20


@dataclass(frozen=True)
class MetaGraph:
    proto: Any
    # The file or directory, and the prefix of the variables, which may have none.
    path: Path
    variables: Path

    @functools.cached_property
    def signature(self) -> Any:
        """The serving signature, or an empty one."""
        named = {k: v for k, v in sorted(self.proto.signature_def.items()) if k[:2] != "__"}
        usual = named.get("serving_default") or named.get("predict")
        if named and not usual:
            log.info("There is no default signature, so %r is used.", next(iter(named)))
        return usual or next(iter(named.values()), self.proto.signature_def.GetEntryClass()().value)


def read(name: str) -> MetaGraph:
    if is_saved_model(name):
        given = Path(name).expanduser()
        directory = given if given.is_dir() else given.parent
        loading.refuse_unusable_path(directory, "--checkpoint")
        graphs = _parsed(directory / "saved_model.pb", parse_saved_model)
        proto = max(graphs, key=lambda graph: "serve" in graph.meta_info_def.tags)
        return MetaGraph(proto, directory, directory / "variables/variables")
    prefix = loading.locate(name, "--checkpoint").prefix
    return read_meta(Path(f"{prefix}.meta"), prefix)


def read_meta(path: Path, prefix: Path) -> MetaGraph:
    (proto,) = _parsed(path, lambda content: [tf.MetaGraphDef.FromString(content)])
    return MetaGraph(proto, path, prefix)


def _parsed(path: Path, parse: Any) -> Any:
    if not path.is_file():
        raise InputError(
            f"--checkpoint: {path} is missing, and node names refer to its graph. Copy it too."
        )
    try:
        graphs = parse(path.read_bytes()) if path.stat().st_size <= MAX_BYTES else []
    except DecodeError:
        graphs = []
    for graph in graphs:
        names = {node.name for node in graph.graph_def.node}
        if not names or not all(node_of(x) in names for n in graph.graph_def.node for x in n.input):
            graphs = []
    if not graphs:
        raise InputError(f"--checkpoint: {path} is damaged, or over 2 GB. Copy or save it again.")
    return graphs


def shape_of(node: Node, port: int) -> list[int | None] | None:
    if "_output_shapes" in node.attr and port < len(node.attr["_output_shapes"].list.shape):
        proto = node.attr["_output_shapes"].list.shape[port]
    elif node.op in PLACEHOLDERS and "shape" in node.attr:
        proto = node.attr["shape"].shape
    else:
        return None
    return None if proto.unknown_rank else [d.size if d.size >= 0 else None for d in proto.dim]


def describe(meta: MetaGraph) -> Iterator[str]:
    """The lines of --list_nodes."""
    nodes = list(meta.proto.graph_def.node)
    inputs, outputs = _likely_inputs(nodes), _likely_outputs(nodes)
    if meta.signature.outputs:
        inputs, outputs = (
            [info.name.removesuffix(":0") for _, info in sorted(side.items())]
            for side in (meta.signature.inputs, meta.signature.outputs)
        )
    by_name = {node.name: node for node in nodes}
    # A graph that parses records is cut behind that.
    read = {tensor.removesuffix(":0") for node in nodes for tensor in node.input}
    parsed = sorted(x for x in read if x[0] != "^" and by_name[node_of(x)].op.startswith(_PARSERS))
    if set(parsed) & _behind(by_name, outputs) and not any(map(feeders, nodes)):
        inputs = [x for x in inputs if by_name[node_of(x)].attr["dtype"].type != tf.string] + parsed
    switches = [node.name for node in nodes if is_training_switch(node)]
    yield f"{meta.path} has {len(nodes)} nodes."
    for title, tensors in (
        ("Likely inputs", inputs),
        ("Training switches, which become False", switches),
        ("Likely outputs", outputs),
    ):
        yield f"\n{title}:" + " none" * (not tensors)
        for tensor in tensors[:_MAX_SUGGESTED]:
            node, port = by_name[node_of(tensor)], port_of(tensor)
            yield f"  {tensor:<40} {node.op:<24} {shape_of(node, port)}"
    behind = _behind(by_name, outputs)
    if needed := [tensor for tensor in inputs if tensor in behind]:
        chosen = ",".join(outputs[:_MAX_SUGGESTED])
        yield f"\nTry --input_node_names={','.join(needed)} --output_node_names={chosen}"


def feeders(node: Node) -> list[str]:
    """The tensors by which an input pipeline feeds the graph."""
    if not node.op.startswith(_FEEDERS):
        return []
    count = len(node.attr["output_types" if "Iterator" in node.op else "component_types"].list.type)
    return [f"{node.name}:{port}".removesuffix(":0") for port in range(count)]


def _likely_inputs(nodes: list[Node]) -> list[str]:
    plain = [node for node in nodes if node.op == "Placeholder" and not is_training_switch(node)]
    names = [node.name for node in plain if not _TRAINING_SCOPE.search(node.name)]
    return names + [tensor for node in nodes for tensor in feeders(node)]


def _likely_outputs(nodes: list[Node]) -> list[str]:
    """Scoring nodes that depend on an input, or else the last sum of a layer that does."""
    readers = collections.defaultdict(list)
    for node in nodes:
        for tensor in node.input if not _TRAINING_SCOPE.search(node.name) else ():
            readers[tensor.partition(":")[0]].append(node.name)
    reached: set[str] = set()
    pending = list(map(node_of, _likely_inputs(nodes)))
    while pending:
        fresh = set(readers[pending.pop()]) - reached
        reached |= fresh
        pending += fresh
    forward = [node for node in nodes if node.name in reached]
    scoring = [n.name for n in forward if n.op in _SCORING_OPS or _SCORING_NAME.search(n.name)]
    return scoring or [node.name for node in forward if node.op == "BiasAdd"][-1:]


def _behind(nodes: dict[str, Node], tensors: list[str]) -> set[str]:
    seen, pending = set(), list(tensors)
    while pending:
        if (tensor := pending.pop().removesuffix(":0")) not in seen and tensor[0] != "^":
            seen.add(tensor)
            pending += nodes[node_of(tensor)].input
    return seen
