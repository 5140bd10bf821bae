"""Loads a frozen graph, a SavedModel or a `.meta` graph, to run it exactly as it was saved.

`harness.freeze` converts a graph for inference as it loads it. That would hide the very faults,
such as dropout that was left on, that a comparison has to find.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from harness.compat import op_definition, tf
from harness.errors import InputError
from harness.export import foreign, manifest
from harness.export.foreign.base import Port, Precision, share_a_batch
from harness.export.graph import branches, tables, writes
from harness.export.graph.editable import Arrays, Graph, node_of
from harness.export.options import SubgraphSpec
from harness.export.quantization import quantizers
from harness.export.sources import endpoints, graph_files, parsers, state, switches
from harness.export.sources.base import Sampler
from harness.export.sources.graph_files import MetaGraph, Shape
from harness.export.sources.noise import SHORTER_SIZES, SyntheticInputs
from harness.graph_edits import rules
from harness.verify.exports import old_tensorflow, pairing
from harness.verify.exports.sides import Side
from harness.verify.probe import serving


@contextlib.contextmanager
def opened(
    meta: MetaGraph, wanted: SubgraphSpec, described: Mapping[str, Any], python: Path | None
) -> Iterator[Side]:
    """Loads a stored graph into a session.

    Args:
        meta: The graph, and the place of its variables.
        wanted: The inputs, outputs, shapes and constants that the user gave for it.
        described: Its manifest, or an empty mapping.
        python: The Python whose TensorFlow runs it, or None for this process.
    """
    graph = Graph(meta.proto.graph_def, [], [])
    outputs = _outputs(graph, meta, wanted.outputs, described)
    graph.outputs = list(outputs.values())
    variable = next((x for x in graph.needed_nodes() if x.op in writes.VARIABLES), None)
    if variable and not meta.variables:
        raise InputError(
            f"{meta.path} is not frozen: it needs the variable {variable.name}. Pass its "
            "checkpoint, with this file as --input_graph if the checkpoint has no .meta file."
        )
    constants = _constants(graph, wanted.constants)
    keys = _inputs(graph, meta, wanted.inputs, described, constants)
    shapes = _shapes(graph, keys, wanted.shapes)
    endpoints.cut_inputs(graph, dict(keys), shapes)
    ports = [
        Port(tensor, key, graph.type_of(cut).name, shape)
        for (tensor, key), cut, shape in zip(keys.items(), graph.inputs, shapes, strict=True)
    ]
    # This copy of the graph is only read, to learn which values are valid for its inputs.
    with contextlib.suppress(InputError):
        branches.resolve(graph)
    graph.prune()
    saved = state.State({}, {})
    if any(not tf.as_dtype(port.dtype).is_floating for port in ports):
        with contextlib.suppress(InputError):
            saved = state.read(
                meta, [x.name for x in graph.nodes.values() if x.op in tables.TABLES]
            )

    def samplers(sizes: Mapping[str, Shape]) -> Iterator[Sampler]:
        there = {name: sizes[tensor] for name, tensor in zip(graph.inputs, keys, strict=True)}
        usual = SyntheticInputs(graph, saved, there, share_a_batch(there.values()))
        for is_binary in (False, True):
            for size in (usual.open_size, *SHORTER_SIZES):
                made = dataclasses.replace(usual, binary_integers=is_binary, open_size=size)
                yield _renamed(made.sampler(), list(keys))

    request = {
        "graph": str(meta.path),
        "tags": list(meta.proto.meta_info_def.tags),
        "checkpoint": meta.variables and str(meta.variables),
        "inputs": list(map(_full, keys)),
        "outputs": list(map(_full, outputs.values())),
        "constants": {_full(name): value for name, value in constants.items()},
    }
    parsed = [(x, node) for x in graph.inputs if (node := parsers.find(graph, x))][:1]
    timings: list[float] = []
    opening = old_tensorflow.opened(python, request, timings) if python else _here(request)
    with opening as (version, run):

        def run_batch(batch: Arrays) -> Arrays:
            return dict(zip(outputs, run([batch[tensor] for tensor in keys]), strict=True))

        yield Side(
            meta.path,
            "SavedModel" if meta.path.is_dir() else "frozen graph",
            f"TensorFlow {version}",
            ports,
            {name: (name, tensor) for name, tensor in outputs.items()},
            run_batch,
            samplers,
            sum(file.stat().st_size for file in manifest.members(meta.path)),
            precision_of(graph),
            features=[x for _, node in parsed for x, _ in parsers.features(graph, node)],
            examples_input=next((list(keys)[graph.inputs.index(x)] for x, _ in parsed), None),
            timings=timings if python else None,
            constants=constants,
        )


@contextlib.contextmanager
def _here(request: Mapping[str, Any]) -> Iterator[tuple[str, serving.Run]]:
    """Like `old_tensorflow.opened`, for the TensorFlow of this process."""
    remedy = "If only an older release can, put the model first and pass --reference_python."
    with foreign.explained(f"TensorFlow {tf.__version__} cannot load {request['graph']}", remedy):
        session, run = serving.load(tf, request)
    rules.work_around_onednn(session.graph)

    def explained(arrays: Sequence[Any]) -> list[Any]:
        remedy = "Pass valid inputs in --validation_files, or the right shapes in --input_shapes."
        with foreign.explained(f"TensorFlow cannot run {request['graph']}", remedy):
            return run(arrays)

    with contextlib.closing(session):
        yield tf.__version__, explained


def precision_of(graph: Graph) -> Precision:
    """Returns the narrowest type in which a graph stores its weights or computes."""
    kernels = {value.dtype.name for value in graph.values.values() if value.ndim > 1}
    has_integer_ops = any(x.op.startswith(("Quantize", "Dequantize")) for x in graph.nodes.values())
    if has_integer_ops or "int8" in kernels or quantizers.has_quantizers(graph):
        return "int8"
    types = {node.attr["T"].type for node in graph.nodes.values() if "T" in node.attr} - {0}
    halves = {"float16", "bfloat16"} & {*kernels, *(tf.as_dtype(x).name for x in types)}
    return "float16" if halves else "float32"


def tensor_named(graph: Graph, name: str) -> str | None:
    """Returns the tensor that `name` stands for, allowing for ":0" and a scope, or else None."""
    tensor = name.removesuffix(":0")
    if node_of(tensor) in graph.nodes:
        return tensor
    return pairing.find(name, {node: (node,) for node in graph.nodes})


def _outputs(
    graph: Graph, meta: MetaGraph, given: Sequence[str], described: Mapping[str, Any]
) -> dict[str, str]:
    """Returns the tensor of each output, by its signature key or else its own name."""
    usual = {entry["key"]: entry["name"] for entry in described.get("outputs", ())}
    usual = usual or dict(graph_files.tensors_of(meta.signature.outputs))
    usual = usual or {x: x for last in meta.last_nodes for x in _results(graph, last)}
    chosen = {}
    for name in given:
        key = pairing.find(name, {key: (key, tensor) for key, tensor in usual.items()})
        tensor = usual[key] if key else _required(graph, name, "--output_node_names")
        chosen[key or tensor] = tensor
    if not (chosen or usual):
        raise InputError(
            f"{meta.path} has no signature that names its outputs. Pass --output_node_names; "
            "--list_nodes suggests node names."
        )
    return chosen or usual


def _results(graph: Graph, tensor: str) -> list[str]:
    """Returns a last node's tensor, with the node's further results, such as a TopK's indices."""
    node, found = graph.producer(tensor), [tensor.removesuffix(":0")]
    if op_definition(node.op) and not node.op.startswith("FusedBatchNorm"):
        while graph.type_of(following := f"{node.name}:{len(found)}") is not None:
            found.append(following)
    return [x for x in found if graph.type_of(x) not in (None, tf.resource, tf.variant)]


