"""Replaces random ops with fixed values, so that exports of sampling models can be compared."""

import functools
from typing import Any

import numpy as np

from harness.compat import Tensor, tf
from harness.export.graph import splicing
from harness.export.graph.editable import Graph, Node, setting

# The length of the tables of fixed values. It is prime, so that the rows of a batch differ.
_PERIOD = 1021
_UNIFORM = np.random.default_rng(0).uniform(0.001, 0.999, _PERIOD)
_NORMAL = np.random.default_rng(1).standard_normal(_PERIOD)


def _repeated(numbers: Any, shape: Tensor, dtype: Any) -> Tensor:
    """Returns a tensor of the given shape that is filled by repeating `numbers`."""
    shape = tf.cast(shape, tf.int32)
    places = tf.range(tf.reduce_prod(shape)) % len(numbers)
    return tf.reshape(tf.gather(tf.constant(numbers, dtype), places), shape)


def _from(numbers: Any) -> splicing.Builder:
    """Returns a function for `splicing.expand` that replaces a random op with fixed values.

    The replacement has the op's shape and dtype, and is filled by repeating the array `numbers`.
    """
    return lambda node, shape: [_repeated(numbers, shape, tf.as_dtype(node.attr["dtype"].type))]


def _integers(uniform: Any, node: Node, shape: Tensor, low: Tensor, high: Tensor) -> list[Tensor]:
    spread = _repeated(uniform, shape, tf.float32) * tf.cast(high - low, tf.float32)
    return [low + tf.cast(spread, low.dtype)]


def _categories(uniform: Any, node: Node, logits: Tensor, count: Tensor) -> list[Tensor]:
    """Builds a deterministic replacement for the Multinomial op `node`, and returns its outputs.

    It uses the Gumbel-max trick: each of the `count` samples for a row is the argmax of `logits`
    plus noise. The noise is computed from `uniform`, a fixed array of numbers between 0 and 1.
    """
    shape = tf.stack([tf.shape(logits)[0], count, tf.shape(logits)[1]])
    noise = _repeated(-np.log(-np.log(uniform)), shape, logits.dtype)
    dtype = tf.as_dtype(setting(node, "output_dtype").type)
    return [tf.argmax(tf.expand_dims(logits, 1) + noise, 2, output_type=dtype)]


def _builders(period: int) -> dict[str, splicing.Builder]:
    uniform, normal = _UNIFORM[:period], _NORMAL[:period]
    return {
        "RandomUniform": _from(uniform),
        "RandomStandardNormal": _from(normal),
        "TruncatedNormal": _from(normal.clip(-2, 2)),
        "RandomUniformInt": functools.partial(_integers, uniform),
        "Multinomial": functools.partial(_categories, uniform),
        "RandomShuffle": lambda node, x: [tf.reverse(x, [0]) if period > 1 else x],
    }


BUILDERS = _builders(_PERIOD)


def find(graph: Graph) -> list[Node]:
    """Returns the stateful random ops that the outputs depend on, of the types in `BUILDERS`."""
    return [node for node in graph.needed_nodes() if node.op in BUILDERS]


def with_fixed_values(graph: Graph, is_same_everywhere: bool = False) -> Graph:
    """Returns a copy of the graph in which random ops give fixed values from a table.

    This makes the outputs of a model that samples repeatable, so that its export can be compared
    with the original.

    Args:
        graph: The graph to copy. If it has no random ops, it is returned itself.
        is_same_everywhere: Fills each random tensor with one value, so that an example gets the
            same noise at any position in a batch.
    """
    if find(graph):
        builders = _builders(1) if is_same_everywhere else BUILDERS
        splicing.expand(graph := graph.copy(), builders, flatten=False)
        graph.prune()
    return graph
