"""Deals with the races in an update, which would make a script differ from itself.

A race is settled in one of the ways that old runs had, and as harness settles it if harness does.
"""

import collections
import inspect
import itertools
import sys
import weakref
from typing import Any, Dict, List

from . import graphs, pairing
from .hooking import internal, wrap

STEP_REMARK = (
    "The train op reads its step while it increments it. The reference was made to read it first, "
    "as harness does."
)
GRADIENT_REMARK = (
    "The script may change a weight while a gradient still reads it. Both sides were run with "
    "gate_gradients=True, which you can also pass to tf.gradients."
)
_SHAPE_OPS = ("Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike")
# The names of the results of each call of `tf.gradients` that was not gated, by graph.
_UNGATED: Any = weakref.WeakKeyDictionary()


def gate_gradients() -> None:
    """Makes each op compute all its gradients before any is applied, as `Optimizer.minimize` does.

    With a plain `tf.gradients`, as in stand-alone Keras, the update of a reference variable may
    change it while the layer below still reads it for its own gradient.
    """
    module = internal("ops.gradients_util", "ops.gradients_impl")
    signature = inspect.signature(module._GradientsHelper)

    def gated(original: Any, *arguments: Any, **options: Any) -> Any:
        call = signature.bind(*arguments, **options)
        sources = sys.modules["tensorflow"].nest.flatten(call.arguments["xs"])
        # The read of a resource variable is a copy, if the variable changes meanwhile.
        has_references = any(getattr(x.dtype, "_is_ref_dtype", False) for x in sources)
        if call.arguments.get("gate_gradients") or not has_references:
            return original(*arguments, **options)
        call.arguments["gate_gradients"] = True
        found = original(*call.args, **call.kwargs)
        results = [getattr(x, "values", x).op for x in found if x is not None]
        if results:
            _UNGATED.setdefault(results[0].graph, []).append([op.name for op in results])
        return found

    wrap(module, "_GradientsHelper", gated)


def losses_to_fetch_first(plan: graphs.Plan, feeds: Dict[Any, Any]) -> List[Any]:
    """Returns the losses that would race with the update, and so need a run of their own before it.

    Such a loss has a term, such as a regularizer, that reads a weight and that no gradient waits
    for. A loss that itself changes a variable cannot be run twice.
    """
    # Grappler may replace these ops by constants, and then nothing waits for their inputs.
    shapes = {x for op in plan.ops if op.type in _SHAPE_OPS for x in op.outputs}
    awaited = graphs.ancestors(plan.after_training.intersection(plan.writes), shapes.union(feeds))
    early = []
    for loss in plan.losses:
        ops = graphs.ancestors([loss.op], feeds)
        reads = (graphs.variable_of(x) for op in ops - awaited for x in op.inputs)
        if any(x is not None for x in reads) and not any(map(graphs.is_write, ops)):
            early.append(loss)
    return early


def needed_gating(graph: Any, plan: graphs.Plan) -> bool:
    """Returns whether the script applies some gradient without waiting for all the others.

    Clipping by the global norm, for one, makes it wait.
    """
    for names in _UNGATED.get(graph, ()):
        results = graphs.in_order(plan.ops.intersection(map(graph.get_operation_by_name, names)))
        if len(results) > 1:
            first, last = (graphs.descendants([x], plan.ops) for x in (results[0], results[-1]))
            if any(map(graphs.is_write, first - last)):
                return True
    return False


def written_in_any_order(plan: graphs.Plan) -> List[Any]:
    """Returns the ops of the variables that an update writes twice, in no fixed order.

    A batch norm that is shared by two towers, as in a GAN, does so to its moving statistics.
    """
    writes = collections.defaultdict(list)
    for op in plan.writes:
        writes[graphs.variable_of(op.inputs[0])].append(op)
    return [
        variable
        for variable, ops in writes.items()
        if any(_may_race(a, b) for a, b in itertools.combinations(graphs.in_order(ops), 2))
    ]


def _may_race(earlier: Any, later: Any) -> bool:
    def branches(op: Any) -> Dict[Any, int]:
        context, found = op._control_flow_context, {}
        while context is not None:
            if context.IsCondContext():
                found[context.pred.name] = context.branch
            context = context.outer_context
        return found

    taken = branches(earlier)
    if any(taken.get(condition, x) != x for condition, x in branches(later).items()):
        return False
    # An op that was built before `earlier` does not wait for it, which keeps this walk short.
    seen, waiting = {later}, [later]
    while waiting and earlier not in seen:
        op = waiting.pop()
        before = {x.op for x in op.inputs}.union(op.control_inputs) - seen
        seen |= before
        waiting += [x for x in before if x._id > earlier._id]
    return earlier not in seen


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
