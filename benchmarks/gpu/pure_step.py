"""Turns a placed and clustered training graph into a function from state to state."""

import graphlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from harness.compat import optimization_barrier, tf
from tools.null_gpu.step_graph import cluster_of, producer


class PureStep:
    """A GPU training step as a pure function from the variables and a batch to new variables.

    It follows the true branch of every condition. Its result `applied` says whether all the
    conditions were in fact true.

    Args:
        graph: The step's `GraphDef`, after placement and XLA clustering.
        fetched: The names of the tensors to return besides the variables, by result name.
    """

    def __init__(self, graph: Any, fetched: Mapping[str, str]) -> None:
        self._graph, self._nodes = graph, {node.name: node for node in graph.node}
        self._aliases: dict[str, str | None] = {}
        self._conditions: set[str] = set()
        writes = [node for node in self._follow_true_branches() if node.op == "AssignVariableOp"]
        self.updated = {producer(self._source(x.input[0])): x.input[1] for x in writes}
        assert len(self.updated) == len(writes), "a variable is assigned twice"
        self.results = [*fetched, "applied"]
        self._outputs = [*self.updated.values(), *fetched.values(), *sorted(self._conditions)]
        self._ops, leaves = self._behind(self._outputs)
        read = {producer(x) for x in leaves if self._nodes[producer(x)].op == "VarHandleOp"}
        self.variables = [*self.updated, *sorted(read - set(self.updated))]
        self._from_host = sorted(x for x in leaves if producer(x) not in read)

    def host_values(self, batch: Mapping[str, Any], config: Any) -> dict[str, Any]:
        """Returns the tensors that the host computes for the GPU from this batch, by name."""
        with tf.Graph().as_default(), tf.Session(config=config) as session:
            bare = tf.GraphDef(library=self._graph.library, versions=self._graph.versions)
            for node in self._graph.node:
                if node.op not in ("_Retval", "_Arg"):
                    inputs = [name for name in node.input if not name.startswith("^")]
                    bare.node.add(name=node.name, op=node.op, input=inputs, attr=_public(node))
            tf.import_graph_def(bare, name="")
            return dict(session.run({name: name for name in self._from_host}, batch))

    def lower(self, values: Mapping[str, Any]) -> tuple[str, list[str]]:
        """Returns the step as StableHLO text, and its inputs' names, updated variables first.

        `values` holds a value for each variable and for each tensor from the host.
        """
        # XLA must know the sizes and shapes that come from the host.
        arrays = (x for x in self._from_host if self._nodes[producer(x)].op != "Shape")
        inputs = [*self.variables, *(x for x in arrays if np.ndim(values[x]))]

        def step(*arguments: Any) -> list[Any]:
            known = {x: tf.constant(values[x]) for x in self._from_host if x not in inputs}
            known |= {_tensor(name): x for name, x in zip(inputs, arguments, strict=True)}
            outputs = self._build(known)
            count = len(outputs) - len(self._conditions)
            # XLA would leave a constant out of the module's results.
            results = [*outputs[len(self.updated) : count], tf.reduce_all(outputs[count:])]
            return [*outputs[: len(self.updated)], *map(_barrier, results)]

        specs = [tf.TensorSpec(np.shape(values[x]), np.asarray(values[x]).dtype) for x in inputs]
        with tf.Graph().as_default(), tf.compat.v2.init_scope(), _eagerly():
            function = tf.function(step, jit_compile=True, autograph=False)
            lowered = function.experimental_get_compiler_ir(*specs)
            return lowered(stage="stablehlo", platform_name="GPU"), inputs

    def _build(self, known: dict[str, Any]) -> list[Any]:
        graph, crossing = tf.get_default_graph(), {}
        tf.import_graph_def(tf.GraphDef(library=self._graph.library))

        def value(name: str, reader: Any = None) -> Any:
            name = self._source(name)
            x, own = known[name], cluster_of(self._nodes[producer(name)])
            if not (reader and own and own != cluster_of(reader) and x.dtype.is_floating):
                return x
            if name not in crossing:
                crossing[name] = _barrier(x)
            return crossing[name]

        for node in self._ops:
            inputs = [value(name, node) for name in node.input if not name.startswith("^")]
            if node.op == "ReadVariableOp":
                outputs = inputs
            else:
                outputs = graph.create_op(node.op, inputs, None, attrs=_public(node)).outputs
            known |= {f"{node.name}:{number}": x for number, x in enumerate(outputs)}
        return list(map(value, self._outputs))

    def _source(self, name: str) -> str:
        source = self._aliases.get(_tensor(name), _tensor(name))
        assert source is not None
        return source

    def _follow_true_branches(self) -> list[Any]:
        """Returns the nodes that run if every condition is true, in topological order.

        It notes the outputs of each Switch, Merge and Identity as aliases, or as None if dead.
        """
        sources = {node.name: map(producer, node.input) for node in self._graph.node}
        alive: dict[str, Any] = {}

        def is_alive(name: str) -> bool:
            is_dead = not name.startswith("^") and self._aliases.get(_tensor(name), name) is None
            return producer(name) in alive and not is_dead

        for node in (self._nodes[x] for x in graphlib.TopologicalSorter(sources).static_order()):
            data = [name for name in node.input if not name.startswith("^")]
            if node.op == "Merge":
                data = list(filter(is_alive, data))
            if not (data if node.op == "Merge" else all(map(is_alive, node.input))):
                continue
            alive[node.name] = node
            if node.op == "Switch":
                self._aliases |= {f"{node.name}:0": None, f"{node.name}:1": self._source(data[0])}
                self._conditions.add(self._source(data[1]))
            elif node.op in ("Merge", "Identity"):
                self._aliases[f"{node.name}:0"] = self._source(data[0])
        self._order = list(alive)
        return list(alive.values())

    def _behind(self, outputs: Iterable[str]) -> tuple[list[Any], set[str]]:
        """Returns the GPU ops that compute these tensors, in order, and those ops' inputs."""
        pending, needed, leaves = list(outputs), set(), set()
        while pending:
            node = self._nodes[producer(name := self._source(pending.pop()))]
            if node.op in ("VarHandleOp", "IteratorGetNext") or "CPU" in node.device:
                leaves.add(name)
            elif node.name not in needed:
                needed.add(node.name)
                pending += [name for name in node.input if not name.startswith("^")]
        return [self._nodes[name] for name in self._order if name in needed], leaves


def _tensor(name: str) -> str:
    return name if ":" in name else f"{name}:0"


def _public(node: Any) -> dict[str, Any]:
    return {name: value for name, value in node.attr.items() if not name.startswith("_")}


def _barrier(x: Any) -> Any:
    return optimization_barrier(x)[0]


def _eagerly() -> Any:
    from tensorflow.python.eager import context

    return context.eager_mode()
