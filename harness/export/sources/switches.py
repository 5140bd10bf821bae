"""Fixes a stored graph's training switches, and its other scalar placeholders, for inference.

A training switch is a scalar such as `is_training` that selects between training and inference
behaviour. It has nothing to do with TensorFlow's Switch op.
"""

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
# Words that may appear in a switch's name without changing its meaning.
_FILLERS = {
    *("is", "in", "if", "b", "on", "now", "do", "bool", "mode", "phase", "flag", "switch", "time"),
    *("keras", "bn", "batch", "norm", "dropout", "input", "placeholder", "ph", "pl", "tensor"),
}


class _Form(NamedTuple):
    """A summary of the nodes that the outputs need when a boolean input has a given value.

    Comparing the summaries for True and False shows whether that input is a flag such as
    `is_training`, and which of its values means inference.
    """

    layers: int
    dropouts: int
    statistics: int
    variables: frozenset[str]
    # The fused batch norms that run in inference mode.
    frozen_norms: int


def value_by_name(node: Node) -> bool | None:
    """Returns the value for inference of a node whose name marks it as a training flag, or None.

    For example, it is False for `is_training` and True for `is_test`. The node must be a scalar
    placeholder or variable. Each word of its name must be about training, or each about inference,
    apart from fillers such as "is" and "mode".
    """
    if node.op not in PLACEHOLDERS | writes.VARIABLES or (shape := node.attr["shape"].shape).dim:
        return None
    kind, words = tf.as_dtype(node.attr["dtype"].type), _words(node)
    said = words - _FILLERS
    # A numeric placeholder needs an unambiguous name, unlike `training_input` or `test`.
    is_flag = "is" in words or words >= {"learning", "phase"}
    is_flag |= words - {"mode", "phase", "flag"} == {"training"} and not shape.unknown_rank
    is_number = (kind.is_integer or kind.is_floating) and node.op in PLACEHOLDERS
    if not (kind.is_bool or (is_number and is_flag)):
        return None
    if said <= _TRAINING and (said or "phase" in words):
        return False
    return True if said and said <= _INFERENCE else None


def fix(graph: Graph, constants: Mapping[str, float]) -> dict[str, bool]:
    """Replaces training switches with their inference values, and placeholders with their defaults.

    A training switch is a scalar placeholder or variable such as `is_training`. It is recognised by
    its name, or by its effect on dropout and batch norm, and becomes a constant.

    Args:
        graph: The graph to change in place. Its inputs are left alone.
        constants: The values from --constants, by node name, which take precedence.

    Returns:
        The value of each switch that the outputs depend on, by name.
    """
    for name in constants:
        if (node := graph.nodes[name]).op not in PLACEHOLDERS and not _is_boolean(node):
            raise InputError(
                f"--constants: {name} is a {node.op} op, but only a placeholder or a boolean "
                f"scalar variable can be given a value. Name a placeholder, or remove {name} from "
                "--constants."
            )
    needed = graph.needed_names()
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
        log.info("%s is fixed at %s in the export.", name, values[name])
    _take_defaults(graph)
    return {name: bool(values[name]) for name in switches & needed}


def _words(node: Node) -> set[str]:
    """Returns the lower-case words in the last meaningful part of a node's name.

    That is the part after the last slash, or the enclosing scope if the node has a default name
    such as `Placeholder_1`. For example, `model/isTraining` gives {"is", "training"}.
    """
    *scopes, last = node.name.split("/")
    # Without a name of its own, a node is called after its op, inside the scope that names it.
    if scopes and last.startswith(("Placeholder", "Variable")):
        last = scopes[-1]
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", last)}


def _is_boolean(node: Node) -> bool:
    """Returns whether the node is a boolean scalar placeholder or variable."""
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
    """Returns the value that a boolean placeholder or variable should have for inference, or None.

    It tries both values of `switch` on copies of the graph. The inference value is the one that
    removes dropout, or that replaces batch statistics with variables. The result is None if neither
    does, or if the switch selects an architecture, by removing whole layers or batch norm itself.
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
    """Counts the layers, dropouts and batch statistics that remain when `switch` is `value`.

    `switch` names a boolean placeholder or variable, such as `is_training`. This works on a copy of
    the graph, from which it removes the branches that are then not taken.
    """
    graph = graph.copy()
    _set(graph, switch, value)
    # Other switches stay undecided, since their defaults could hide the effect of this one.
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
        sum(
            dependence.is_training_norm(x) or dependence.reduces_first_axis(graph, x) for x in nodes
        ),
        frozenset(x.name for x in nodes if x.op in writes.VARIABLES and x.attr["shape"].shape.dim),
        sum(x.op in BATCH_NORMS and not dependence.is_training_norm(x) for x in nodes),
    )


def _require_plain_default(graph: Graph, node: Node) -> None:
    """Raises `InputError` if a boolean placeholder defaults to True and has a name like "train".

    It is called for a placeholder whose value for inference could not be worked out. Taking such a
    default could export the graph in training mode, so the user must choose with --constants.
    """
    is_suspect = node.op == "PlaceholderWithDefault" and _words(node) & _TRAINING
    if is_suspect and scalars.truth(graph, data_inputs(node)[0]):
        raise InputError(
            f"the placeholder {node.name} is True by default, and its name suggests that this may "
            "be meant for training only. Choose its value in the export with "
            f"--constants={node.name}=false or --constants={node.name}=true."
        )
