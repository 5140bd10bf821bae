"""Removes dropout and other training noise from a graph that is being exported.

It also turns the noise off in the original graph, with which the export is later compared.
"""

import contextlib
import logging

import numpy as np

from harness.export.graph import flow, scalars
from harness.export.graph.editable import Graph
from harness.export.sources.dropout_formulas import INPUTS, NORMAL, Dropout, Formulas

log = logging.getLogger(__name__)


def remove(graph: Graph, original: Graph, allow_sampling: bool | None) -> bool:
    """Removes dropout and other training noise from `graph`, and turns it off in `original`.

    Args:
        graph: The graph to export. Each dropout becomes an Identity.
        original: A copy of the graph, with which the export is later compared. It keeps its dropout
            ops, but is changed in place to use a rate of 0 or the mean of the noise.
        allow_sampling: True (--allow_sampling) removes only dropout masks. None also removes
            multiplicative noise and Keras's GaussianNoise. False also removes all additive noise,
            and replaces every other normal random op with zeros.

    Returns:
        Whether all of that noise could be turned off in `original`.
    """
    formulas = Formulas(graph)
    found = [x for x in formulas.dropouts() if x.is_for_training(allow_sampling)]
    is_fed = all(_feed(formulas, original, x) for x in found)
    for dropout in found:
        graph.put(dropout.end, "Identity", [dropout.start], T=graph.type_of(dropout.end))
    if found:
        log.info("Removed %d dropout(s) or other training noise from the graph.", len(found))
    formulas = Formulas(graph) if found else formulas
    for name in formulas.idle_random_ops():
        _fill_with_zeros(graph, name)
    for name in (x.name for x in formulas.nodes if x.op in NORMAL and allow_sampling is False):
        log.info(
            "The random op %s is replaced by its mean, 0, because of --noallow_sampling.", name
        )
        _fill_with_zeros(graph, name)
        if is_fed := is_fed and name in original.nodes:
            _fill_with_zeros(original, name)
    flow.tie_constants(graph)
    return is_fed


def _feed(formulas: Formulas, original: Graph, dropout: Dropout) -> bool:
    """Turns one dropout off in `original`, and returns whether that was possible.

    If the dropout's rate is a placeholder, that becomes the constant at which nothing is dropped.
    Otherwise the noise is replaced with its mean.

    Args:
        formulas: The analysis of the graph to export, in which the dropout was found.
        original: The copy of that graph with which the export is compared. It is changed in place.
        dropout: The dropout to turn off.
    """
    graph = formulas.graph
    tensor = (known := graph.nodes[dropout.join]).input[dropout.place]
    free = [x for x in formulas.settings([tensor]) if graph.producer(x).op == "Placeholder"]
    for value in (1, 0) if len(free) == 1 else ():
        with contextlib.suppress(scalars.Unknown):
            given = {dropout.start: INPUTS, free[0]: value}
            if np.allclose(
                formulas.sampled(dropout.end, dropout.random_op, tensor, given)[0], INPUTS
            ):
                original.constant(free[0], graph.type_of(free[0]).as_numpy_dtype(value))
                return True
    if dropout.mean is None or dropout.join not in original.nodes:
        return False
    join, place = original.nodes[dropout.join], dropout.place
    # In 16-bit floats, the scale times the mask's mean rounds too far from 1.
    if (dtype := original.type_of(join.name)).size < 4:
        return False

    def put(op: str, *inputs: str) -> str:
        return original.put(original.unused_name(f"{join.name}/fed"), op, inputs, T=dtype)

    def number(value: float, beside: str) -> str:
        name = original.unused_name(f"{join.name}/mean")
        original.constant(name, np.asarray(value, dtype.as_numpy_dtype))
        # The edge puts the constant into the same loop and branch.
        original.nodes[name].input.append(f"^{put('ZerosLike', beside)}")
        return name

    if join.op.startswith("Select") and place == 0:
        data = join.input[list(known.input).index(formulas.data(known)[0])]
        shares = (number(x, data) for x in (dropout.mean, 1 - dropout.mean))
        terms = [put("Mul", x, share) for x, share in zip(join.input[1:3], shares, strict=True)]
        original.put(join.name, "Add", terms, T=dtype)
    else:
        join.input[place] = number(dropout.mean, join.input[place])
    return True


def _fill_with_zeros(graph: Graph, name: str) -> None:
    """Replaces a random op with zeros of the same shape."""
    random_op = graph.nodes[name]
    shape, dtype = random_op.input[0], graph.type_of(name)
    zero = graph.constant(graph.unused_name(f"{name}/zero"), np.zeros([], dtype.as_numpy_dtype))
    graph.put(name, "Fill", [shape, zero], T=dtype, index_type=graph.type_of(shape))
