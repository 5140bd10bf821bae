"""Runs a program, and notes the losses of its first updates. It also runs on Python 3.7.

probe.py theirs|ours|nudged DIRECTORY stop|finish SCRIPT|-mMODULE [ARGS]

`theirs` saves the variables before the first update, and each update's batch. `ours` starts from
those, and feeds those. So does `nudged`, but with every weight changed in its last bit. Random ops
give the same values in all three, dropout included.
"""

from __future__ import annotations

import importlib
import json
import os
import random
import sys
from typing import Any

import numpy as np
import stand_ins  # type: ignore[import-not-found]
import tensorflow as tf

UPDATES, _SEED = 6, [1, 2]
_SOURCES = ("IteratorGetNext", "QueueDequeue", "Unstage", "RecordInput")
_STATELESS_OPS = {
    "random_uniform": "StatelessRandomUniform",
    "random_standard_normal": "StatelessRandomNormal",
    "truncated_normal": "StatelessTruncatedNormal",
}


def _inside(name: str) -> Any:
    return importlib.import_module(f"tensorflow.python.{name}")


def fix_random_ops() -> None:
    """Replaces TensorFlow's random ops with stateless ones that have a fixed seed.

    Those inside an input pipeline stay random, since its batches are replayed.
    """
    ops = _inside("ops.gen_random_ops")

    def replace(name: str, fixed: Any) -> None:
        original = getattr(ops, name)

        def random_op(*arguments: Any, **options: Any) -> Any:
            is_input = tf.get_default_graph().building_function
            return (original if is_input else fixed)(*arguments, **options)

        setattr(ops, name, random_op)

    def stateless(kind: str) -> Any:
        make = getattr(tf.raw_ops, kind)
        return lambda shape, dtype, **_: make(shape=shape, dtype=dtype, seed=_SEED)

    def integers(shape: Any, minval: Any, maxval: Any, **_: Any) -> Any:
        bounds = {"minval": minval, "maxval": maxval}
        return tf.raw_ops.StatelessRandomUniformInt(shape=shape, seed=_SEED, **bounds)

    def categories(logits: Any, count: Any, output_dtype: Any = None, **_: Any) -> Any:
        return tf.random.stateless_categorical(logits, count, _SEED, output_dtype or tf.int64)

    for name, kind in _STATELESS_OPS.items():
        replace(name, stateless(kind))
    replace("random_uniform_int", integers)
    replace("multinomial", categories)
    replace("random_shuffle", lambda value, **_: tf.identity(value))
    random.seed(0)
    np.random.seed(0)


def _reads_step(op: Any) -> bool:
    """Returns whether an op's input is the global step, read with no control dependency."""
    source = op.inputs[0].op
    while source.type in ("Identity", "ReadVariableOp"):
        source = source.inputs[0].op
    return (
        source.name == "global_step"
        and not op.control_inputs
        and not op.inputs[0].op.control_inputs
    )


