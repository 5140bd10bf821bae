"""Checks that a graph's outputs for an example do not depend on the rest of its batch."""

import contextlib
from collections.abc import Iterator

import numpy as np

from harness.errors import InputError
from harness.export import comparison
from harness.export.graph import flow, random_ops
from harness.export.graph.editable import Arrays, Graph, Node, Runner
from harness.export.sources import dependence
from harness.export.sources.base import ExportSource
from harness.spec import Aligner

_BATCH = 3


def mixing(source: ExportSource, limit: float, is_exact: bool = True) -> str | None:
    """Tests whether an example's outputs depend on the other examples in its batch.

    Args:
        source: The model to test.
        limit: The largest allowed difference, as a fraction of an output's largest value.
        is_exact: Whether integer and string outputs are compared as well as float ones.

    Returns:
        A clause for an error message that describes the dependence, or None if there is none.
    """
    graph = random_ops.with_fixed_values(source.graph, is_same_everywhere=True)
    # Synthetic examples are too similar to reveal a maximum or a minimum over the batch, so for an
    # unknown graph they are made to differ more.
    is_foreign = not (source.serving or source.align)
    (batch,) = source.samples(_BATCH)
    batch = _varied(batch) if is_foreign else batch
    if is_foreign:
        graph = _with_scores(graph)
    with graph.running() as run:
        run_any = comparison.in_batches_of(source.batch_size, run)
        together = run_any(batch)
        for row in (0, _BATCH - 1)[: 1 + is_foreign]:
            alone = run_any(_row(batch, row))
            rows = _rows_of(together, alone, row)
            if not rows or (source.align and len(rows) < len(alone)):
                continue
            found = _difference(rows, alone, source.align, is_exact)
            if not found.scaled <= limit:
                return (
                    f"the output {found.worst_output} scores an example differently alone and in a "
                    f"batch, by {found.largest:.3g}{_suspect(graph)}"
                )
    if (
        is_foreign
        and not source.batch_size
        and (node := _influential_reduction(graph, batch, limit))
    ):
        return (
            f"the node {node.name} ({node.op}) reduces across the batch, so an example's outputs "
            "can depend on the other examples in its batch"
        )
    return None


def _difference(
    expected: Arrays, found: Arrays, align: Aligner | None = None, is_exact: bool = True
) -> comparison.Difference:
    return comparison.compare(
        lambda _: expected, lambda _: found, [{}], None, align, is_exact, is_batched=False
    )


def _row(batch: Arrays, row: int) -> Arrays:
    return {name: value[row : row + 1] for name, value in batch.items()}


def _varied(batch: Arrays) -> Arrays:
    """Returns a copy of a batch of three in which the examples differ more from one another.

    In float and uint8 inputs, the first example gets larger values and the last smaller ones. This
    exposes ops such as a maximum over the batch, which similar examples would hide.
    """
    varied = dict(batch)
    for name, value in batch.items():
        if value.dtype.kind == "f" or value.dtype == np.uint8:
            bright = (value[0] / 2 + value.max(initial=0) / 2).astype(value.dtype)
            varied[name] = np.stack([bright, value[1], (value[2] / 8).astype(value.dtype)])
    return varied


def _with_scores(graph: Graph) -> Graph:
    """Returns a graph that also outputs the scores from which ArgMax and TopK ops choose classes.

    A predicted class seldom changes when its scores do, so classes alone would hide that the
    examples of a batch affect one another. If the graph already has a float output, or has no such
    op outside control flow, it is returned itself.
    """
    choices = (x for x in graph.needed_nodes() if x.op in ("ArgMax", "TopKV2"))
    scopes = flow.scopes(graph)
    scores = [x.input[0] for x in choices if not scopes[x.name]]
    if any(graph.type_of(x).is_floating for x in graph.outputs) or not scores:
        return graph
    return graph.part(list(dict.fromkeys([*graph.outputs, *scores])))


def _rows_of(together: Arrays, alone: Arrays, row: int) -> Arrays:
    """Returns one example's part of a batch's outputs, to compare with its outputs when run alone.

    An output is left out if it does not have exactly one batch axis, or if it has a NaN in `alone`.

    Args:
        together: The outputs for a batch of three, by name.
        alone: The outputs for a batch of one, whose shapes show which axis is the batch.
        row: The index of the example to take. The batch axis is kept, with size 1.
    """
    found = {}
    for name, value in together.items():
        whole, single = np.shape(value), np.shape(alone[name])
        axes = [n for n, pair in enumerate(zip(whole, single, strict=False)) if len(set(pair)) > 1]
        if len(whole) == len(single) and [(whole[n], single[n]) for n in axes] == [(_BATCH, 1)]:
            found[name] = np.take(value, [row], axes[0])
    # An output that is NaN for the example alone says nothing about the rest of the batch.
    return {name: x for name, x in found.items() if not _has_nan(alone[name])}


