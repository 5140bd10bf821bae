"""Works out what one `session.run` does: whether it is an update, and what its inputs are."""

import re
from typing import Any, Collection, Iterable, List, NamedTuple, Optional, Set

VARIABLES = ("Variable", "VariableV2", "VarHandleOp")
_WRITE = re.compile(r"(Resource)?(Sparse)?Apply|Assign|(Resource)?(Scatter|StridedSliceAssign)")
_SOURCE = re.compile(
    r"(MultiDevice)?IteratorGetNext(Sync|FromShard)?$|OptionalGetValue|QueueDequeue|"
    r"(Ordered)?(Map)?Unstage|RecordInput|ReaderRead"
)
_RANDOM = re.compile(r"Random(?!.*(Queue|Dataset))|Sampler|Multinomial|TruncatedNormal|Distorted")
# Any of these may apply gradients inside its function.
_CALLS = ("If", "While", "StatefulPartitionedCall")
_ALIASES = ("Identity", "ReadVariableOp", "RefIdentity", "Enter", "RefEnter", "Switch", "RefSwitch")


class Gradient(NamedTuple):
    """A call of `tf.gradients`: its loss, the ops of its results, and its variables' ops."""

    loss: Any
    results: Set[Any]
    variables: Set[Any]


class Plan(NamedTuple):
    """What an update consists of.

    Attributes:
        ops: All the ops that it runs.
        losses: The tensors whose gradients it computes.
        sources: The tensors that it takes from iterators and queues.
        draws: The outputs of its random ops that have no stateless twin.
        unshared: The sources and random ops that cannot be fed, such as those inside a loop.
        writes: The ops that change a variable.
        after_training: The writes that apply gradients, and the ops that depend on them.
        python_results: The outputs of its other `tf.py_func`s, which may keep state or draw.
        has_backward_pass: Whether it computes its gradients, and is not fed them.
    """

    ops: Set[Any]
    losses: List[Any]
    sources: List[Any]
    draws: List[Any]
    unshared: List[Any]
    writes: List[Any]
    after_training: Set[Any]
    python_results: List[Any]
    has_backward_pass: bool


def is_write(op: Any) -> bool:
    """Returns whether an op changes a variable."""
    return bool(_WRITE.match(op.type)) and op.type != "ScatterNd"


def is_source(op: Any) -> bool:
    """Returns whether an op takes the next values from an iterator, a queue or Python code."""
    return bool(_SOURCE.match(op.type)) or (op.type == "PyFunc" and not op.inputs)


def variable_of(source: Any) -> Optional[Any]:
    """Returns the op of the variable that a variable object is, or that a tensor reads."""
    op = source.op
    while op.type in _ALIASES or op.type == "Cast":
        op = op.inputs[0].op
    return op if op.type in VARIABLES else None


def is_in_control_flow(op: Any) -> bool:
    """Returns whether an op lies in a TF1 loop or branch, where it can't be fed or fetched."""
    return op._control_flow_context is not None


def ancestors(ops: Iterable[Any], fed: Collection[Any] = ()) -> Set[Any]:
    """Returns the ops that running `ops` runs, if the tensors in `fed` are fed."""
    seen, waiting = set(), list(ops)
    while waiting:
        op = waiting.pop()
        if op not in seen:
            seen.add(op)
            waiting += [x.op for x in op.inputs if x not in fed] + list(op.control_inputs)
    return seen


def descendants(starts: Iterable[Any], among: Set[Any]) -> Set[Any]:
    """Returns `starts`, and the ops of `among` that depend on any of them."""
    users: Any = {}
    for op in among:
        for before in [x.op for x in op.inputs] + list(op.control_inputs):
            users.setdefault(before, []).append(op)
    seen, waiting = set(), list(starts)
    while waiting:
        op = waiting.pop()
        if op not in seen:
            seen.add(op)
            waiting += users.get(op, ())
    return seen


def in_order(ops: Iterable[Any]) -> List[Any]:
    """Returns ops in the order in which they were created."""
    return sorted(ops, key=lambda op: op._id)


def plan(
    asked: List[Any], fed: Collection[Any], gradients: List[Gradient], shared: Set[str]
) -> Optional[Plan]:
    """Returns the plan of a run if that is an update, and else None.

    An update changes a variable by its gradients, or runs an optimizer's kernel. Only the kernel
    shows it in a graph that was imported with its gradients. A run that returns the gradients is
    an update too, since the script may apply them in any way.

    Args:
        asked: The ops that the run fetches.
        fed: The tensors that it feeds.
        gradients: The graph's calls of `tf.gradients`.
        shared: The names of the random ops that already give shared values.
    """
    ops = ancestors(asked, fed)
    writes = [op for op in ops if is_write(op)]
    results = ops & set().union(*(x.results for x in gradients))
    after_gradients = descendants(results, ops)
    training = [op for op in writes if op in after_gradients or "Apply" in op.type]
    training += [op for op in after_gradients if op.type in _CALLS]
    returned = [op for op in asked if op in results or (op in after_gradients and _is_array(op))]
    if not training and not returned:
        return None
    losses = [x.loss for x in gradients if not x.results.isdisjoint(ops)]
    after_writes = descendants(writes, ops)
    sources = list(filter(is_source, in_order(ops)))
    draws = [
        op
        for op in in_order(ops)
        if _RANDOM.search(op.type) and op.op_def.is_stateful and op.name not in shared
    ]
    # What only fills a staging area is not this update's input. It is replayed as it comes out.
    read = {x for op in sources for x in op.outputs}.union(fed)
    used = ancestors(writes + training + returned, read)
    sources, draws = ([op for op in found if _is_used(op, used)] for found in (sources, draws))
    unshared = [op for op in sources + draws if is_in_control_flow(op) or op in after_writes]
    calls = [op for op in in_order(used - after_writes) if op.type == "PyFunc" and op.inputs]
    calls = [op for op in calls if not is_in_control_flow(op)]
    batch, drawn, called = (
        [x for op in found if op not in unshared for x in _values(op, ops) if x not in fed]
        for found in (sources, draws, calls)
    )
    losses = [x for x in losses if not is_in_control_flow(x.op)]
    # A loss that the update does not compute may need other feeds.
    losses = [x for x in losses if not _has_placeholder(ancestors([x.op], fed) - ops)]
    has_backward_pass = bool(results) or any("_grad/" in op.name for op in ops)
    after_training = descendants(training, ops)
    return Plan(
        ops, losses, batch, drawn, unshared, writes, after_training, called, has_backward_pass
    )


def _is_array(op: Any) -> bool:
    """Returns whether an op gives real numbers, and more than one, such as a norm, for a log."""
    return any(x.dtype.is_floating and x.shape.ndims != 0 for x in op.outputs)


def _is_used(op: Any, used: Set[Any]) -> bool:
    return any(user in used for x in op.outputs for user in x.consumers())


def _has_placeholder(ops: Set[Any]) -> bool:
    return any(op.type == "Placeholder" or is_source(op) for op in ops)


def _values(op: Any, among: Set[Any]) -> List[Any]:
    """Returns an op's outputs, with each sparse or ragged one as the tensors that it unpacks to."""
    found = []
    for tensor in op.outputs:
        if tensor.dtype.name == "variant":
            users = in_order(set(tensor.consumers()) & among)
            found += [x for user in users for x in _values(user, among)]
        else:
            found.append(tensor)
    return found
