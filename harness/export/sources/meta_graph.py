"""Any `.meta` graph, GraphDef or SavedModel as an `ExportSource`: cut at its ends, and restored."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from harness.errors import InputError
from harness.export import detections, features, input_files, plain_ops
from harness.export.graph import branches, draws, folding, splicing, tables
from harness.export.graph.editable import Arrays, Graph, Runner
from harness.export.options import SubgraphSpec
from harness.export.sources import (
    batch_norms,
    dropouts,
    ends,
    inference_form,
    parsers,
    reference,
    state,
)
from harness.export.sources.base import ExportSource, Sampler
from harness.export.sources.graph_files import MetaGraph, Shape
from harness.export.sources.noise import Noise

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class _Cut:
    """The part of a graph to export, in inference form."""

    graph: Graph
    # The same part as it was saved, but fed for inference. None if it cannot be.
    original: Graph | None
    keys: dict[str, str]
    # Those of the inputs, as the graph had them.
    shapes: Mapping[str, Shape]


@contextlib.contextmanager
def load(meta: MetaGraph, subgraph: SubgraphSpec) -> Iterator[ExportSource]:
    cut, saved = _cut(meta, subgraph)
    graph, is_batched = cut.graph, _is_batched(cut.shapes, subgraph.batched)
    for each in filter(None, (graph, cut.original)):
        each.inputs = list(graph.inputs)
        for name in graph.inputs if is_batched else ():
            each.nodes[name].attr["shape"].shape.dim[0].size = -1
    with contextlib.ExitStack() as stack:
        run, sample, is_original = _open_reference(cut, saved, subgraph, is_batched, stack)
        batch_size = _built_in_batch(cut, run, sample) if is_batched else None
        tables.freeze(graph, saved.tables)
        graph.prune()
        folding.freeze_variables(graph, saved.variables)
        graph.prune()
        graph.prune_library()
        saved.variables.clear()
        origin = {
            "source": str(meta.path),
            "compared_with": "original" if is_original else "rewritten",
        }
        source = ExportSource(graph, run, sample, origin, cut.keys, batch_size=batch_size)
        source = dataclasses.replace(
            source, is_batched=is_batched, aligner=detections.aligner(cut.keys)
        )
        yield _with_features(source, as_inputs=subgraph.features_as_inputs)


def _cut(meta: MetaGraph, subgraph: SubgraphSpec) -> tuple[_Cut, state.State]:
    graph = Graph(meta.proto.graph_def, [], [])
    ends.require_nodes(graph, subgraph.constants, "--constants")
    keys = ends.name_outputs(graph, meta, subgraph)
    inputs = ends.named(subgraph.inputs, meta.signature.inputs)
    shapes = ends.input_shapes(graph, inputs, subgraph.shapes) if inputs else []
    ends.cut_inputs(graph, inputs, shapes)
    inference_form.drop_side_effects(graph)
    inference_form.fix_switches(graph, subgraph.constants)
    # TensorFlow itself runs the branches, loops and calls of this one, which checks our rewrites.
    original = graph.copy()
    branches.resolve(graph)
    is_original = dropouts.remove(graph, original)
    if not inputs:
        inputs = ends.found_inputs(graph)
        shapes = ends.input_shapes(graph, inputs, subgraph.shapes)
        ends.cut_inputs(graph, inputs, shapes)
        ends.cut_inputs(original, inputs, shapes)
    keys |= {name: key or name for name, key in zip(graph.inputs, inputs.values(), strict=True)}
    stated = dict(zip(graph.inputs, shapes, strict=True))

    saved = state.read(
        meta, [x.name for x in graph.ancestors(graph.outputs) if x.op in tables.TABLES]
    )
    state.choose_averages(saved.variables, subgraph.use_moving_averages)
    is_alone = subgraph.batched is False or all(shape[:1] == [1] for shape in shapes)
    is_original &= not batch_norms.use_moving_averages(graph, saved.variables, is_alone)
    is_original &= not splicing.expand(graph, plain_ops.NOT_ON_A_CPU)
    # A draw inside a function cannot be fixed.
    is_original &= all(x.name in original.nodes for x in draws.find(graph))
    inference_form.require_stateless(graph, subgraph.allow_sampling)
    ends.drop_unused_inputs(graph, was_named=bool(subgraph.inputs))
    graph.prune()
    stated = {name: stated[name] for name in graph.inputs}
    return _Cut(graph, original if is_original else None, keys, stated), saved


def _is_batched(shapes: Mapping[str, Shape], asked: bool | None) -> bool:
    """Whether the first side of every input can be the batch."""
    can_be = all(shapes.values()) and len({shape[0] for shape in shapes.values()} - {None}) < 2
    if asked and not can_be:
        raise InputError(
            f"--batched: the inputs {dict(shapes)} differ in their first side. Drop it."
        )
    if not can_be and asked is None:
        log.info("The inputs have no first side in common, so they keep their shapes.")
    return can_be and asked is not False


def _open_reference(
    cut: _Cut, saved: state.State, subgraph: SubgraphSpec, is_batched: bool, stack: Any
) -> tuple[Runner, Sampler, bool]:
    """The best graph to compare with, inputs that it runs on, and whether it is the original."""
    noises = (Noise(cut.graph, saved, cut.shapes, is_batched, timid) for timid in (False, True))
    samplers: list[Callable[[], Sampler]] = [noise.sampler for noise in noises]
    if place := subgraph.real_inputs:
        inputs = input_files.Inputs(cut.graph.takes, cut.keys, is_batched)
        samplers.append(lambda: input_files.sampler(inputs, place, "--validation_files"))
    size, failures = next((x[0] for x in cut.shapes.values() if x and x[0]), 2), []
    for graph in filter(None, (cut.original, cut.graph)):
        with contextlib.ExitStack() as own:
            try:
                ready = draws.fixed(inference_form.without_spare_inputs(graph))
                run = own.enter_context(reference.opened(ready, saved))
            except InputError as error:
                failures = [error]
                continue
            for sample in (make() for make in samplers):
                try:
                    run(sample(size, np.random.default_rng(0)))
                except InputError as error:
                    failures.append(error)
                    continue
                stack.push(own.pop_all())
                return run, sample, graph is cut.original
    raise failures[-1]


def _built_in_batch(cut: _Cut, run: Runner, sample: Sampler) -> int | None:
    if not (stated := next((shape[0] for shape in cut.shapes.values() if shape[0]), None)):
        return None
    if not batch_norms.uses_batch_statistics(cut.graph):
        with contextlib.suppress(InputError):
            found = run(sample(3, np.random.default_rng(0)))
            if all(np.shape(value)[:1] in ((), (3,)) for value in found.values()):
                return None
    log.warning("the batch size %d is built into the graph, so the export keeps it.", stated)
    return stated


def _with_features(source: ExportSource, as_inputs: bool) -> ExportSource:
    """For a runtime that cannot parse examples, each of their features becomes an input."""
    graph = source.graph
    parsed = [(name, node) for name in graph.inputs if (node := parsers.find(graph, name))]
    if len(parsed) != 1:
        return source
    ((examples, parser),) = parsed
    listed = [feature for feature, _ in parsers.features(graph, parser)]
    if not as_inputs:
        return dataclasses.replace(source, features=listed, examples_input=examples)
    inputs = parsers.cut(graph, parser)
    log.info("This format cannot parse examples, so each feature is an input of its own.")

    def sample(batch: int, random: np.random.Generator) -> Arrays:
        drawn = dict(source.sample(batch, random))
        return {**features.columns(inputs, drawn.pop(examples)), **drawn}

    def run(batch: Arrays) -> Arrays:
        rows = zip(*(batch[name] for name in inputs), strict=True)
        serialized = [features.serialize(zip(listed, row, strict=True)) for row in rows]
        others = {name: value for name, value in batch.items() if name not in inputs}
        return source.reference({**others, examples: np.array(serialized, object)})

    keys = {**source.signature_keys, **{name: feature.name for name, feature in inputs.items()}}
    return dataclasses.replace(
        source, reference=run, sample=sample, signature_keys=keys, features=listed
    )
