"""Patches sessions and Estimators to call back into harness when an old script runs or trains.

Each function takes a callback and a `Patch`, the declaration of a monkey patch, so that each caller
states its own reason. The constants here name the methods that those patches must target. This
module can be imported before TensorFlow.

A script may go on building its graph while other threads, such as queue runners, run it. So the
callbacks that read the whole graph are called with the graph reserved for their thread.
"""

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
    """The interface of an edited copy of a graph, which a session runs instead of the original.

    The copy is the `tf.Graph` in `graph`. It has a node for each name in the original, so the same
    feeds and fetches work.
    """

    graph: Any

    def catch_up(self) -> None:
        """Adds to `graph` the ops that the original graph has gained since the last call."""


def change_training_specs(patch: Patch, change: Callable[[Any, list[Any], Any], Any]) -> None:
    """Patches Estimator, so that in TRAIN mode it uses the `EstimatorSpec` that `change` returns.

    Args:
        patch: The caller's `Patch`, which this function applies. Its target is `CALL_MODEL_FN`.
        change: Gets the Estimator, a flat list of its features and labels, and the spec that its
            `model_fn` returned.
    """
    from harness.compat import estimator, tf

    def call(original: Any, self: Any, features: Any, labels: Any, mode: str, config: Any) -> Any:
        # The model_fn may take things out of `features`.
        inputs = tf.nest.flatten([features, labels])
        spec = original(self, features, labels, mode, config)
        return change(self, inputs, spec) if mode == estimator.ModeKeys.TRAIN else spec

    patch.wrap(call)


def before_running(patch: Patch, visit: Callable[[Any, Any, list[Any]], None]) -> None:
    """Patches sessions, so that each calls `visit` before it first runs a given set of fetches.

    Args:
        patch: The caller's `Patch`, which this function applies. Its targets are
            `RUN_OR_MAKE_CALLABLE`.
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
    """Patches `session.run`, so that `extend` can add to each run that feeds an empty array.

    Args:
        patch: The caller's `Patch`, which this function applies. Its target is `RUN`.
        extend: Gets the feeds and the fetched ops, and returns more feeds and more ops to run. By
            feeding an op's output, it can bypass a kernel that fails on an empty batch.
    """
    from harness.compat import reserved

    def do_run(
        run: Any, session: Any, handle: Any, targets: Any, fetches: Any, fed: Any, *rest: Any
    ) -> Any:
        # A partial run has declared its feeds in advance.
        if handle is not None or all(value.size for value in fed.values()):
            return run(session, handle, targets, fetches, fed, *rest)
        feeds = {reference.deref(): value for reference, value in fed.items()}
        with reserved(session.graph):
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
    """Patches sessions to call `change` just before they load ops that no session has loaded yet.

    That is the last moment at which those ops can be edited. If `run_copies` is used too, call it
    first, so that the copies of the graph get the edits.

    Args:
        patch: The caller's `Patch`, which this function applies. Its target is `EXTEND_GRAPH`.
        change: Gets the graph, to edit in place, and a function that returns whether an op is new.
    """
    # For each graph: its version, and the id of its latest op, when a session last loaded it.
    loaded = weakref.WeakKeyDictionary[Any, tuple[int, int]]()

    def edit(session: Any) -> None:
        graph = session.graph
        version, latest = loaded.get(graph, (0, 0))
        if version != graph.version:
            change(graph, lambda op: op._id > latest)
            loaded[graph] = graph.version, graph.get_operations()[-1]._id

    _before_loading(patch, edit)


def run_copies(patch: Patch, choose: Callable[[Any], GraphCopy | None]) -> None:
    """Patches sessions to run an edited copy of the graph, which the script never sees or saves.

    A session finds its feeds and fetches by name, so the original's tensors serve for both graphs.

    Args:
        patch: The caller's `Patch`, which this function applies. Its target is `EXTEND_GRAPH`.
        choose: Gets a session before its first run. Returns the `GraphCopy` for it to run, or None
            to run the original.
    """

    def copy(session: Any) -> None:
        if "_copy" not in vars(session):
            session._copy = choose(session)
            if session._copy:
                _move(session, session._copy.graph)
        if session._copy:
            session._copy.catch_up()

    _before_loading(patch, copy)


def _before_loading(patch: Patch, prepare: Callable[[Any], None]) -> None:
    """Patches sessions to call `prepare(session)` before they load a graph that has grown."""
    from harness.compat import reserved

    key = f"_version_for_{id(prepare)}"

    def extend_graph(extend: Any, session: Any) -> None:
        # Every run comes here, and reserving the graph takes nearly as long as a small run.
        if vars(session).get(key) != (graph := session.graph).version:
            with reserved(graph):
                if vars(session).get(key) != graph.version:
                    prepare(session)
                    extend(session)
                    vars(session)[key] = graph.version

    patch.wrap(extend_graph)


def _move(session: Any, graph: Any) -> None:
    """Makes a session run another graph, by swapping its C++ session for a new one.

    `session.graph` stays the original. The old C++ session is closed, with any variables in it.
    """
    from harness.compat import tf

    with tf.Session(session._target, graph, session._config) as other:
        session._session, other._session = other._session, session._session
