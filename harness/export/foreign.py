"""A stranger's graph as the subject of an export: cut at named nodes, and restored."""

import contextlib
import difflib
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.checkpoints import loading
from harness.compat import op_definition, tf
from harness.errors import InputError
from harness.export import branches, inference_form, layout, meta_graphs, simplifying
from harness.export import graph as graphs
from harness.export.graph import Arrays, Graph, node_of, port_of
from harness.export.meta_graphs import MetaGraph
from harness.export.noise import noise
from harness.export.subject import Subject
from harness.training import host

log = logging.getLogger(__name__)

_AVERAGE = "ExponentialMovingAverage"


@dataclass(frozen=True)
class Cut:
    """Empty lists mean the SavedModel's signature, or the inputs that the outputs need."""

    inputs: Sequence[str]
    outputs: Sequence[str]
    shapes: Sequence[list[int | None]]
    constants: Mapping[str, float]
    use_moving_averages: bool | None


@contextlib.contextmanager
def subject(meta: MetaGraph, cut: Cut) -> Iterator[Subject]:
    graph = Graph(meta.proto.graph_def, [], [])
    values = _restore(meta, graph)
    _choose_averages(values, cut.use_moving_averages)
    _require_nodes(graph, cut.constants, "--constants")
    inference_form.drop_side_effects(graph)
    keys = _name_outputs(graph, meta, cut)
    shapes = _cut_inputs(graph, meta, cut, keys)
    inference_form.fix_switches(graph, cut.constants)
    # TensorFlow itself then runs the branches and calls, which checks our removal of them.
    reference = graph.copy()
    branches.resolve(graph)
    if inference_form.rewrite_training_ops(graph):
        reference = graph
    inference_form.require_stateless(graph)
    _drop_unused_inputs(graph, was_named=bool(cut.inputs))
    reference.inputs = graph.inputs
    for each in (graph, reference):
        each.prune()
        _prune_library(each)
    if not host.uses_onednn():
        layout.channels_last(reference)

    def sample(batch: int, random: np.random.Generator) -> Arrays:
        kinds = {name: tf.as_dtype(graph.nodes[name].attr["dtype"].type) for name in graph.inputs}
        return {name: noise(kind, shapes[name], batch, random) for name, kind in kinds.items()}

    with _opened(reference, values) as run:
        batch_size = _free_batch(graph, shapes, lambda: run(sample(3, np.random.default_rng(0))))
        if reference is graph:
            graph = graph.copy()
        _bypass_handles(graph)
        simplifying.freeze_variables(graph, values)
        values.clear()
        yield Subject(graph, run, sample, {"source": str(meta.path)}, keys, batch_size=batch_size)


def _choose_averages(values: dict[str, Any], wanted: bool | None) -> None:
    averaged = [name for name in values if f"{name}/{_AVERAGE}" in values]
    if wanted and not averaged:
        raise InputError(f"--use_moving_averages: no variable has an {_AVERAGE}. Drop the flag.")
    if wanted:
        values.update({name: values[f"{name}/{_AVERAGE}"] for name in averaged})
    elif averaged and wanted is None:
        log.warning(
            "%d variables have an %s, which is not used. If the model was evaluated with those, "
            "add --use_moving_averages.",
            len(averaged),
            _AVERAGE,
        )


def _require_nodes(graph: Graph, tensors: Any, flag: str) -> None:
    for tensor in tensors:
        name, _, port = tensor.partition(":")
        if name not in graph.nodes or not (port or "0").isdecimal():
            nearest = difflib.get_close_matches(name, graph.nodes, 1)
            hint = f"Did you mean {nearest[0]}?" if nearest else "--list_nodes suggests some."
            raise InputError(f"{flag}: the graph has no node {tensor}. {hint}")


def _type_of(graph: Graph, tensor: str, flag: str) -> Any:
    node, types = graph.producer(tensor), []
    for result in getattr(op_definition(node.op), "output_arg", ()):
        if result.type_list_attr:
            types += node.attr[result.type_list_attr].list.type
        else:
            defaults = {a.name: a.default_value.type for a in op_definition(node.op).attr}
            stated = node.attr[result.type_attr].type if result.type_attr in node.attr else 0
            kind = result.type or stated or defaults[result.type_attr]
            types += [kind] * (node.attr[result.number_attr].i if result.number_attr else 1)
    if port_of(tensor) >= len(types):
        raise InputError(f"{flag}: {tensor} ({node.op}) gives no tensor. Name another node.")
    return tf.as_dtype(types[port_of(tensor)]).base_dtype


def _named(given: Sequence[str], signature: Mapping[str, Any]) -> list[tuple[str, str | None]]:
    """Tensors, each with its key if it comes from a signature."""
    if given:
        return list(dict.fromkeys(tensor.removesuffix(":0") for tensor in given).items())
    return [(info.name.removesuffix(":0"), key) for key, info in sorted(signature.items())]


