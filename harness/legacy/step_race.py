"""Mends a race in NVIDIA's LAMB, and in the optimizers that were copied from it.

It divides by `1 - beta ** global_step`, while another op increments the step in no fixed order. If
the first update reads the step before that, it divides by 0, and every weight becomes NaN.
"""

import logging
from typing import Any

from harness.compat import Tensor, _tf1_private, reroute, tf
from harness.nn.dependencies import ancestors

log = logging.getLogger("tensorflow")

_READS = ("Identity", "ReadVariableOp", "RefSwitch", "Switch")


def mend(owner: Any, inputs: list[Tensor], spec: Any) -> Any:
    """Gives such a correction the incremented step, which is what a run that worked had read."""
    step, ops = tf.train.get_global_step(), tf.get_default_graph().get_operations()
    powers = [op for op in ops if op.type == "Pow" and _is_correction(op, step)]
    writes = [op for op in ops if op.type in ("Assign", "AssignVariableOp")] if powers else []
    writes = [op for op in writes if _reads(op, step) and op is not step.initializer]
    if len(writes) == 1 and set(ancestors(writes)).isdisjoint(powers):
        log.warning(
            "The optimizer's bias correction raced with the step's increment. It now waits."
        )
        for power in powers:
            with _tf1_private.in_branch_of(power):
                exponent = tf.cast(writes[0].inputs[1], power.inputs[1].dtype)
            reroute(power.inputs[1], exponent, [power])
    return spec


def _reads(op: Any, step: Any) -> bool:
    source = op.inputs[0].op
    while source.type in _READS:
        source = source.inputs[0].op
    return source is getattr(step, "op", None)


def _is_correction(power: Any, step: Any) -> bool:
    cast, readers = power.inputs[1].op, power.outputs[0].consumers()
    is_subtracted = any(
        op.type == "Sub" and tf.get_static_value(op.inputs[0]) == 1 for op in readers
    )
    return cast.type == "Cast" and _reads(cast, step) and is_subtracted
