"""Finds the moving averages of a graph's weights, so that they can be exported in their place."""

import collections
import logging
import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from harness.compat import tf
from harness.errors import InputError
from harness.export.graph import scalars, writes
from harness.export.graph.editable import Graph, data_inputs, node_of, reachable
from harness.export.sources.averages import Averages
from harness.export.sources.graph_files import LAYERS, MetaGraph

log = logging.getLogger(__name__)

_USUAL_NAME = "ExponentialMovingAverage"
_PART = re.compile(r"/part_(\d+)$")


def find_shadows(averages: Averages) -> dict[str, str]:
    """Maps each shadow variable (a moving average of another variable) to that other variable.

    Both are given by name. `averages` is the analysis of the graph's update ops.
    """
    graph, values, found = averages.graph, averages.values, {}
    for name, updates in averages.updates.items():
        for update in updates:
            for other in update.reads:
                is_alike = np.shape(values.get(other, ())) == np.shape(values.get(name, ()))
                # Zero-debiasing and batch renormalization divide a variable by a weight.
                is_divided = any(
                    writes.variable_read(graph, scalars.operands(node)[0]) is graph.nodes[other]
                    for node in map(graph.producer, update.tensors)
                    if "Div" in node.op
                )
                if is_alike and not is_divided and averages.is_average(name, other):
                    found[name] = other
    return found


def choose(
    meta: MetaGraph,
    graph: Graph,
    values: dict[str, Any],
    shadows: Mapping[str, str],
    wanted: bool | None,
) -> int:
    """Replaces the weights in `values` with their moving averages, if the user asked for that.

    Args:
        meta: The stored graph, whose checkpoint is searched for further averages.
        graph: The graph to export.
        values: The value of each variable, by name. It is changed in place.
        shadows: Maps the name of each moving average to the name of the variable that it averages.
        wanted: The flag --use_moving_averages. True raises `InputError` if there are no averages.
            None raises it if there are some that differ from the weights, unless the graph has a
            serving signature.

    Returns:
        The number of weights that were replaced.
    """
    # A graph with a signature was built for serving, so it already reads the right variables.
    if wanted is False or (wanted is None and meta.signature.outputs):
        return 0
    needed = [x.name for x in graph.needed_nodes() if x.name in values]
    # Averages that layers read, as in a target network, belong to a separate network.
    in_use = _read_by_layers(graph) if shadows else set()
    named = collections.defaultdict(list)
    for shadow, name in shadows.items():
        if name in needed and shadow in values and (wanted or shadow not in in_use):
            named[name].append(shadow)
    found = {name: values[_only(name, x)] for name, x in named.items()}
    found |= _in_checkpoint(meta, [x for x in needed if x not in shadows.values()], values)
    if wanted and not found:
        raise InputError(
            "--use_moving_averages: no variable that the outputs need has a moving average in the "
            "checkpoint. Remove --use_moving_averages."
        )
    differing = [name for name, x in found.items() if not np.array_equal(x, values[name])]
    if wanted is None and differing:
        raise InputError(
            f"the checkpoint holds moving averages of {len(differing)} variable(s), such as "
            f"{differing[0]}, and the graph does not show whether inference should use them. Add "
            "--use_moving_averages to export the averages, or --nouse_moving_averages to export "
            "the weights themselves."
        )
    if not wanted:
        return 0
    values.update(found)
    log.info("Exporting the moving averages of %d of %d variable(s).", len(found), len(needed))
    return len(found)


def _only(name: str, shadows: list[str]) -> str:
    """Returns which of `shadows`, the names of the variable `name`'s moving averages, to export.

    Those with "ExponentialMovingAverage" in their names are preferred. Raises `InputError` if more
    than one candidate remains.
    """
    usual = [x for x in shadows if _USUAL_NAME in x] or shadows
    if len(usual) > 1:
        raise InputError(
            f"the variable {name} has several moving averages, {' and '.join(sorted(usual))}, so "
            "it is unclear which to export. Pass an --input_graph whose Saver restores the right "
            "one, or add --nouse_moving_averages."
        )
    return usual[0]


def _read_by_layers(graph: Graph) -> set[str]:
    """Returns the names of all matmuls and convolutions, and of the nodes that they depend on."""
    layers = (node.name for node in graph.nodes.values() if node.op in LAYERS)
    return reachable(layers, lambda name: map(node_of, data_inputs(graph.nodes[name])))


def _in_checkpoint(
    meta: MetaGraph, names: Collection[str], values: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns the checkpoint's moving averages of the variables `names`, by variable name.

    It looks for keys such as NAME/ExponentialMovingAverage in the checkpoint of `meta`, so it works
    even if the graph lacks their update ops. `values` holds the value of every variable. A variable
    that has no average of its own shape is left out.
    """
    if not names or (meta.path.is_dir() and not meta.proto.saver_def.restore_op_name):
        return {}
    reader = tf.train.NewCheckpointReader(str(meta.variables))
    stored, keys = reader.get_variable_to_shape_map(), collections.defaultdict(list)
    wholes = {_PART.sub("", name) for name in values}
    for key in stored:
        scopes = key.split("/")
        if scopes.pop().startswith(_USUAL_NAME):
            # An average that is made inside a variable scope has that scope before its name.
            tails = ("/".join(scopes[start:]) for start in range(len(scopes)))
            keys[next((x for x in tails if x in wholes or x in stored), None)].append(key)
    found = {}
    for name in (name for name in names if _PART.sub("", name) in keys):
        whole = _PART.sub("", name)
        average = reader.get_tensor(_only(whole, keys[whole]))
        found[name] = average if whole == name else _part_of(average, name, values)
    return {name: x for name, x in found.items() if np.shape(x) == np.shape(values[name])}


def _part_of(whole: Any, name: str, values: Mapping[str, Any]) -> Any:
    """Returns the slice of `whole` that belongs to `name`, one part of a partitioned variable.

    `whole` is an array of the unpartitioned shape, and `name` ends in `/part_N`. `values` holds the
    value of every part by name, whose shapes give the axis and the offset.
    """
    stem, _, number = name.rpartition("_")
    axis = int(np.argmax(np.not_equal(whole.shape, values[name].shape)))
    start = sum(values[f"{stem}_{n}"].shape[axis] for n in range(int(number)))
    return np.take(whole, range(start, start + values[name].shape[axis]), axis)
