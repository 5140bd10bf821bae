"""Loads a checkpoint to compare, with the inference graph that `harness.freeze` would export."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from harness import registry
from harness.checkpoints import hub_cache, loading
from harness.checkpoints.info import CheckpointInfo
from harness.checkpoints.loading import Checkpoint
from harness.checkpoints.manifest import OWN_PREFIX
from harness.cli.flagset import Flags
from harness.compat import tf
from harness.errors import InputError
from harness.export import foreign
from harness.export.foreign.base import Port
from harness.export.graph import random_ops
from harness.export.graph.editable import Arrays, Graph
from harness.export.options import SubgraphSpec
from harness.export.sources import graph_files, meta_graph, model, stored_graph
from harness.export.sources.base import ExportSource
from harness.export.sources.graph_files import MetaGraph
from harness.spec import Description, Model
from harness.verify.exports import stored
from harness.verify.exports.sides import Side


@contextlib.contextmanager
def opened(
    path: Path,
    wanted: SubgraphSpec,
    export_flags: Flags,
    peer: Side | None,
    peer_manifest: Mapping[str, Any],
    python: Path | None,
) -> Iterator[Side]:
    """Restores a checkpoint in a session.

    Args:
        path: A checkpoint's prefix, one of its files, or its directory.
        wanted: The inputs, outputs, shapes and constants that the user gave for it.
        export_flags: The flags of `harness.freeze`, with --input_graph among them.
        peer: The other model, if it is loaded. Its names can tell which nodes to run.
        peer_manifest: That model's manifest, or an empty mapping.
        python: The Python whose TensorFlow runs the checkpoint, or None for this process.
    """
    checkpoint = loading.locate(hub_cache.resolve(str(path), "--checkpoint"), "--checkpoint")
    info, input_graph = checkpoint.describe(), export_flags.input_graph
    notes, meta, built_in = [], None, None
    if info.model.startswith(OWN_PREFIX) and not input_graph:
        meta = stored_graph.read(checkpoint)
        wanted = dataclasses.replace(wanted, inputs=(), outputs=())
    elif info.model or not (wanted.outputs or input_graph):
        built_in = None if input_graph else _recognised(info, export_flags, peer_manifest)
    if not (meta or built_in):
        name = str(path if path.name.endswith(".meta") else checkpoint.prefix)
        meta = graph_files.read(name, input_graph)
        if not wanted.outputs:
            notes.append(f"The outputs of {path} are the nodes with the other model's names.")
        wanted = _with_nodes(meta, wanted, peer)
    with contextlib.ExitStack() as stack:
        # A graph that today's TensorFlow wrote has attributes that the old one does not know.
        if meta and python and not info.model:
            if meta.path.suffix != ".meta":
                raise InputError(
                    f"--input_graph: {meta.path} has no Saver that the old TensorFlow could "
                    "restore with. Pass a .meta file, or remove --reference_python."
                )
            if wanted.use_moving_averages:
                raise InputError(
                    "--use_moving_averages changes the graph, but --reference_python runs it as "
                    "it was saved. Remove one of the two."
                )
            side = stack.enter_context(stored.opened(meta, wanted, {}, python))
            notes.append(
                f"{meta.path} ran as it was saved. If it was built only for training, pass the "
                "graph for inference as --input_graph."
            )
        else:
            if meta:
                source = stack.enter_context(meta_graph.load(meta, wanted))
            else:
                assert built_in
                source = stack.enter_context(model.load(checkpoint, lambda _: built_in))
            side = _side(source, path)
            notes.append(f"{path} ran as {source.compared_with}.")
            if python:
                side = stack.enter_context(_frozen(source, side, wanted, python))
                notes.append("Its graph was built and frozen here, and run on the old TensorFlow.")
        size, notes = _size(checkpoint), [*notes, *side.notes]
        fed = {**side.constants, **(wanted.constants if meta else {})}
        yield dataclasses.replace(
            side, path=path, kind="checkpoint", size_bytes=size, constants=fed, notes=notes
        )


def _recognised(
    info: CheckpointInfo, flags: Flags, described: Mapping[str, Any]
) -> tuple[Model, Description] | None:
    """Returns the built-in model that a checkpoint belongs to, with its settings, or else None.

    If the other model is an export of the same built-in model, its manifest `described` gives the
    settings that it was frozen with, such as the length of a sequence.
    """
    for each in registry.models(info.model):
        is_peer = each.name == described.get("model")
        try:
            found = each.recognise(info, flags)
        except InputError:
            if not is_peer:
                raise
            found = described["config"], described["serving"]
        if found:
            return each, (found[0], described["serving"] if is_peer else found[1])
    return None


def _with_nodes(meta: MetaGraph, wanted: SubgraphSpec, peer: Side | None) -> SubgraphSpec:
    """Returns `wanted` with tensors of the graph, which are the peer's if the user named none."""
    graph = Graph(meta.proto.graph_def, [], [])

    def shared(names: Mapping[str, Any]) -> list[str]:
        tensors = (filter(None, (stored.tensor_named(graph, x) for x in n)) for n in names.values())
        found = [next(each, "") for each in tensors]
        return found if all(found) else []

    inputs = [stored.tensor_named(graph, name) or name for name in wanted.inputs]
    outputs = [stored.tensor_named(graph, name) or name for name in wanted.outputs]
    if peer:
        inputs, outputs = inputs or shared(peer.input_names), outputs or shared(peer.outputs)
    if not outputs:
        raise InputError(
            f"{meta.path} is a training graph, which does not say what its outputs are. Pass "
            "--output_node_names; --list_nodes suggests node names."
        )
    constants = {name: x for name, x in wanted.constants.items() if name in graph.nodes}
    return dataclasses.replace(wanted, inputs=inputs, outputs=outputs, constants=constants)


