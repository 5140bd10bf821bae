"""Watches the updates made with `session.run`: a script's own, an Estimator's or Keras's."""

import sys
import threading
import time
import weakref
from typing import Any, Callable, Dict, List, Optional, Set

import numpy as np

from . import graphs, races, tracing
from .batches import as_array
from .draws import SCOPE, Draws
from .hooking import internal, wrap
from .variables import Store, Variable, is_compared
from .watcher import Watcher

Feeds = Dict[Any, Any]
Run = Callable[[List[Any], Feeds], List[Any]]


class _SessionStore(Store):
    """The variables of one session, with the ops that this module adds to read and write them."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.variables: Dict[Any, Variable] = {}
        self.checked_plans: Set[int] = set()
        self._uninitialized: Dict[Any, Any] = {}

    def find_new(self, graph: Any, used: Set[Any], trained: Set[Any]) -> List[Variable]:
        """Returns the graph's variables that have been initialized since the last call.

        Args:
            graph: The session's graph.
            used: The ops of the coming update. Other local variables are left out, such as the
                count of epochs that a queue's thread keeps.
            trained: The ops of the trained variables, which need not be in any collection.
        """
        found = dict.fromkeys(trained, True)
        found.update(_collected(graph, "variables"))
        found.update(x for x in _collected(graph, "local_variables").items() if x[0] in used)
        known = {*self.variables, *self._uninitialized, *_collected(graph, "metric_variables")}
        was_final = graph.finalized
        graph._unsafe_unfinalize()
        with graph.as_default(), graph.control_dependencies(None), graph.name_scope(SCOPE + "/"):
            for op in graphs.in_order(set(found) - known):
                if is_compared(op.name, op.get_attr("dtype"), op in trained):
                    with graph.colocate_with(op, ignore_existing=True), graph.device(None):
                        self._uninitialized[op] = _with_ops(op, found[op])
        graph._finalized = was_final
        waiting = graphs.in_order(self._uninitialized)
        ready = self._run([self._uninitialized[op].handle["is_ready"] for op in waiting], {})
        new = {op: self._uninitialized.pop(op) for op, is_ready in zip(waiting, ready) if is_ready}
        self.variables.update(new)
        return list(new.values())

    def read(self, variables: List[Variable]) -> List[Any]:
        return self._run([x.handle["read"] for x in variables], {})

    def write(self, variables: List[Variable], values: List[Any]) -> None:
        slots = [x.handle["value"] for x in variables]
        feeds = {x: np.asarray(y, x.dtype.as_numpy_dtype) for x, y in zip(slots, values)}
        self._run([x.handle["write"] for x in variables], feeds)


def _collected(graph: Any, collection: str) -> Dict[Any, bool]:
    """Returns the op of each variable in a collection, with whether that is trainable."""
    # A variable of `tf.distribute` holds one plain variable for each device.
    plain = [y for x in graph.get_collection(collection) for y in getattr(x, "values", [x])]
    ops = ((getattr(x, "op", None), bool(getattr(x, "trainable", False))) for x in plain)
    return {op: x for op, x in ops if op is not None and op.type in graphs.VARIABLES}


def _with_ops(op: Any, is_trainable: bool) -> Variable:
    tf: Any = sys.modules["tensorflow"]
    raw, own, dtype = tf.raw_ops, op.outputs[0], op.get_attr("dtype")
    value = raw.Placeholder(dtype=dtype)
    if op.type == "VarHandleOp":
        ops = {
            "is_ready": raw.VarIsInitializedOp(resource=own),
            "read": raw.ReadVariableOp(resource=own, dtype=dtype),
            "write": raw.AssignVariableOp(resource=own, value=value),
        }
    else:
        write = raw.Assign(ref=own, value=value).op
        ops = {"is_ready": raw.IsVariableInitialized(ref=own), "read": own, "write": write}
    size = tf.TensorShape(op.get_attr("shape")).num_elements() or 0
    return Variable(op.name, size, is_trainable, {**ops, "value": value})


class Sessions:
    """Patches sessions, so that each run that is an update is reported to the `Watcher`."""

    def __init__(self, watcher: Watcher, draws: Draws, release: List[int]) -> None:
        self._watcher, self._draws, self._lock = watcher, draws, threading.RLock()
        self._gradients: Any = weakref.WeakKeyDictionary()
        self._plans: Any = weakref.WeakKeyDictionary()
        self._stores: Any = weakref.WeakKeyDictionary()
        self._feeds_by_reference = release >= [2, 1]
        session = internal("client.session").BaseSession
        self._do_run = session._do_run
        wrap(session, "_do_run", self._intercept)
        # Callables go straight to C++, so they are rebuilt on the method that is watched.
        wrap(session, "make_callable", _plain_callable)
        wrap(session, "_make_callable_from_options", self._keras_callable)

    def note_gradients(self, loss: Any, sources: List[Any], gradients: List[Any]) -> None:
        """Remembers a call of `tf.gradients` in a session's graph."""
        results = {getattr(x, "values", x).op for x in gradients}
        variables = {graphs.variable_of(x) for x in sources} - {None}
        if variables:
            loss = sys.modules["tensorflow"].convert_to_tensor(loss)
            found = graphs.Gradient(loss, results, variables)
            self._gradients.setdefault(loss.graph, []).append(found)

    def _intercept(
        self,
        original: Any,
        session: Any,
        handle: Any,
        targets: Any,
        fetches: Any,
        fed: Any,
        *rest: Any,
    ) -> Any:
        feeds = {x.deref() if self._feeds_by_reference else x: y for x, y in fed.items()}
        if handle is not None or not self._plan(session, [*targets, *fetches], feeds):
            return original(session, handle, targets, fetches, fed, *rest)
        return self._watched(session, [*targets, *fetches], feeds, *rest)[len(targets) :]

    def _keras_callable(self, original: Any, session: Any, options: Any) -> Any:
        find = session.graph.as_graph_element
        fed, fetches, targets = (
            list(map(find, x)) for x in (options.feed, options.fetch, options.target)
        )
        joined = {find(x.to_tensor): find(x.from_tensor) for x in options.tensor_connection}
        if not self._plan(session, fetches + targets, dict.fromkeys([*fed, *joined])):
            return original(session, options)

        def call(*values: Any, **_: Any) -> Any:
            feeds = dict(zip(fed, values))
            feeds.update(zip(joined, self._run(session, list(joined.values()), feeds)))
            asked = fetches + [getattr(x, "op", x) for x in targets]
            return self._watched(session, asked, feeds)[: len(fetches)]

        return call

    def _plan(self, session: Any, asked: List[Any], feeds: Feeds) -> Optional[graphs.Plan]:
        if not self._watcher.is_watching:
            return None
        graph, ops = session.graph, [getattr(x, "op", x) for x in asked if x not in feeds]
        plans, key = self._plans.setdefault(graph, {}), (frozenset(ops), frozenset(feeds))
        if key not in plans:
            gradients = self._gradients.get(graph, [])
            plans[key] = graphs.plan(ops, feeds, gradients, self._draws.replaced(graph))
        found: Optional[graphs.Plan] = plans[key]
        return found

    def _run(self, session: Any, asked: List[Any], feeds: Feeds, *options: Any) -> List[Any]:
        """Runs ops and tensors unwatched. Returns each tensor's value, and None for each op."""
        targets = [x for x in asked if not hasattr(x, "op")]
        # TensorFlow refuses to fetch a tensor that is fed.
        fetches = list(dict.fromkeys(x for x in asked if hasattr(x, "op") and x not in feeds))
        values = dict(feeds)
        if targets or fetches:
            fed = {self._feed_key(x): as_array(y) for x, y in feeds.items()}
            found = self._do_run(session, None, targets, fetches, fed, *(options or (None, None)))
            values.update(zip(fetches, found))
        return [values.get(x) for x in asked]

    def _feed_key(self, tensor: Any) -> Any:
        if not self._feeds_by_reference:
            return tensor
        return tensor.ref() if hasattr(tensor, "ref") else tensor.experimental_ref()

    def _watched(self, session: Any, asked: List[Any], feeds: Feeds, *options: Any) -> List[Any]:
        """Runs an update with the shared weights, batch and random values, and notes its result."""
        watcher, plan = self._watcher, self._plan(session, asked, feeds)
        assert plan is not None
        # The store must not keep a session alive, since closing it frees the model's memory.
        weak = weakref.ref(session)

        def run(asked: List[Any], feeds: Feeds) -> List[Any]:
            return self._run(weak(), asked, feeds)

        with self._lock:
            # An input that has ended raises here, before the update counts.
            batch = run(plan.sources, feeds)
            store = self._stores.setdefault(session, _SessionStore(run))
            trained = self._trained(session.graph, plan)
            new = store.find_new(session.graph, plan.ops, trained)
            for op in trained & set(store.variables):
                store.variables[op].has_gradient = True
            watcher.variables.adopt(store, new, is_complete=True)
            self._note_races(session.graph, plan, store)
            variables = list(store.variables.values())
            watcher.begin_update(store, variables)
            feeds = self._shared_feeds(session.graph, plan, run, feeds, batch)
            if watcher.update == watcher.settings.traced_update:
                tracing.trace(watcher.notes, plan, run, feeds, store, store.variables)
            early = races.losses_to_fetch_first(plan, feeds)
            late = [x for x in plan.losses if x not in early]
            losses = dict(zip(early, run(early, feeds)))
            began = time.perf_counter()
            results = self._run(session, asked + late, feeds, *options)
            seconds = time.perf_counter() - began
            losses.update(zip(late, results[len(asked) :]))
            watcher.end_update(store, variables, [losses[x] for x in plan.losses], seconds)
            return results[: len(asked)]

    def _note_races(self, graph: Any, plan: graphs.Plan, store: _SessionStore) -> None:
        if id(plan.ops) in store.checked_plans:
            return
        store.checked_plans.add(id(plan.ops))
        notes = self._watcher.notes
        if races.needed_gating(graph, plan):
            notes.add_once("remarks", races.GRADIENT_REMARK)
        for op in set(races.written_in_any_order(plan)) & set(store.variables):
            notes.data["variables"][store.variables[op].index]["is_raced"] = True

    def _trained(self, graph: Any, plan: graphs.Plan) -> Set[Any]:
        """Returns the ops of the variables that the script trains."""
        kernels = (op for op in plan.ops if graphs.is_write(op) and "Apply" in op.type)
        applied = {graphs.variable_of(op.inputs[0]) for op in kernels} - {None}
        return applied.union(*(x.variables for x in self._gradients.get(graph, [])))

    def _shared_feeds(
        self, graph: Any, plan: graphs.Plan, run: Run, own: Feeds, batch: List[Any]
    ) -> Feeds:
        """Returns the feeds that give an update the same inputs in every run."""
        notes, feeds = self._watcher.notes, {**own, **self._draws.feeds(graph)}

        def share(source: str, tensors: List[Any], values: List[Any]) -> None:
            names = [x.name for x in tensors]
            feeds.update(zip(tensors, self._watcher.batches.exchange(source, names, values)))

        # A fed scalar is a setting, such as the rate, and must stay the script's own.
        fed = [x for x in own if np.ndim(own[x])]
        fed.sort(key=lambda x: (x.op._id, x.value_index))
        # Fed gradients must stay its own too, or a fault in computing them would be replaced.
        if plan.has_backward_pass:
            share("feeds", fed, [own[x] for x in fed])
        elif fed and graph not in self._gradients:
            notes.add_once("unshared", "the fed gradients")
        share("iterators", plan.sources, batch)
        share("draws", plan.draws, run(plan.draws, feeds))
        # Parts of the update run more than once, but the script's Python code must not.
        feeds.update(zip(plan.python_results, run(plan.python_results, feeds)))
        for op in plan.unshared:
            notes.add_once("unshared", f"the {op.type} op {op.name}")
        if self._watcher.settings.is_reference:
            reads = races.racing_step_reads(graph, plan)
            steps = run(list(map(races.before_branches, reads)), feeds)
            for (tensor, added), step in zip(reads.items(), steps):
                feeds[tensor] = np.asarray(step + added, tensor.dtype.as_numpy_dtype)
                notes.add_once("remarks", races.STEP_REMARK)
        return feeds


def _plain_callable(
    original: Any, session: Any, fetches: Any, feed_list: Any = None, accept_options: bool = False
) -> Any:
    def call(*values: Any, **options: Any) -> Any:
        return session.run(fetches, dict(zip(feed_list or (), values)), **options)

    return call