def _node_name(graph: Graph, tensor: str) -> str:
    return graph.unused_name(tensor.replace(":", "_")) if port_of(tensor) else tensor


def _name_outputs(graph: Graph, meta: MetaGraph, cut: Cut) -> dict[str, str]:
    """Returns the signature's key for each node that has one."""
    flag, keys = "--output_node_names", {}
    named = _named(cut.outputs, meta.signature.outputs)
    if not named:
        raise InputError(f"{meta.path} names no outputs. Give {flag}; --list_nodes suggests some.")
    _require_nodes(graph, dict(named), flag)
    for tensor, key in named:
        name, kind = _node_name(graph, tensor), _type_of(graph, tensor, flag)
        # A TF2 model's outputs are all ports of one call, so their keys make better names.
        if key and "Call" in graph.producer(tensor).op and key.isidentifier():
            name = graph.unused_name(key)
        elif name in graph.outputs:
            name = graph.unused_name(name)
        if name != tensor:
            graph.put(name, "Identity", [tensor], T=kind)
        graph.outputs.append(name)
        keys[name] = key or name
    return keys


def _cut_inputs(
    graph: Graph, meta: MetaGraph, cut: Cut, keys: dict[str, str]
) -> dict[str, list[int | None]]:
    """Puts placeholders at the inputs, and returns their shapes as the graph had them."""
    flag, shapes = "--input_node_names", {}
    named = dict(_named(cut.inputs, meta.signature.inputs))
    named = named or dict.fromkeys(_found_inputs(graph, cut))
    _require_nodes(graph, named, flag)
    if cut.shapes and len(cut.shapes) != len(named):
        raise InputError(f"--input_shapes needs a shape for each of {', '.join(named)}.")
    originals = {node.name: node for node in meta.proto.graph_def.node}
    types = {tensor: _type_of(graph, tensor, flag) for tensor in named}
    for place, (tensor, key) in enumerate(named.items()):
        stated = meta_graphs.shape_of(originals[node_of(tensor)], port_of(tensor))
        shape = cut.shapes[place] if cut.shapes else stated
        if not shape or not (types[tensor].is_floating or types[tensor].is_integer):
            raise InputError(
                f"the input {tensor} has type {types[tensor].name} and shape {shape}, but must be "
                f"a batch of numbers. Name a later node in {flag} (see --list_nodes), or give "
                "--input_shapes or --constants."
            )
        name = _node_name(graph, tensor)
        if name != tensor:
            graph.redirect({tensor: name})
        shapes[name], keys[name] = shape, key or name
        graph.inputs.append(name)
    for name, tensor in zip(graph.inputs, named, strict=True):
        _keep_other_ports(graph, name)
        open_shape = tf.TensorShape([None, *shapes[name][1:]])
        graph.put(name, "Placeholder", dtype=types[tensor], shape=open_shape)
    return shapes


def _keep_other_ports(graph: Graph, name: str) -> None:
    """A placeholder takes over port 0 of `name`, so the node moves aside for its other ports."""
    others = {x for n in graph.nodes.values() for x in n.input if node_of(x) == name and ":" in x}
    if others:
        moved, node = graph.unused_name(f"{name}/rest"), graph.nodes[name]
        graph.put(moved, node.op, node.input, **node.attr)
        graph.redirect({tensor: f"{moved}:{port_of(tensor)}" for tensor in others})


def _found_inputs(graph: Graph, cut: Cut) -> list[str]:
    nodes = graph.ancestors(graph.outputs)
    read = {tensor for node in nodes for tensor in node.input}
    plain = [n.name for n in nodes if n.op == "Placeholder" and n.attr["shape"].shape.dim]
    fed = [tensor for node in nodes for tensor in meta_graphs.feeders(node) if tensor in read]
    return [tensor for tensor in plain + fed if tensor not in cut.constants]


def _drop_unused_inputs(graph: Graph, was_named: bool) -> None:
    needed = {node.name for node in graph.ancestors(graph.outputs)}
    for name in graph.inputs if was_named else ():
        if name not in needed:
            log.warning("--input_node_names: no output depends on %s, so it is left out.", name)
    graph.inputs = [name for name in graph.inputs if name in needed]
    if not graph.inputs:
        raise InputError(
            f"{', '.join(graph.outputs)} depend(s) on no input. --list_nodes suggests other nodes."
        )


