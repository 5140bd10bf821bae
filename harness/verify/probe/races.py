"""Settles two races of old TensorFlow, which would make the reference differ from itself.

Each is settled the way that harness settles it, which is one of the outcomes that old runs had.
"""

import sys
from typing import Any, Dict

from . import graphs
from .hooking import after_import, wrap

STEP_REMARK = (
    "The train op reads the global step while it increments it. The reference was made to read "
    "it first, as harness does."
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
    """Returns the casts of the global step that race with its increment, and what to add to each.

    A schedule gets the step from before the update. A bias correction, `1 - beta ** step`, gets one
    more, since it would be 0 at step 0.
    """
    steps = [getattr(x, "op", None) for x in graph.get_collection("global_step")]
    writes = [op for op in plan.writes if graphs.variable_of(op.inputs[0]) in steps]
    if not writes:
        return {}
    unordered = plan.ops - graphs.descendants(writes, plan.ops) - graphs.ancestors(writes)
    return {
        op.outputs[0]: int(_is_in_bias_correction(op.outputs[0]))
        for op in graphs.in_order(unordered)
        if op.type == "Cast"
        and op.inputs[0].op.type != "Cast"
        and graphs.variable_of(op.inputs[0]) in steps
        and not graphs.is_in_control_flow(op)
    }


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