class Probe:
    """Patches `Session.run` to record the losses of the first updates.

    An update is a run that computes a gradient and changes a weight.

    Args:
        side: "theirs" to record the variables and batches, or "ours" or "nudged" to replay them.
        directory: Where those and the losses are kept.
        stops: Whether to exit after the last update that is compared.
    """

    def __init__(self, side: str, directory: str, stops: bool) -> None:
        self._side, self._directory, self._stops = side, directory, stops
        self._is_replay = side != "theirs"
        self._differentiated: list[tuple[Any, set[Any]]] = []
        self._losses: list[list[float]] = []
        self._plans: dict[Any, Any] = {}
        gradients, session = _inside("ops.gradients_util"), _inside("client.session").BaseSession
        helper, self._run = gradients._GradientsHelper, session.run

        def noting(ys: Any, *arguments: Any, **options: Any) -> Any:
            found = helper(ys, *arguments, **options)
            loss = tf.convert_to_tensor(tf.nest.flatten(ys)[0])
            if loss.op._control_flow_context is None:
                self._differentiated.append((loss, {x.op for x in found if x is not None}))
            return found

        def callable_of(own: Any, options: Any) -> Any:
            wanted = [list(options.fetch), list(options.target)]
            return lambda *values, **_: own.run(wanted, dict(zip(options.feed, values)))[0]  # noqa: B905

        gradients._GradientsHelper = noting
        session.run = lambda *arguments, **options: self.run(*arguments, **options)
        session._make_callable_from_options = callable_of

    def run(
        self, session: Any, fetches: Any, feed_dict: Any = None, *rest: Any, **options: Any
    ) -> Any:
        """Stands in for `Session.run`, and watches the call if it may be a compared update."""
        if len(self._losses) >= UPDATES or not self._differentiated:
            return self._run(session, fetches, feed_dict, *rest, **options)
        with session.graph.as_default():
            return self._watched(session, fetches, feed_dict, *rest, **options)

    def _watched(
        self, session: Any, fetches: Any, feed_dict: Any, *rest: Any, **options: Any
    ) -> Any:
        graph, feeds = session.graph, {}
        for key, value in (feed_dict or {}).items():
            parts = _inside("client.session")._FetchMapper.for_fetch(key).unique_fetches()
            values = [value] if len(parts) == 1 else _flat(value, len(parts))
            feeds.update({graph.as_graph_element(x).name: y for x, y in zip(parts, values)})  # noqa: B905
        losses, sources, steps = self._plan(graph, fetches, feeds)
        if not losses:
            return self._run(session, fetches, feed_dict, *rest, **options)
        if not self._losses:
            self._align_variables(session)
        # The program's own input still runs, so it must work, and end where it did.
        given = [graph.get_tensor_by_name(name) for name in feeds]
        typed = [np.asarray(feeds[x.name], x.dtype.as_numpy_dtype) for x in given]
        names = [*map(str, range(len(sources))), *feeds]
        batch = self._align_batch(dict(zip(names, self._run(session, sources, feeds) + typed)))  # noqa: B905
        feeds = dict(zip(sources + given, batch))  # noqa: B905
        # A schedule may read the step before or after its increment. Here it is always before.
        feeds.update(zip(steps, self._run(session, steps) if steps else ()))  # noqa: B905
        self._losses.append([float(np.sum(x)) for x in self._run(session, losses, feeds)])
        with open(self._path(f"{self._side}.json"), "w") as file:
            json.dump(self._losses, file)
        result = self._run(session, fetches, feeds, *rest, **options)
        if self._stops and len(self._losses) == UPDATES:
            os._exit(0)
        return result

    def _plan(self, graph: Any, fetches: Any, feeds: Any) -> Any:
        """Returns the losses, input tensors and reads of the global step that a run involves."""
        asked = _inside("client.session")._FetchMapper.for_fetch(fetches).unique_fetches()
        key = (graph, frozenset(x.name for x in asked), frozenset(feeds))
        if key not in self._plans:
            ops = stand_ins.ancestors((getattr(x, "op", x) for x in asked), feeds)
            changes = any("Apply" in op.type or "Assign" in op.type for op in ops)
            losses = [
                loss for loss, gradients in self._differentiated if changes and gradients & ops
            ]
            inputs = sorted((op for op in ops if op.type.startswith(_SOURCES)), key=lambda x: x._id)
            casts = (op for op in ops if op.type == "Cast" and op._control_flow_context is None)
            steps = [op.outputs[0] for op in casts if _reads_step(op)]
            self._plans[key] = losses, [x for op in inputs for x in op.outputs], steps
        return self._plans[key]

    def _align_variables(self, session: Any) -> None:
        """Saves the variables if this run records, or else loads the saved values into them."""
        graph = session.graph
        variables = {x.op.name: x for x in graph.get_collection("variables")}
        path, weights = self._path("variables.npz"), graph.get_collection("trainable_variables")
        was_final = graph.finalized
        graph._unsafe_unfinalize()
        with graph.as_default(), tf.device(None):
            if not self._is_replay:
                ready = self._run(
                    session, {k: tf.is_variable_initialized(x) for k, x in variables.items()}
                )
                np.savez(path, **self._run(session, {k: variables[k] for k in ready if ready[k]}))
            else:
                saved = dict(np.load(path))
                lost = [x.op.name for x in weights if x.op.name not in saved]
                if lost:
                    raise ValueError(f"the run on TensorFlow 1.15 has no variables {lost[:5]}")
                for name in (x.op.name for x in weights if self._side == "nudged"):
                    away = np.random.RandomState(0).choice([-9, 9], saved[name].shape)
                    saved[name] = np.nextafter(
                        saved[name], (saved[name] * (1 + away)).astype(saved[name].dtype)
                    )
                slots = {k: tf.placeholder(saved[k].dtype) for k in variables if k in saved}
                assignments = [tf.assign(variables[k], x).op for k, x in slots.items()]
                self._run(session, assignments, {x: saved[k] for k, x in slots.items()})
        graph._finalized = was_final

    def _align_batch(self, own: dict[str, Any]) -> list[Any]:
        """Saves this update's batch if this run records, or else returns the saved batch."""
        path = self._path(f"batch-{len(self._losses)}.npz")
        if not self._is_replay:
            np.savez(path, **{name: _savable(x) for name, x in own.items()})
            return list(own.values())
        with np.load(path) as saved:
            # Keras's own placeholders, such as the learning phase, have other names today.
            is_own = {name for name in own if name not in saved and not name.isdigit()}
            # A sparse placeholder is made of other ops today, which shifts the names after it.
            fed = {name for name in own if not name.isdigit()}
            if any(saved[name].ndim != np.ndim(own[name]) for name in fed - is_own):
                is_own = fed
            return [own[name] if name in is_own else _restored(saved[name]) for name in own]

    def _path(self, name: str) -> str:
        return os.path.join(self._directory, name)


def _flat(value: Any, count: int) -> list[Any]:
    """Splits the value for a structure of tensors, such as a cell's state, into `count` arrays."""
    parts = list(value)
    while len(parts) < count:
        parts = [x for part in parts for x in part]
    return parts


def _savable(value: Any) -> Any:
    """Returns a value as an array that needs no pickle. Strings become hexadecimal text."""
    array = np.asarray(value)
    if array.dtype.kind not in "OSU":
        return array
    return np.array([tf.compat.as_bytes(x).hex() for x in array.flat], str).reshape(array.shape)


def _restored(array: Any) -> Any:
    if array.dtype.kind != "U":
        return array
    return np.array([bytes.fromhex(x) for x in array.flat], object).reshape(array.shape)


def main() -> None:
    side, directory, ending = sys.argv[1:4]
    stand_ins.install(is_original=side != "ours")
    fix_random_ops()
    Probe(side, directory, ending == "stop")
    stand_ins.run_program(sys.argv[4:])


if __name__ == "__main__":
    main()
