"""Finds the moving averages of a graph's weights, and puts them in the weights' place."""

import collections
import logging
import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from harness.compat import tf
from harness.errors import InputError
from harness.export.graph import scalars, writes
from harness.export.graph.editable import Graph, data_inputs, node_of
from harness.export.sources.averages import Averages
from harness.export.sources.graph_files import LAYERS, MetaGraph

log = logging.getLogger(__name__)

_USUAL_NAME = "ExponentialMovingAverage"
_PART = re.compile(r"/part_(\d+)$")


def find_shadows(averages: Averages) -> dict[str, str]:
    """For each variable that the graph updates as an average of another one, that other one."""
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
    """Puts the averages into `values` if they are `wanted`, and returns their number."""
    # A graph with a signature was built for serving, so it says itself what it reads.
    if wanted is False or (wanted is None and meta.signature.outputs):
        return 0
    needed = [x.name for x in graph.ancestors(graph.outputs) if x.name in values]
    # A network that runs on its averages, as a target network does, has outputs of its own.
    in_use = _read_by_layers(graph) if shadows else set()
    named = collections.defaultdict(list)
    for shadow, name in shadows.items():
        if name in needed and shadow in values and (wanted or shadow not in in_use):
            named[name].append(shadow)
    found = {name: values[_only(name, x)] for name, x in named.items()}
    found |= _in_checkpoint(meta, [x for x in needed if x not in shadows.values()], values)
    if wanted and not found:
        raise InputError(
            "--use_moving_averages: no variable that the outputs need has a moving average. Drop "
            "the flag."
        )
    differing = [name for name, x in found.items() if not np.array_equal(x, values[name])]
    if wanted is None and differing:
        raise InputError(
            f"the checkpoint holds moving averages of {len(differing)} variable(s), such as "
            f"{differing[0]}, and the graph does not say which the model is evaluated with. Add "
            "--use_moving_averages, or --nouse_moving_averages for the weights as they were "
            "trained."
        )
    if not wanted:
        return 0
    values.update(found)
    log.info("%d of %d variable(s) take their moving averages.", len(found), len(needed))
    return len(found)


def _only(name: str, shadows: list[str]) -> str:
    usual = [x for x in shadows if _USUAL_NAME in x] or shadows
    if len(usual) > 1:
        raise InputError(
            f"{name} has several moving averages, {' and '.join(sorted(usual))}. Give an "
            "--input_graph whose Saver restores the right ones, or add --nouse_moving_averages."
        )
    return usual[0]


def _read_by_layers(graph: Graph) -> set[str]:
    pending = [node.name for node in graph.nodes.values() if node.op in LAYERS]
    found = set(pending)
    while pending:
        new = set(map(node_of, data_inputs(graph.nodes[pending.pop()]))) - found
        found |= new
        pending += new
    return found


def _in_checkpoint(
    meta: MetaGraph, names: Collection[str], values: Mapping[str, Any]
) -> dict[str, Any]:
    """Averages whose updates the graph lacks, by TensorFlow's names for them."""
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
    """A partitioned variable is cut along one axis, in the order of its parts' numbers."""
    stem, _, number = name.rpartition("_")
    axis = int(np.argmax(np.not_equal(whole.shape, values[name].shape)))
    start = sum(values[f"{stem}_{n}"].shape[axis] for n in range(int(number)))
    return np.take(whole, range(start, start + values[name].shape[axis]), axis)
