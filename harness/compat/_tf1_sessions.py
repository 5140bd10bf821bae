"""Lets us see a script's session before it runs, and have it run a rewritten copy of its graph.

The script neither sees nor stores that copy. A session finds its feeds and fetches by name, so the
tensors of the original serve for both.
"""

import threading
import weakref
from collections.abc import Callable
from typing import Any, Protocol

from tensorflow.python.client import session as sessions
from tensorflow.python.ops import script_ops

from harness.compat import tf


class GraphCopy(Protocol):
    """A graph that has a node for each name in a session's own."""

    graph: Any

    def catch_up(self) -> None:
        """Takes in the ops that the original has gained."""


def before_running(visit: Callable[[Any, Any, list[Any]], None]) -> None:
    """`visit` gets a session, its ConfigProto and the ops to fetch, before their first run."""
    base, key = sessions.BaseSession, f"_visited_by_{id(visit)}"
    run, make_callable = base._do_run, base._make_callable_from_options

    def announce(session: Any, ends: list[Any]) -> None:
        ops = [getattr(end, "op", end) for end in ends]
        if (names := frozenset(op.name for op in ops)) not in vars(session).setdefault(key, set()):
            vars(session)[key].add(names)
            visit(session, session._config, ops)

    def do_run(session: Any, handle: Any, targets: Any, fetches: Any, *rest: Any) -> Any:
        announce(session, [*targets, *fetches])
        return run(session, handle, targets, fetches, *rest)

    def make_callable_from_options(session: Any, options: Any) -> Any:  # As Keras does.
        names = [*options.target, *options.fetch]
        announce(session, list(map(session.graph.as_graph_element, names)))
        return make_callable(session, options)

    base._do_run, base._make_callable_from_options = do_run, make_callable_from_options


def on_empty_feeds(extend: Callable[[Any, list[Any]], tuple[Any, list[Any]]]) -> None:
    """Lets `extend` add to each `session.run` that feeds an array with no elements.

    It gets the feeds and the fetched ops, and returns more feeds and more ops to run.
    """
    run = sessions.BaseSession._do_run

    def do_run(session: Any, handle: Any, targets: Any, fetches: Any, fed: Any, *rest: Any) -> Any:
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

    sessions.BaseSession._do_run = do_run


def before_py_funcs(prepare: Callable[[], None]) -> None:
    """Calls `prepare` on whichever of the session's threads is about to run a `tf.py_func`."""
    call = script_ops.FuncRegistry.__call__

    def prepared_call(*arguments: Any) -> Any:
        prepare()
        return call(*arguments)

    script_ops.FuncRegistry.__call__ = prepared_call


def before_extending(change: Callable[[Any, Callable[[Any], bool]], None]) -> None:
    """Calls `change` with a graph whenever a session is about to take in ops that no session has.

    The second argument of `change` tells whether an op is one of those. Call this after
    `run_copies`, so that a copy has the changes too.
    """
    extend, lock = sessions.BaseSession._extend_graph, threading.Lock()
    versions = weakref.WeakKeyDictionary[Any, int]()

    def extend_graph(session: Any) -> None:
        graph = session.graph
        with lock:
            if (seen := versions.get(graph, 0)) != graph.version:
                change(graph, lambda op: op._id > seen)
                versions[graph] = graph.version
        extend(session)

    sessions.BaseSession._extend_graph = extend_graph


def run_copies(choose: Callable[[Any], GraphCopy | None]) -> None:
    """`choose` gets each session before its first run. With None, it keeps its own graph."""
    extend, lock = sessions.BaseSession._extend_graph, threading.Lock()

    def extend_graph(session: Any) -> None:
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
        # Another thread may be halfway through rewriting the copy.
        if not session._copy:
            extend(session)

    sessions.BaseSession._extend_graph = extend_graph


def _move(session: Any, graph: Any) -> None:
    with tf.Session(session._target, graph, session._config) as other:
        session._session, other._session = other._session, session._session