def _has_nan(value: object) -> bool:
    array = np.asarray(value)
    return array.dtype.kind == "f" and bool(np.isnan(array).any())


def _is_finite(value: object) -> bool:
    array = np.asarray(value)
    return array.dtype.kind != "f" or bool(np.isfinite(array).all())


def _batch_reductions(graph: Graph) -> Iterator[Node]:
    """Yields the ops outside loops and branches that reduce per-example values over axis 0."""
    scopes = flow.scopes(graph)
    per_example = dependence.Dependence(graph).is_per_example
    for node in graph.needed_nodes():
        is_reduction = node.op in dependence.REDUCTIONS and per_example(node.input[0])
        if (
            is_reduction
            and not scopes.get(node.name)
            and dependence.reduces_first_axis(graph, node)
        ):
            yield node


def _suspect(graph: Graph) -> str:
    """Returns the end of an error message, naming the node most likely to mix a batch's examples.

    That is a batch norm in training mode, or else a float reduction over the batch. If the graph
    has neither, the result is an empty string.
    """
    if node := next(filter(dependence.is_training_norm, graph.nodes.values()), None):
        return (
            f": the node {node.name} ({node.op}) is batch norm in training mode, with no moving "
            "averages"
        )
    reductions = (node for node in _batch_reductions(graph) if graph.type_of(node.name).is_floating)
    node = next(reductions, None)
    return f": the node {node.name} ({node.op}) reduces across the batch" if node else ""


def _influential_reduction(graph: Graph, batch: Arrays, limit: float) -> Node | None:
    """Returns a reduction over the batch that could change an example's outputs, or None.

    Some reductions, such as clipping by the whole batch's norm, have no effect on synthetic inputs.
    So each reduction is fed other values that a different batch could give it. One that cancels
    out, as in a softmax, leaves the outputs unchanged.

    Args:
        graph: The frozen graph to test.
        batch: Sample inputs for three examples.
        limit: The largest change to ignore, as a fraction of an output's largest value.
    """
    consumers, suspects = graph.consumers(), {}
    for node in _batch_reductions(graph):
        # An integer, such as the longest length, counts only where it becomes a float.
        casts = (x.name for x in consumers[node.name] if x.op == "Cast")
        for name in (node.name, *casts):
            if graph.type_of(name).is_floating:
                suspects[name] = node
    if not suspects:
        return None
    watched = [*graph.outputs, *suspects, *(node.input[0] for node in suspects.values())]
    with graph.running(list(dict.fromkeys(watched))) as run:
        together, alone = run(batch), run(_row(batch, 0))
        rows = [x for x in graph.outputs if x in _rows_of(together, alone, 0)]
        for name, node in suspects.items() if rows else ():
            sizes = [[np.shape(x[t]) for x in (together, alone)] for t in (name, node.input[0])]
            is_across_batch = sizes[0][0] == sizes[0][1] and sizes[1][0] != sizes[1][1]
            if is_across_batch and _changes(run, _row(batch, 0), alone, name, rows, limit):
                return node
    return None


def _changes(
    run: Runner, example: Arrays, usual: Arrays, tensor: str, outputs: list[str], limit: float
) -> bool:
    """Returns whether feeding larger values for an inner tensor changes the graph's outputs.

    Args:
        run: Runs the graph on the given feeds.
        example: The inputs for one example.
        usual: The result of `run(example)`, which includes the value of `tensor`.
        tensor: The name of the tensor to override, which is a reduction over the batch.
        outputs: The names of the outputs to compare.
        limit: The largest change to ignore, as a fraction of an output's largest value.
    """
    value = np.asarray(usual[tensor])
    for other in (value + 1, *((np.abs(value) + 1) * factor for factor in (1e4, 1e12))):
        with contextlib.suppress(InputError):
            found = run({**example, tensor: other})
            # A value that overflows, or that changes a shape, is not one that the graph could get.
            same = [x for x in outputs if np.shape(found[x]) == np.shape(usual[x])]
            expected = {x: usual[x] for x in same if _is_finite(found[x])}
            if expected and not _difference(expected, found).scaled <= limit:
                return True
    return False
