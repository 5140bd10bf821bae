"""Settles two races of old TensorFlow, which would make the reference differ from itself.

Each is settled the way that harness settles it, which is one of the outcomes that old runs had.
"""

import sys
from typing import Any, Dict

from . import graphs, pairing
from .hooking import after_import, wrap

STEP_REMARK = (
    "The train op reads its step while it increments it. The reference was made to read it first, "
    "as harness does."
)


def gate_keras_gradients() -> None:
    """Makes stand-alone Keras compute all gradients before it updates any weight.

    It otherwise changes a weight while the layers below still read that for their own gradients.
    """

    def gated(original: Any, loss: Any, variables: Any) -> Any:
        tf: Any = sys.modules["tensorflow"]
        found = original(loss, variables)
        can_gate = isinstance(found, list) and any(x is not None for x in found)
        return tf.tuple(found) if can_gate and len(found) > 1 else found

    def change() -> None:
        keras: Any = sys.modules["keras"]
        if getattr(keras, "__version__", "").startswith(("1.", "2.0", "2.1.", "2.2.", "2.3.")):
            wrap(keras.backend, "gradients", gated)

    after_import("keras", change)


def racing_step_reads(graph: Any, plan: graphs.Plan) -> Dict[Any, int]:
    """Returns the casts of a step counter that race with its increment, and what to add to each.

    A schedule gets the step from before the update. A bias correction, `1 - beta ** step`, gets one
    more, since it would be 0 at step 0.
    """
    steps = [getattr(x, "op", None) for x in graph.get_collection("global_step")]
    reads = {}
    for write in plan.writes:
        step = graphs.variable_of(write.inputs[0])
        # Stand-alone Keras's optimizers count their own steps, and have the same race.
        if step is not None and (step in steps or pairing.stem(step.name) == "iterations"):
            ordered = graphs.descendants([write], plan.ops) | graphs.ancestors([write])
            for op in graphs.in_order(x for x in plan.ops - ordered if _casts(x, step)):
                reads[op.outputs[0]] = int(_is_in_bias_correction(op.outputs[0]))
    return reads


def before_branches(read: Any) -> Any:
    """Returns the tensor from which a read of a variable comes, outside any `tf.cond`."""
    while graphs.is_in_control_flow(read.op):
        read = read.op.inputs[0]
    return read


def _casts(op: Any, variable: Any) -> bool:
    if op.type != "Cast" or op.inputs[0].op.type == "Cast":
        return False
    # With gradient accumulation, the optimizer is in a branch. A fed tensor is alive even if that
    # is not taken, which is harmless in a bias correction, since its base is not.
    if graphs.is_in_control_flow(op):
        is_in_loop = op._control_flow_context.GetWhileContext() is not None
        if is_in_loop or not _is_in_bias_correction(op.outputs[0]):
            return False
        if before_branches(op.outputs[0]).dtype.name == "resource":
            return False
    return graphs.variable_of(op.inputs[0]) is variable


def _is_in_bias_correction(step: Any) -> bool:
    for op in step.consumers():
        if op.type in ("Cast", "Identity", "Switch") and any(
            map(_is_in_bias_correction, op.outputs)
        ):
            return True
        is_exponent = op.type == "Pow" and op.inputs[1] is step
        if is_exponent and any(x.type == "Sub" for x in op.outputs[0].consumers()):
            return True
    return False
