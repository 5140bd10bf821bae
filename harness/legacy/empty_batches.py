"""Lets a TF1 script feed an empty batch, as many do last if the batch size divides the data.

On an empty batch, oneDNN's convolutions return a tensor of the wrong shape and its pooling aborts
the process. What those ops should return is known without running them: an empty tensor, or zeros
for the gradient of a kernel. So harness adds those outputs to the feeds of such a `session.run`.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from harness.compat import Tensor, tf
from harness.nn.dependencies import reachable

_MISHANDLES_EMPTY_BATCHES = re.compile(r"Conv\dD|DepthwiseConv2d|(Max|Avg)Pool(3D)?(Grad)?$|LRN")


def bypass_kernels(
    feeds: Mapping[Tensor, Any], fetched: Sequence[Any]
) -> tuple[dict[Tensor, Any], list[Any]]:
    """Works out how a `session.run` with an empty feed can avoid oneDNN's faulty kernels.

    On an empty batch, its convolutions return a wrong shape and its pooling aborts the process.
    Feeding the outputs of those ops keeps them from running.

    Args:
        feeds: The run's feeds, from tensors to arrays.
        fetched: The ops that the run fetches.

    Returns:
        More feeds, which supply the outputs of the ops to bypass, and more ops to run. Those are
        the inputs of the bypassed ops, which must still run in case they have side effects.
    """
    suspects = [
        op
        for op in reachable(fetched, lambda op: _sources(op, feeds))
        if _MISHANDLES_EMPTY_BATCHES.match(op.type)
        and op.graph.is_fetchable(op)
        and op.outputs[0] not in feeds
    ]
    if not suspects:
        return {}, []
    shaped, added = _with_fed_shapes(suspects[0].graph, feeds), {}
    for op in suspects:
        known = shaped.get_operation_by_name(op.name)
        result = known.outputs[0]
        if result.shape.is_fully_defined() and any(0 in _dimensions(x) for x in known.inputs):
            added[op.outputs[0]] = np.zeros(result.shape.as_list(), result.dtype.as_numpy_dtype)
    fed = {tensor.op for tensor in (*feeds, *added)}
    return added, list({source for x in added for source in _sources(x.op, feeds)} - fed)


def _dimensions(tensor: Tensor) -> list[int | None]:
    return tensor.shape.as_list() if tensor.shape.rank else []


def _sources(op: Any, feeds: Mapping[Tensor, Any]) -> list[Any]:
    return [*(tensor.op for tensor in op.inputs if tensor not in feeds), *op.control_inputs]


def _with_fed_shapes(graph: Any, feeds: Mapping[Tensor, Any]) -> Any:
    """Returns a scratch copy of the graph, with shapes inferred from those of the fed values."""
    with tf.Graph().as_default() as shaped:
        with tf.name_scope("harness_fed"):
            inputs = {x.name: tf.placeholder(x.dtype, np.shape(feeds[x])) for x in feeds}
        tf.import_graph_def(graph.as_graph_def(), inputs, name="")
    return shaped
