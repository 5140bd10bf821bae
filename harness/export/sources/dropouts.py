"""Takes dropout and other noise for training out of a graph, and feeds its reference to match."""

import contextlib
import logging

import numpy as np

from harness.export.graph import flow, scalars
from harness.export.graph.editable import Graph
from harness.export.sources.dropout_formulas import INPUTS, NORMAL, Dropout, Formulas

log = logging.getLogger(__name__)


def remove(graph: Graph, original: Graph, allow_sampling: bool | None) -> bool:
    """Takes the noise out of `graph`. `original` keeps its formulas, and is fed for inference.

    Returns whether it could be. If `allow_sampling` is False, added noise goes too, and so does
    any other normal draw, which becomes 0.
    """
    formulas = Formulas(graph)
    found = [x for x in formulas.dropouts() if x.is_for_training(allow_sampling)]
    is_fed = all(_feed(formulas, original, x) for x in found)
    for dropout in found:
        graph.put(dropout.end, "Identity", [dropout.start], T=graph.type_of(dropout.end))
    if found:
        log.info("%d dropout(s) and other noise for training are left out.", len(found))
    formulas = Formulas(graph) if found else formulas
    for name in formulas.idle_draws():
        _fill_with_zeros(graph, name)
    for name in formulas.draws(NORMAL) if allow_sampling is False else ():
        log.info("The draw %s is replaced by its mean, 0.", name)
        _fill_with_zeros(graph, name)
        if is_fed := is_fed and name in original.nodes:
            _fill_with_zeros(original, name)
    flow.tie_constants(graph)
    return is_fed


def _feed(formulas: Formulas, original: Graph, dropout: Dropout) -> bool:
    """Through the placeholder of its rate if it has one, and else with the mean of its noise."""
    graph = formulas.graph
    tensor = (known := graph.nodes[dropout.join]).input[dropout.place]
    free = [x for x in formulas.settings([tensor]) if graph.producer(x).op == "Placeholder"]
    for value in (1, 0) if len(free) == 1 else ():
        with contextlib.suppress(scalars.Unknown):
            given = {dropout.start: INPUTS, free[0]: value}
            if np.allclose(formulas.sampled(dropout.end, dropout.draw, tensor, given)[0], INPUTS):
                original.constant(free[0], graph.type_of(free[0]).as_numpy_dtype(value))
                return True
    if dropout.mean is None or dropout.join not in original.nodes:
        return False
    join, place = original.nodes[dropout.join], dropout.place
    # In 16 bits, the product of a scale and a mask's mean is rounded too far from 1.
    if (kind := original.type_of(join.name)).size < 4:
        return False

    def put(op: str, *inputs: str) -> str:
        return original.put(original.unused_name(f"{join.name}/fed"), op, inputs, T=kind)

    def number(value: float, beside: str) -> str:
        name = original.unused_name(f"{join.name}/mean")
        original.constant(name, np.asarray(value, kind.as_numpy_dtype))
        # The edge puts the constant into the same loop and branch.
        original.nodes[name].input.append(f"^{put('ZerosLike', beside)}")
        return name

    if join.op.startswith("Select") and place == 0:
        data = join.input[list(known.input).index(formulas.data(known)[0])]
        shares = (number(x, data) for x in (dropout.mean, 1 - dropout.mean))
        terms = [put("Mul", x, share) for x, share in zip(join.input[1:3], shares, strict=True)]
        original.put(join.name, "Add", terms, T=kind)
    else:
        join.input[place] = number(dropout.mean, join.input[place])
    return True


def _fill_with_zeros(graph: Graph, name: str) -> None:
    draw = graph.nodes[name]
    shape, kind = draw.input[0], graph.type_of(name)
    zero = graph.constant(graph.unused_name(f"{name}/zero"), np.zeros([], kind.as_numpy_dtype))
    graph.put(name, "Fill", [shape, zero], T=kind, index_type=graph.type_of(shape))
