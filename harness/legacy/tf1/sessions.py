"""Lets harness step in when a script runs a session or trains an Estimator.

Each function applies the `Patch` that it is given, so that each caller declares its own reason. The
constants here are the targets that those patches must have. This module can be imported before
TensorFlow.
"""

import threading
import weakref
from collections.abc import Callable
from typing import Any, Protocol

from harness.patching import Patch

_SESSION = "tensorflow.python.client.session.BaseSession"
ESTIMATOR = "tensorflow_estimator.python.estimator.estimator.Estimator"

CALL_MODEL_FN = f"{ESTIMATOR}._call_model_fn"
EXTEND_GRAPH = f"{_SESSION}._extend_graph"
RUN = f"{_SESSION}._do_run"
# Keras runs its graphs through callables.
RUN_OR_MAKE_CALLABLE = (RUN, f"{_SESSION}._make_callable_from_options")


class GraphCopy(Protocol):
    """An edited copy of a session's graph, with a node for each name in the original."""

    graph: Any

    def catch_up(self) -> None:
        """Copies the ops that the original has gained since the last call."""


def change_training_specs(patch: Patch, change: Callable[[Any, list[Any], Any], Any]) -> None:
    """Makes every Estimator train the `EstimatorSpec` that `change` returns.

    Args:
        patch: A patch of `CALL_MODEL_FN`.
        change: Gets the Estimator, its input tensors, and the spec that its `model_fn` returned.
    """
    from harness.compat import estimator, tf

    def call(original: Any, self: Any, features: Any, labels: Any, mode: str, config: Any) -> Any:
        # The model_fn may take things out of `features`.
        inputs = tf.nest.flatten([features, labels])
        spec = original(self, features, labels, mode, config)
        return change(self, inputs, spec) if mode == estimator.ModeKeys.TRAIN else spec

    patch.wrap(call)


def before_running(patch: Patch, visit: Callable[[Any, Any, list[Any]], None]) -> None:
    """Calls `visit` before a session runs a set of fetches for the first time.

    Args:
        patch: A patch of `RUN_OR_MAKE_CALLABLE`.
        visit: Gets the session, its `ConfigProto` and the fetched ops.
    """
    key = f"_visited_by_{id(visit)}"

    def announce(session: Any, fetched: list[Any]) -> None:
        ops = [getattr(x, "op", x) for x in fetched]
        if (names := frozenset(op.name for op in ops)) not in vars(session).setdefault(key, set()):
            vars(session)[key].add(names)
            visit(session, session._config, ops)

    def do_run(run: Any, session: Any, handle: Any, targets: Any, fetches: Any, *rest: Any) -> Any:
        announce(session, [*targets, *fetches])
        return run(session, handle, targets, fetches, *rest)

    def make_callable(make: Any, session: Any, options: Any) -> Any:
        names = [*options.target, *options.fetch]
        announce(session, list(map(session.graph.as_graph_element, names)))
        return make(session, options)

    patch.wrap(do_run, make_callable)


def on_empty_feeds(patch: Patch, extend: Callable[[Any, list[Any]], tuple[Any, list[Any]]]) -> None:
    """Lets `extend` add to each `session.run` that feeds an array with no elements.

    Args:
        patch: A patch of `RUN`.
        extend: Gets the feeds and the fetched ops, and returns more feeds and more ops to run.
    """

    def do_run(
        run: Any, session: Any, handle: Any, targets: Any, fetches: Any, fed: Any, *rest: Any
    ) -> Any:
        # A partial run has declared its feeds in advance.
        if handle is not None or all(value.size for value in fed.values()):
            return run(session, handle, targets, fetches, fed, *rest)
        feeds = {reference.deref(): value for reference, value in fed.items()}
        values, ops = extend(feeds, [*targets, *(tensor.op for tensor in fetches)])
        fed = {**fed, **{tensor.ref(): value for tensor, value in values.items()}}
        # TensorFlow refuses to fetch a tensor that is fed.
        computed = [tensor for tensor in fetches if tensor not in values]
        if targets or ops or computed:
            results = run(session, handle, [*targets, *ops], computed, fed, *rest)
            values.update(zip(computed, results, strict=True))
        return [values[tensor] for tensor in fetches]

    patch.wrap(do_run)


def before_extending(patch: Patch, change: Callable[[Any, Callable[[Any], bool]], None]) -> None:
    """Calls `change` whenever a session is about to load ops that no session has loaded yet.

    Call this after `run_copies`, so that a copy of the graph has the changes too.

    Args:
        patch: A patch of `EXTEND_GRAPH`.
        change: Gets the graph, and a function that returns whether an op is one of the new ones.
    """
    # For each graph: its version, and the id of its latest op, when a session last loaded it.
    lock, loaded = threading.Lock(), weakref.WeakKeyDictionary[Any, tuple[int, int]]()

    def extend_graph(extend: Any, session: Any) -> None:
        graph = session.graph
        with lock:
            version, latest = loaded.get(graph, (0, 0))
            if version != graph.version:
                change(graph, lambda op: op._id > latest)
                loaded[graph] = graph.version, graph.get_operations()[-1]._id
        extend(session)

    patch.wrap(extend_graph)


def run_copies(patch: Patch, choose: Callable[[Any], GraphCopy | None]) -> None:
    """Lets each session run an edited copy of its graph, which the script neither sees nor saves.

    A session finds its feeds and fetches by name, so the original's tensors serve for both graphs.

    Args:
        patch: A patch of `EXTEND_GRAPH`.
        choose: Gets a session before its first run. Returns the copy, or None to use no copy.
    """
    lock = threading.Lock()

    def extend_graph(extend: Any, session: Any) -> None:
        if vars(session).get("_copied_version") != session.graph.version:
            with lock:
                version = session.graph.version
                if "_copy" not in vars(session):
                    session._copy = choose(session)
                    if session._copy:
                        _move(session, session._copy.graph)
                if session._copy:
                    session._copy.catch_up()
                    extend(session)
                session._copied_version = version
        # Another thread may be halfway through editing the copy.
        if not session._copy:
            extend(session)

    patch.wrap(extend_graph)


def _move(session: Any, graph: Any) -> None:
    """Makes a session run another graph, by swapping its C++ session for a new one."""
    from harness.compat import tf

    with tf.Session(session._target, graph, session._config) as other:
        session._session, other._session = other._session, session._session
