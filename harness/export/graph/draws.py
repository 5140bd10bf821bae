"""Fixes a graph's random draws, so that two runtimes can be compared on a model that samples."""

import functools
from typing import Any

import numpy as np

from harness.compat import Tensor, tf
from harness.export.graph import splicing
from harness.export.graph.editable import Graph, Node, setting

# A prime, so that the rows of a batch differ.
_PERIOD = 1021
_UNIFORM = np.random.default_rng(0).uniform(0.001, 0.999, _PERIOD)
_NORMAL = np.random.default_rng(1).standard_normal(_PERIOD)


def _repeated(numbers: Any, shape: Tensor, kind: Any) -> Tensor:
    shape = tf.cast(shape, tf.int32)
    places = tf.range(tf.reduce_prod(shape)) % len(numbers)
    return tf.reshape(tf.gather(tf.constant(numbers, kind), places), shape)


def _from(numbers: Any) -> splicing.Builder:
    return lambda node, shape: [_repeated(numbers, shape, tf.as_dtype(node.attr["dtype"].type))]


def _integers(uniform: Any, node: Node, shape: Tensor, low: Tensor, high: Tensor) -> list[Tensor]:
    spread = _repeated(uniform, shape, tf.float32) * tf.cast(high - low, tf.float32)
    return [low + tf.cast(spread, low.dtype)]


def _categories(uniform: Any, node: Node, logits: Tensor, count: Tensor) -> list[Tensor]:
    """The largest logit after Gumbel noise is a draw from their softmax."""
    shape = tf.stack([tf.shape(logits)[0], count, tf.shape(logits)[1]])
    noise = _repeated(-np.log(-np.log(uniform)), shape, logits.dtype)
    kind = tf.as_dtype(setting(node, "output_dtype").type)
    return [tf.argmax(tf.expand_dims(logits, 1) + noise, 2, output_type=kind)]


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
    return [node for node in graph.ancestors(graph.outputs) if node.op in BUILDERS]


def fixed(graph: Graph, is_same_everywhere: bool = False) -> Graph:
    """A copy whose draws come from a table. A graph without any is returned as it is.

    If a draw `is_same_everywhere`, an example gets the same one at any place in a batch.
    """
    if find(graph):
        builders = _builders(1) if is_same_everywhere else BUILDERS
        splicing.expand(graph := graph.copy(), builders, flatten=False)
        graph.prune()
    return graph