def _side(source: ExportSource, path: Path) -> Side:
    graph, keys = source.graph, source.signature().keys

    def run(batch: Arrays) -> Arrays:
        with foreign.explained(f"TensorFlow cannot run {path}", "Check --validation_files."):
            return source.reference(batch)

    batch = [source.batch_size] * source.is_batched
    ports = [
        Port(name, keys[name], dtype, [*batch, *shape[len(batch) :]])
        for name, (dtype, shape) in graph.specs.items()
    ]
    return Side(
        path,
        "checkpoint",
        f"TensorFlow {tf.__version__}",
        ports,
        {name: (keys[name], name, *_port_names(graph, name)) for name in graph.outputs},
        run,
        lambda shapes: [source.sample],
        0,
        stored.precision_of(graph),
        source.serving,
        source.features,
        source.examples_input,
        is_random=bool(random_ops.find(graph)),
    )


def _port_names(graph: Graph, output: str) -> list[str]:
    """Returns the name `node:1` for an output that loading has given the name `node_1`."""
    return [x for x in graph.nodes[output].input if x.replace(":", "_") == output]


@contextlib.contextmanager
def _frozen(source: ExportSource, side: Side, wanted: SubgraphSpec, python: Path) -> Iterator[Side]:
    """Yields `side`, a model of ours, changed to run as a frozen graph in another Python."""
    graph = source.graph
    with tempfile.TemporaryDirectory() as scratch:
        with (path := Path(scratch, "frozen.pb")).open("wb") as file:
            graph.write(file, as_text=False)
        whole = dataclasses.replace(wanted, inputs=graph.inputs, outputs=graph.outputs, shapes=())
        with stored.opened(graph_files.read(str(path)), whole, {}, python) as old:
            yield dataclasses.replace(side, run=old.run, runtime=old.runtime, timings=old.timings)


def _size(checkpoint: Checkpoint) -> int:
    prefix = checkpoint.prefix
    files = (*prefix.parent.glob(prefix.name), *prefix.parent.glob(f"{prefix.name}.*"))
    return sum(file.stat().st_size for file in files if file.is_file())
