"""Loads any `.meta` graph, GraphDef or SavedModel for export, converting it for inference."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from harness.errors import InputError
from harness.export import comparison, detections, features, input_files, plain_ops
from harness.export.graph import branches, folding, random_ops, splicing, tables, writes
from harness.export.graph.editable import Arrays, Graph, Runner
from harness.export.options import SubgraphSpec
from harness.export.sources import (
    batch_norms,
    dependence,
    dropouts,
    endpoints,
    independence,
    inference_form,
    parsers,
    reference,
    side_effects,
    state,
    switches,
    weight_averages,
)
from harness.export.sources.averages import Averages
from harness.export.sources.base import ExportSource, Sampler
from harness.export.sources.graph_files import MetaGraph, Shape
from harness.export.sources.noise import SHORTER_SIZES, SyntheticInputs, first_accepted

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class _Cut:
    """The part of a stored graph between the chosen inputs and outputs, converted for inference.

    Its variables are not frozen yet. It comes with a less rewritten copy to compare the export
    with, and with the facts about the conversion that the later steps of `load` need.
    """

    graph: Graph
    # The same subgraph with its saved ops, but with training switches and dropout turned off, to
    # compare with. None if that is not possible.
    original: Graph | None
    keys: dict[str, str]
    # The shapes of the inputs, before the batch dimension was made variable.
    shapes: Mapping[str, Shape]
    # The numbers of batch statistics, and of weights, that moving averages have replaced.
    statistics: int
    averaged_weights: int


@contextlib.contextmanager
def load(meta: MetaGraph, subgraph: SubgraphSpec) -> Iterator[ExportSource]:
    """Yields a stored graph as an `ExportSource`: converted for inference, and frozen.

    Args:
        meta: The stored graph, and the location of its variables.
        subgraph: The user's choice of inputs and outputs, and of how to convert the graph.
    """
    cut, saved = _cut(meta, subgraph)
    graph, is_batched = cut.graph, _is_batched(cut.shapes, subgraph.batched)
    if not is_batched and subgraph.batched is None:
        _require_no_batch_norm(graph)
    for each in filter(None, (graph, cut.original)):
        each.inputs = list(graph.inputs)
        if is_batched:
            each.set_batch_size(-1)
    with contextlib.ExitStack() as stack:
        run, sample, is_original = _open_reference(cut, saved, subgraph, is_batched, stack)
        batch_size = _built_in_batch(cut, run, sample) if is_batched else None
        origin, compared_with = _described(meta, cut, is_original)
        tables.freeze(graph, saved.tables)
        graph.prune()
        folding.freeze_variables(graph, saved.variables)
        graph.prune_with_library()
        saved.variables.clear()
        source = ExportSource(
            graph,
            run,
            sample,
            origin,
            compared_with,
            cut.keys,
            batch_size=batch_size,
            is_batched=is_batched,
            align=detections.aligner(cut.keys),
        )
        source = _kept_to_one_example(source, cut)
        yield _with_features(source, as_inputs=subgraph.features_as_inputs)


def _cut(meta: MetaGraph, subgraph: SubgraphSpec) -> tuple[_Cut, state.State]:
    """Cuts the part to export out of a stored graph, and converts it for inference.

    It fixes flags such as `is_training`, inlines functions, removes dropout and side effects, and
    makes batch norm use its moving averages. It raises `InputError` if the result could not be
    frozen.

    Returns that part, and the saved values of the variables and lookup tables.

    Args:
        meta: The stored graph, and the location of its variables.
        subgraph: The user's choice of inputs and outputs, and of how to convert the graph.
    """
    graph = Graph(meta.proto.graph_def, [], [])
    endpoints.require_nodes(graph, subgraph.constants, "--constants")
    keys = endpoints.name_outputs(graph, meta, subgraph)
    inputs = endpoints.named(subgraph.inputs, meta.signature.inputs)
    shapes = endpoints.input_shapes(graph, inputs, subgraph.shapes) if inputs else []
    endpoints.cut_inputs(graph, inputs, shapes)
    side_effects.keep_only_writes(graph)
    switched = switches.fix(graph, subgraph.constants)
    # This copy keeps its branches, loops and calls, so comparing with it checks our rewrites.
    original = graph.copy()
    branches.resolve(graph)
    effects = side_effects.take_out(graph)
    side_effects.follow_overwrites(graph, original, effects)
    is_original = dropouts.remove(graph, original, subgraph.allow_sampling)
    if not inputs:
        inputs = endpoints.found_inputs(graph)
        shapes = endpoints.input_shapes(graph, inputs, subgraph.shapes)
        endpoints.cut_inputs(graph, inputs, shapes)
        endpoints.cut_inputs(original, inputs, shapes)
    keys |= {name: key or name for name, key in zip(graph.inputs, inputs.values(), strict=True)}
    stated = dict(zip(graph.inputs, shapes, strict=True))

    saved = state.read(meta, [x.name for x in graph.needed_nodes() if x.op in tables.TABLES])
    saved.variables.update({k: np.bool_(x) for k, x in switched.items() if k in saved.variables})
    averages = Averages(graph, saved.variables)
    shadows = weight_averages.find_shadows(averages)
    is_for_one = all(shape[:1] == [1] for shape in shapes)
    norms = batch_norms.plan(averages, shadows, is_for_one or subgraph.batched is False)
    if is_for_one and subgraph.batched is not False:
        batch_norms.require_understood(averages, norms)
    is_original &= norms.fits(original)
    for each in (graph, original)[: 1 + is_original]:
        batch_norms.apply(norms, each)
    if norms.averages:
        log.info("%d batch statistic(s) now come from moving averages.", len(norms.averages))
    # Programs often update batch norm's averages outside the branch that is for training.
    learned = [
        name for name in effects.writes if switched and averages.statistics(name, graph.nodes)
    ]
    side_effects.require_none_left(graph, effects, {*learned, *norms.averages.values()})
    _require_weights(meta, graph)
    wanted = subgraph.use_moving_averages
    averaged = weight_averages.choose(meta, graph, saved.variables, shadows, wanted)
    is_original &= not splicing.expand(graph, plain_ops.NOT_ON_A_CPU)
    # A random op inside a function cannot be given fixed values in the original.
    is_original &= all(x.name in original.nodes for x in random_ops.find(graph))
    inference_form.require_stateless(graph, subgraph.allow_sampling)
    endpoints.drop_unused_inputs(graph, was_named=bool(subgraph.inputs))
    graph.prune()
    stated = {name: stated[name] for name in graph.inputs}
    kept = original if is_original else None
    return _Cut(graph, kept, keys, stated, len(norms.averages), averaged), saved


def _holds_state(graph: Graph) -> bool:
    """Returns whether the outputs depend on a variable or a mutable table."""
    nodes = graph.needed_nodes()
    return any(x.op in writes.VARIABLES or x.op.startswith("Mutable") for x in nodes)


def _require_weights(meta: MetaGraph, graph: Graph) -> None:
    """Raises `InputError` if the graph from --input_graph needs nothing from the checkpoint.

    An already frozen graph would be exported with its own weights, and not the checkpoint's. `meta`
    says whether the graph came from that flag, and `graph` is its part to export.
    """
    if meta.is_borrowed and not _holds_state(graph):
        raise InputError(
            f"--input_graph: the outputs of {meta.path} need no variable, so they take nothing "
            f"from the checkpoint {meta.variables}. Pass an --input_graph that is not frozen. To "
            "convert this graph with its own weights, pass it as --checkpoint instead."
        )


def _described(meta: MetaGraph, cut: _Cut, is_original: bool) -> tuple[dict[str, str], str]:
    """Describes where an export comes from, and which graph its outputs are compared with.

    Returns the manifest's `source` and `compared_with` entries, and a phrase that names that graph
    in messages.

    Args:
        meta: The stored graph.
        cut: Its part to export, converted for inference.
        is_original: Whether the comparison is with the stored ops, and not with the converted
            graph.
    """
    if meta.variables is None:
        whole = f"the frozen graph {meta.path}"
    elif meta.path.is_dir():
        whole = f"the SavedModel {meta.path}"
    elif _holds_state(cut.graph):
        whole = f"the graph {meta.path} restored from the checkpoint {meta.variables}"
    else:
        whole = f"the graph {meta.path}, whose outputs need none of its variables"
    changes = {
        "moving averages in place of its weights": cut.averaged_weights,
        "moving averages in place of its batch statistics": cut.statistics,
        "fixed numbers in place of the random ops in both graphs": random_ops.find(cut.graph),
    }
    if listed := " and ".join(change for change, is_made in changes.items() if is_made):
        whole += f", with {listed}"
    if not is_original:
        whole = f"our own rewrite for inference of {whole}"
    kind = "original" if is_original and not cut.statistics else "rewritten"
    return {"source": str(meta.path), "compared_with": kind}, whole


def _require_no_batch_norm(graph: Graph) -> None:
    """Raises `InputError` if the graph still has a fused batch norm in training mode.

    It is for graphs whose inputs have no batch dimension, where no later check would find one. A
    batch norm whose input has size 1 in dimension 0 is allowed, because Keras builds layer norm
    that way.
    """
    norms = list(filter(dependence.is_training_norm, graph.nodes.values()))
    for node in norms:
        if splicing.inferred_shapes(graph, node.input[:1])[node.input[0]][:1] != [1]:
            cause = "is batch norm in training mode, with no moving averages"
            raise inference_form.refusal(node, cause)


def _kept_to_one_example(source: ExportSource, cut: _Cut) -> ExportSource:
    """Returns `source`, with its batch size fixed at 1 if a larger batch would give wrong results.

    That is so if the graph was saved with batch size 1, and running it shows that the examples of a
    larger batch would affect one another. `cut` gives the saved input shapes. A graph whose batch
    norms were converted to use moving averages is not limited in this way.
    """
    is_for_one = source.is_batched and all(shape[0] == 1 for shape in cut.shapes.values())
    if not is_for_one or source.batch_size or cut.statistics:
        return source
    if not independence.mixing(source, comparison.TOLERANCE):
        return source
    log.info(
        "The graph was built for one example and would mix the examples of a larger batch, so the "
        "export's batch size stays 1."
    )
    return dataclasses.replace(source, batch_size=1)


def _is_batched(shapes: Mapping[str, Shape], asked: bool | None) -> bool:
    """Returns whether to treat dimension 0 of every input as the batch.

    That is possible if no input is a scalar, and the known sizes of dimension 0 agree.

    Args:
        shapes: The shape of each input, by name.
        asked: The flag --batched. None means yes if possible, False means no, and True raises
            `InputError` if it is not possible.
    """
    can_be = all(shapes.values()) and len({shape[0] for shape in shapes.values()} - {None}) < 2
    if asked and not can_be:
        raise InputError(
            f"--batched: the inputs {dict(shapes)} do not share a first dimension, so it cannot be "
            "the batch. Remove --batched."
        )
    if not can_be and asked is None:
        log.info(
            "The inputs do not share a first dimension, so they are not treated as a batch and "
            "keep their shapes."
        )
    return can_be and asked is not False


def _open_reference(
    cut: _Cut, saved: state.State, subgraph: SubgraphSpec, is_batched: bool, stack: Any
) -> tuple[Runner, Sampler, bool]:
    """Opens the graph to compare the export with, and finds sample inputs that it runs on.

    It prefers the original graph, and falls back to the converted one.

    Args:
        cut: The converted graph, and the original if that can be used.
        saved: The values of the variables and lookup tables.
        subgraph: The user's flags, which may name real inputs to try if synthetic ones fail.
        is_batched: Whether dimension 0 of the inputs is the batch.
        stack: The ExitStack that will close the session.

    Returns:
        A function that runs the reference, a function that makes inputs for it, and whether the
        reference is the original graph.
    """
    varied = SyntheticInputs(cut.graph, saved, cut.shapes, is_batched)
    generators = (varied, dataclasses.replace(varied, binary_integers=True))
    size = next((x[0] for x in cut.shapes.values() if x and x[0]), 2)
    sizes = () if subgraph.real_inputs else SHORTER_SIZES

    def full_size() -> Iterator[Sampler]:
        yield from (x.sampler() for x in generators)
        if place := subgraph.real_inputs:
            inputs = input_files.Inputs(cut.graph.specs, cut.keys, is_batched)
            yield input_files.sampler(inputs, place, "--validation_files")

    def open_graph(graph: Graph) -> tuple[Runner, Sampler, bool]:
        with contextlib.ExitStack() as own:
            ready = random_ops.with_fixed_values(inference_form.without_spare_inputs(graph))
            run = own.enter_context(reference.opened(ready, saved))
            shorter = (
                dataclasses.replace(x, open_size=n).sampler() for n in sizes for x in generators
            )
            rng = np.random.default_rng
            sample = first_accepted(lambda x: run(x(size, rng(0))), full_size(), shorter)
            stack.push(own.pop_all())
        return run, sample, graph is cut.original

    if cut.original:
        with contextlib.suppress(InputError):
            return open_graph(cut.original)
    return open_graph(cut.graph)


def _built_in_batch(cut: _Cut, run: Runner, sample: Sampler) -> int | None:
    """Returns the batch size that the graph was saved with if it works at no other, or else None.

    It runs the graph at two other sizes, and checks that dimension 0 of the outputs follows.

    Args:
        cut: Gives the saved shapes of the inputs.
        run: Runs the graph on one batch.
        sample: Makes a batch, given its size and a random generator.
    """
    if not (stated := next((shape[0] for shape in cut.shapes.values() if shape[0]), None)):
        return None
    with contextlib.suppress(InputError):
        # Try two other sizes, since a constant of the saved size broadcasts against a batch of 1.
        sizes = [size for size in (1, 3, 5) if size != stated][:2]
        found = [run(sample(size, np.random.default_rng(0))) for size in sizes]
        shapes = (
            (np.shape(x), n) for n, each in zip(sizes, found, strict=True) for x in each.values()
        )
        if all(shape[:1] in ((), (size,)) for shape, size in shapes):
            return None
    log.info("The batch size %d is built into the graph, so the export keeps it.", stated)
    return stated


def _with_features(source: ExportSource, as_inputs: bool) -> ExportSource:
    """Returns a copy of `source` that lists the features it parses from `tf.train.Example`s.

    With `as_inputs`, for formats that cannot parse examples, the graph is also changed in place:
    each feature becomes a separate input, and the parser is removed. Unless exactly one input feeds
    a ParseExample op, `source` is returned unchanged.
    """
    graph = source.graph
    parsed = [(name, node) for name in graph.inputs if (node := parsers.find(graph, name))]
    if len(parsed) != 1:
        return source
    ((examples, parser),) = parsed
    listed = [feature for feature, _ in parsers.features(graph, parser)]
    if not as_inputs:
        return dataclasses.replace(source, features=listed, examples_input=examples)
    inputs = parsers.cut(graph, parser)
    log.info(
        "This format cannot parse tf.train.Examples, so each feature becomes a separate input."
    )

    def sample(batch: int, random: np.random.Generator) -> Arrays:
        sampled = dict(source.sample(batch, random))
        return {**features.columns(inputs, sampled.pop(examples)), **sampled}

    def run(batch: Arrays) -> Arrays:
        rows = zip(*(batch[name] for name in inputs), strict=True)
        serialized = [features.serialize(zip(listed, row, strict=True)) for row in rows]
        others = {name: value for name, value in batch.items() if name not in inputs}
        return source.reference({**others, examples: np.array(serialized, object)})

    keys = {**source.signature_keys, **{name: feature.name for name, feature in inputs.items()}}
    return dataclasses.replace(
        source, reference=run, sample=sample, signature_keys=keys, features=listed
    )
