"""Sets the switches of a stored graph, and its other single numbers, for inference."""

import logging
import re
from collections.abc import Mapping
from typing import NamedTuple

from harness.compat import tf
from harness.errors import InputError
from harness.export.graph import branches, flow, scalars, writes
from harness.export.graph.editable import Graph, Node, data_inputs
from harness.export.graph.folding import BATCH_NORMS
from harness.export.sources import dependence
from harness.export.sources.dropout_formulas import Formulas
from harness.export.sources.graph_files import LAYERS, PLACEHOLDERS

log = logging.getLogger(__name__)

_TRAINING = {"train", "training", "istrain", "istraining", "learning"}
_INFERENCE = {"test", "testing", "eval", "evaluating", "evaluation", "inference", "predicting"}
# Words that may stand beside those without changing what the name says.
_FILLERS = {
    *("is", "in", "if", "b", "on", "now", "do", "bool", "mode", "phase", "flag", "switch", "time"),
    *("keras", "bn", "batch", "norm", "dropout", "input", "placeholder", "ph", "pl", "tensor"),
}


class _Form(NamedTuple):
    """What the outputs need at one value of a switch."""

    layers: int
    dropouts: int
    statistics: int
    variables: frozenset[str]
    # The fused batch norms that run in inference mode.
    frozen_norms: int


def value_by_name(node: Node) -> bool | None:
    """A switch's value for inference, if its whole name says so, as `is_training` does."""
    if node.op not in PLACEHOLDERS | writes.VARIABLES or (shape := node.attr["shape"].shape).dim:
        return None
    kind, words = tf.as_dtype(node.attr["dtype"].type), _words(node)
    said = words - _FILLERS
    # A number is a switch only if it says so in full, unlike `training_input` or `test`.
    is_flag = "is" in words or words >= {"learning", "phase"}
    is_flag |= words - {"mode", "phase", "flag"} == {"training"} and not shape.unknown_rank
    is_number = (kind.is_integer or kind.is_floating) and node.op in PLACEHOLDERS
    if not (kind.is_bool or (is_number and is_flag)):
        return None
    if said <= _TRAINING and (said or "phase" in words):
        return False
    return True if said and said <= _INFERENCE else None


def fix(graph: Graph, constants: Mapping[str, float]) -> dict[str, bool]:
    """Gives each switch, and each other placeholder with a default, its value for inference.

    Returns the switches that the outputs depend on, with their values.
    """
    for name in constants:
        if (node := graph.nodes[name]).op not in PLACEHOLDERS and not _is_boolean(node):
            raise InputError(f"--constants: {name} is a {node.op}. Name a placeholder.")
    needed = {node.name for node in graph.ancestors(graph.outputs)}
    free = [x for x in graph.nodes.values() if x.name not in graph.inputs]
    chosen = {x.name: value for x in free if (value := value_by_name(x)) is not None}
    values: dict[str, float] = {**chosen, **constants}
    switches = {*chosen, *(name for name in constants if _is_boolean(graph.nodes[name]))}
    for name in (name for name in values if name not in graph.inputs):
        _set(graph, name, values[name])
    unnamed = [x for x in free if _is_boolean(x) and x.name in needed and x.name not in values]
    for node in unnamed:
        if (value := _value_by_effect(graph, node)) is None:
            _require_plain_default(graph, node)
            continue
        switches.add(node.name)
        _set(graph, node.name, values.setdefault(node.name, value))
    for name in (name for name in values if name in needed):
        log.info("%s is fixed at %s.", name, values[name])
    _take_defaults(graph)
    return {name: bool(values[name]) for name in switches & needed}


def _words(node: Node) -> set[str]:
    *scopes, last = node.name.split("/")
    # Without a name of its own, a node is called after its op, inside the scope that names it.
    if scopes and last.startswith(("Placeholder", "Variable")):
        last = scopes[-1]
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", last)}


def _is_boolean(node: Node) -> bool:
    is_free = node.op in PLACEHOLDERS | writes.VARIABLES
    return is_free and node.attr["dtype"].type == tf.bool and not node.attr["shape"].shape.dim


def _set(graph: Graph, name: str, value: float) -> None:
    number = tf.as_dtype(graph.nodes[name].attr["dtype"].type).as_numpy_dtype(value)
    if graph.nodes[name].op != "VarHandleOp":
        graph.constant(name, number)
        return
    for node in list(graph.nodes.values()):
        if node.op == "ReadVariableOp" and node.input[0] == name:
            graph.constant(node.name, number)


def _take_defaults(graph: Graph) -> None:
    for node in list(graph.nodes.values()):
        if node.op == "PlaceholderWithDefault" and node.name not in graph.inputs:
            graph.put(node.name, "Identity", node.input[:1], T=node.attr["dtype"])


def _value_by_effect(graph: Graph, switch: Node) -> bool | None:
    """The value that takes out dropout, or that puts variables in place of batch statistics.

    A switch that takes out whole layers, or batch norm itself, chooses a model and not a mode.
    """
    try:
        forms = {value: _form(graph, switch.name, value) for value in (False, True)}
    except InputError:
        return None
    for value, form in forms.items():
        other = forms[not value]
        reads_averages = form.variables - other.variables or form.frozen_norms > other.frozen_norms
        if form.statistics < other.statistics and reads_averages:
            return value
        is_same = (form.layers, form.statistics) == (other.layers, other.statistics)
        is_same &= form.variables >= other.variables
        if is_same and form.dropouts < other.dropouts:
            return value
    return None


def _form(graph: Graph, switch: str, value: bool) -> _Form:
    graph = graph.copy()
    _set(graph, switch, value)
    # Other switches stay open, since a default of theirs could hide what this one does.
    for node in list(graph.nodes.values()):
        if node.op == "PlaceholderWithDefault" and _is_boolean(node):
            graph.put(node.name, "Placeholder", dtype=tf.bool, shape=tf.TensorShape([]))
    _take_defaults(graph)
    flow.drop_control_edges(graph)
    graph.prune()
    branches.resolve(graph)
    flow.drop_control_edges(graph)
    graph.prune()
    nodes = list(graph.nodes.values())
    return _Form(
        sum(node.op in LAYERS for node in nodes),
        len(list(Formulas(graph).dropouts())),
        sum(dependence.is_training_norm(x) or dependence.pools_first_axis(graph, x) for x in nodes),
        frozenset(x.name for x in nodes if x.op in writes.VARIABLES and x.attr["shape"].shape.dim),
        sum(x.op in BATCH_NORMS and not dependence.is_training_norm(x) for x in nodes),
    )


def _require_plain_default(graph: Graph, node: Node) -> None:
    """A default of True is no safe guess for a switch that has to do with training."""
    if node.op != "PlaceholderWithDefault" or not _words(node) & _TRAINING:
        return
    try:
        is_on = bool(scalars.evaluate(graph, data_inputs(node)[0]))
    except scalars.Unknown:
        return
    if is_on:
        raise InputError(
            f"the switch {node.name} is True by default, and nothing shows whether that is meant "
            f"for training only. Give --constants={node.name}=false, or =true."
        )
