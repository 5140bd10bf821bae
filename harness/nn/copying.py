"""Copies some ops of a `tf.Graph`, so that the same computation runs on other input tensors."""

from collections.abc import Collection, Mapping
from typing import Any

from harness.compat import tf


def copy_ops(ops: Collection[Any], replaced: Mapping[Any, Any]) -> dict[Any, Any]:
    """Copies `ops` into the default graph, with the inputs that are keys of `replaced` swapped.

    A copy reads `replaced[tensor]` in place of such a tensor, and shares its other outside inputs
    with the original. Of its control inputs, it keeps only those that are copied too. The ops must
    not form a TF1 loop.

    Returns:
        A new dictionary with the entries of `replaced`, and the copy of each op and of each output.
    """
    copies, graph = dict(replaced), tf.get_default_graph()
    pending = sorted(ops, key=lambda op: op.name, reverse=True)
    while pending:
        op = pending.pop()
        before = [x for x in (*(x.op for x in op.inputs), *op.control_inputs) if x in ops]
        if missing := [x for x in before if x not in copies]:
            pending += [op, *missing]
        elif op not in copies:
            inputs = [copies.get(x, x) for x in op.inputs]
            attributes = {key: x for key, x in op.node_def.attr.items() if key != "_class"}
            with graph.control_dependencies([copies[x] for x in op.control_inputs if x in ops]):
                copies[op] = graph.create_op(
                    op.type, inputs, name=op.name.rpartition("/")[2], attrs=attributes
                )
            for output, copy in zip(op.outputs, copies[op].outputs, strict=True):
                copy.set_shape(output.shape)
                copies[output] = copy
    return copies