def _required(graph: Graph, name: str, flag: str) -> str:
    tensor = tensor_named(graph, name) or name
    endpoints.require_nodes(graph, [tensor], flag)
    return tensor


def _constants(graph: Graph, given: Mapping[str, float]) -> dict[str, float]:
    """Returns the values of the scalar placeholders: --constants, and flags such as `is_training`.

    A placeholder that has a default keeps it, as it would in production.
    """
    needed = graph.needed_nodes()
    guessed = {x.name: switches.value_by_name(x) for x in needed if x.op == "Placeholder"}
    found: dict[str, float] = {name: x for name, x in guessed.items() if x is not None}
    return found | {x.name: given[x.name] for x in needed if x.name in given}


def _inputs(
    graph: Graph,
    meta: MetaGraph,
    given: Sequence[str],
    described: Mapping[str, Any],
    constants: Mapping[str, float],
) -> dict[str, str]:
    """Returns the signature key, or else the name, of each tensor that has to be fed."""
    keys = {entry["name"]: entry["key"] for entry in described.get("inputs", ())}
    keys = keys or {tensor: key for key, tensor in graph_files.tensors_of(meta.signature.inputs)}
    names = {tensor: (key, tensor) for tensor, key in keys.items()}
    named = [pairing.find(x, names) or _required(graph, x, "--input_node_names") for x in given]
    rest = graph.copy()
    endpoints.cut_inputs(rest, dict.fromkeys(named), [[None]] * len(named))
    needed = [x.name for x in rest.needed_nodes() if x.op == "Placeholder"]
    others = [x for x in (*endpoints.found_inputs(rest), *needed) if x not in rest.inputs]
    found = [x for x in (*named, *(() if given else keys), *others) if x not in constants]
    if not found:
        raise InputError(
            f"the outputs of {meta.path} depend on no placeholder. Pass --input_node_names; "
            "--list_nodes suggests node names."
        )
    return {tensor: keys.get(tensor, tensor) for tensor in found}


def _shapes(graph: Graph, inputs: Mapping[str, str], given: Sequence[Shape]) -> list[Any]:
    """Returns the shape of each input, or None for one whose rank cannot be found."""
    if given:
        return endpoints.input_shapes(graph, dict(inputs), given)
    shapes: list[Shape | None] = []
    for tensor in inputs:
        try:
            shapes += endpoints.input_shapes(graph, {tensor: None}, ())
        except InputError:
            shapes.append(None)
    return shapes


def _renamed(sample: Sampler, names: Sequence[str]) -> Sampler:
    def renamed(size: int, random: np.random.Generator) -> Arrays:
        return dict(zip(names, sample(size, random).values(), strict=True))

    return renamed


def _full(tensor: str) -> str:
    return tensor if ":" in tensor else f"{tensor}:0"