def _restore(meta: MetaGraph, graph: Graph) -> dict[str, Any]:
    """Runs the graph's own restore op, which knows its renamed and partitioned variables."""
    saver, part = meta.proto.saver_def, graph.copy()
    if saver.restore_op_name not in graph.nodes:
        return {}
    variables = [
        n for n in part.ancestors([saver.restore_op_name]) if n.op in simplifying.VARIABLES
    ]
    reads = {node.name: node.name for node in variables}
    for node in variables:
        if node.op == "VarHandleOp":
            name = part.unused_name(f"{node.name}/value")
            reads[node.name] = part.put(
                name, "ReadVariableOp", [node.name], dtype=node.attr["dtype"]
            )
    part.outputs = [saver.restore_op_name, *reads.values()]
    part.prune()
    _prune_library(part)
    try:
        with tf.Graph().as_default(), graphs.session() as session:
            tf.import_graph_def(part.to_graph_def(), name="")
            session.run(saver.restore_op_name, {saver.filename_tensor_name: str(meta.variables)})
            found = graphs.run(session, {}, list(reads.values()))
    except loading.READ_ERRORS as error:
        raise InputError(
            f"--checkpoint: cannot restore {meta.path} from {meta.variables}: "
            f"{_first_line(error)}. Give the files of one save."
        ) from None
    return {name: found[read] for name, read in reads.items()}


def _prune_library(graph: Graph) -> None:
    """Functions of the input pipeline may hold ops that no longer exist."""
    functions = {function.signature.name: function for function in graph.library.function}
    kept, pending = {}, list(graph.nodes.values())
    while pending:
        node = pending.pop()
        mentioned = [f.name for a in node.attr.values() for f in (a.func, *a.list.func)]
        for name in (node.op, *mentioned):
            if name in functions and name not in kept:
                kept[name] = functions[name]
                pending += kept[name].node_def
    graph.library = tf.GraphDef(library={"function": kept.values()}).library
    for function in graph.library.function:
        for node in function.node_def:
            node.ClearField("device")


@contextlib.contextmanager
def _opened(graph: Graph, values: Mapping[str, Any]) -> Iterator[graphs.Runner]:
    """Runs the graph with real variables."""
    with tf.Graph().as_default() as imported:
        try:
            tf.import_graph_def(graph.to_graph_def(), name="")
        except (ValueError, tf.errors.OpError) as error:
            raise InputError(
                f"--checkpoint: this TensorFlow rejects the graph: {_first_line(error)}. Check "
                "--input_shapes, or choose other nodes."
            ) from None
        session = graphs.session()
        writes, feeds = [], {}
        for node in graph.nodes.values():
            if node.op in simplifying.VARIABLES:
                if node.name not in values:
                    raise InputError(
                        f"the outputs need the variable {node.name}, which was never saved. "
                        "Choose other --output_node_names."
                    )
                target = imported.get_tensor_by_name(f"{node.name}:0")
                value = tf.placeholder(tf.as_dtype(node.attr["dtype"].type))
                feeds[value] = values[node.name]
                is_resource = node.op == "VarHandleOp"
                assign = tf.raw_ops.AssignVariableOp if is_resource else tf.raw_ops.Assign
                writes.append(assign(**{"resource" if is_resource else "ref": target}, value=value))
        session.run(tf.group(writes), feeds)
        feeds.clear()

    def run(batch: Arrays) -> Arrays:
        try:
            return graphs.run(session, batch, graph.outputs)
        except (ValueError, tf.errors.OpError) as error:
            shapes = {name: list(value.shape) for name, value in batch.items()}
            raise InputError(
                f"the graph does not run on inputs of shape {shapes}: {_first_line(error)}. "
                "Give --input_shapes."
            ) from None

    with contextlib.closing(session):
        yield run


def _bypass_handles(graph: Graph) -> None:
    """An Identity on a resource handle has a type that a constant cannot take."""
    nodes = graph.nodes.values()
    copies = [n for n in nodes if n.op == "Identity" and n.attr["T"].type == tf.resource]
    graph.redirect({node.name: node.input[0] for node in copies})
    graph.prune()
    for node in graph.nodes.values():
        handles = [x for x in node.input if graph.producer(x).op == "VarHandleOp" and x[0] != "^"]
        if handles and node.op not in ("ReadVariableOp", "ResourceGather"):
            raise InputError(
                f"the node {node.name} ({node.op}) takes the variable {handles[0]} into a loop or "
                "branch, where it cannot be frozen. Serve this model from a SavedModel."
            )


def _free_batch(graph: Graph, shapes: Mapping[str, Any], try_three: Any) -> int | None:
    """Returns the batch size if the graph has one built in, and else None."""
    stated = shapes[graph.inputs[0]][0]
    try:
        if all(np.shape(value)[:1] in ((), (3,)) for value in try_three().values()) or not stated:
            return None
    except InputError:
        if not stated:
            raise
    log.warning("the batch size %d is built into the graph, so the export keeps it.", stated)
    return int(stated)


def _first_line(error: Exception) -> str:
    lines = [line.strip() for line in getattr(error, "message", str(error)).splitlines()]
    return next(
        (x for x in lines if x and not x.startswith(("Graph exec", "Detected", "Node:", "File "))),
        "",
    )[:300].rstrip(". ")
