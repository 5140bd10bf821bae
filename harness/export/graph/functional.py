"""Converts TF1 control flow to TF2's `While` and `If` ops, for export to ONNX and TFLite."""

import collections
import contextlib
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any

from harness.compat import Tensor, tf
from harness.export.graph import flow, tensor_arrays
from harness.export.graph.editable import Graph, Node, data_inputs, explained, node_of, port_of
from harness.export.graph.tensor_arrays import ShapeChanged

# For each node of the old graph that has been rebuilt, its new output tensors.
Built = MutableMapping[str, Sequence[Any]]


def rebuilt(graph: Graph) -> Graph:
    """Returns an equivalent graph with TF2 control flow, and TensorArrays as dense tensors.

    It has the same inputs and outputs. A graph with nothing to convert is returned itself.
    """
    if not flow.has_flow(graph) and not any(
        x.op in tensor_arrays.OPS for x in graph.nodes.values()
    ):
        return graph
    builder = _Builder(graph)
    with explained(
        "the graph's loops cannot be converted for ONNX or TFLite",
        "Use --format=graphdef or saved_model.",
    ):
        while True:
            with contextlib.suppress(ShapeChanged):
                graph_def = builder.build()
                break
    return Graph(graph_def, graph.inputs, graph.outputs)


class _Builder:
    """Rebuilds a graph node by node, with `tf.while_loop` and `tf.cond` for its control flow."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._scopes = graph, flow.scopes(graph)
        self._arrays = tensor_arrays.DenseArrays(graph)
        # The shape invariant of each loop variable, by the name of its Merge.
        self._invariants: dict[str, Any] = {}
        self._constants: dict[tuple[Any, str], Tensor] = {}
        # The Exits of each loop, the Merges of each `cond`, and the Merges of each loop.
        self._groups = collections.defaultdict(list)
        for node in graph.nodes.values():
            if node.op in ("Exit", "Merge"):
                self._groups[self._group(node)].append(node)

    def build(self) -> Any:
        """Rebuilds the graph with TF2 control flow, and returns it as a GraphDef.

        Raises `ShapeChanged` if a shape that it assumed for a loop variable or a TensorArray was
        wrong. The builder remembers the corrected shape, so the caller should call this again until
        it returns.
        """
        self._constants.clear()
        with tf.Graph().as_default() as new:
            specs = self._graph.specs.items()
            built: Built = {name: [tf.placeholder(*form, name)] for name, form in specs}
            with tf.name_scope(self._graph.unused_name("rebuilt")):
                results = self._values(self._graph.outputs, built)
            for name, result in zip(self._graph.outputs, results, strict=True):
                tf.identity(result, f"{name}/")
        return new.as_graph_def()

    def _group(self, node: Node) -> tuple[Any, ...]:
        """Returns a key that groups an Exit or Merge node with the others of its loop or `cond`.

        Each group is rebuilt together, by one `tf.while_loop` or `tf.cond`. A loop has two keys:
        one for its Exits, and one for the Merges of its loop variables.
        """
        outside = self._scopes[node.name]
        if flow.is_loop_merge(self._graph, node):
            return "variables", outside[-1].name
        level = flow.scope_of(self._graph, self._scopes, node.input[0])[len(outside)]
        # Two `cond`s on the same condition are told apart by their name scopes.
        return node.op, level.name, node.op == "Merge" and node.name.rpartition("/")[0]

    def _values(self, tensors: Sequence[str], built: Built) -> list[Any]:
        pending = list(map(node_of, tensors))
        while pending:
            node = self._graph.nodes[pending[-1]]
            if node.name in built or node.name in self._graph.values:
                pending.pop()
                continue
            needed = map(node_of, self._needs(node))
            if missing := [x for x in needed if x not in built and x not in self._graph.values]:
                pending += missing
            else:
                self._add(node, built)
        return [self._value(tensor, built) for tensor in tensors]

    def _value(self, tensor: str, built: Built) -> Any:
        """Returns the tensor of the new graph that stands for the name `tensor` in the old graph.

        `built` holds the new outputs of each node that has been rebuilt, by its old name. Constants
        are not taken from there, but created inside the loop body or branch that reads them, where
        the ONNX and TFLite converters expect them.
        """
        if (name := self._graph.origin(tensor)) not in self._graph.values:
            return built[node_of(tensor)][port_of(tensor)]
        if (key := (tf.get_default_graph(), name)) not in self._constants:
            self._constants[key] = tf.constant(self._graph.values[name], self._graph.type_of(name))
        return self._constants[key]

    def _needs(self, node: Node) -> list[str]:
        """Returns the names of the old graph's tensors that must be rebuilt before this node.

        For an Exit or a Merge, these are the tensors that its whole loop or `cond` reads from
        outside.
        """
        if node.op not in ("Exit", "Merge"):
            return data_inputs(node)[: 1 if node.op == "Switch" else None]
        key, depth = self._group(node), len(self._scopes[node.name])
        pending = [x for member in self._groups[key] for x in data_inputs(member)]
        if node.op == "Exit":
            pending += [merge.name for merge in self._groups["variables", key[1]]]
        needed, seen = [key[1]] if node.op == "Merge" else [], set()
        while pending:
            if (source := self._graph.producer(tensor := pending.pop())).name not in seen:
                seen.add(source.name)
                is_inside = len(self._scopes[source.name]) > depth
                pending += data_inputs(source) if is_inside else []
                needed += [] if is_inside else [tensor]
        return needed

    def _add(self, node: Node, built: Built) -> None:
        if node.op in ("Exit", "Merge"):
            (self._loop if node.op == "Exit" else self._branch)(node, built)
            return
        inputs = [self._value(tensor, built) for tensor in self._needs(node)]
        if node.op in flow.OPS or node.op == "Identity":
            built[node.name] = inputs * 2
        elif node.op == "EnsureShape":  # TFLite has no such op.
            built[node.name] = [tf.identity(inputs[0])]
            built[node.name][0].set_shape(tf.TensorShape(node.attr["shape"].shape))
        elif node.op in tensor_arrays.OPS:
            built[node.name] = self._arrays.apply(node, inputs)
        else:
            new = tf.get_default_graph()
            op = new.create_op(node.op, inputs, name=node.name.lstrip("_"), attrs=dict(node.attr))
            for port, result in enumerate(op.outputs):
                if result.shape.rank is None:
                    result.set_shape(_of_rank(self._graph.saved_shape(f"{node.name}:{port}").rank))
            built[node.name] = op.outputs

    def _branch(self, node: Node, built: Built) -> None:
        key, depth = self._group(node), len(self._scopes[node.name])
        merges = self._groups[key]

        def branch(port: int) -> Callable[[], list[Tensor]]:
            wanted = [
                tensor
                for merge in merges
                for tensor in data_inputs(merge)
                if flow.scope_of(self._graph, self._scopes, tensor)[depth].branch == port
            ]
            return lambda: self._values(wanted, collections.ChainMap({}, built))

        results = tf.cond(self._value(key[1], built), branch(1), branch(0), strict=True)
        built.update({merge.name: [x] for merge, x in zip(merges, results, strict=True)})

    def _loop(self, node: Node, built: Built) -> None:
        graph, key = self._graph, self._group(node)
        merges = self._groups["variables", key[1]]
        first = [self._value(merge.input[0], built) for merge in merges]
        shapes = [self._invariants.get(x.name, y.shape) for x, y in zip(merges, first, strict=True)]

        def inside(tensors: list[str], values: Sequence[Tensor]) -> list[Tensor]:
            given: Built = {x.name: [y] for x, y in zip(merges, values, strict=True)}
            return self._values(tensors, collections.ChainMap(given, built))

        def body(*values: Tensor) -> list[Tensor]:
            results, is_stable = inside([merge.input[1] for merge in merges], values), True
            for merge, shape, result in zip(merges, shapes, results, strict=True):
                result.set_shape(_of_rank(shape.rank if result.shape.rank is None else None))
                self._invariants[merge.name] = common = shape.most_specific_compatible_shape(
                    result.shape
                )
                is_stable = is_stable and repr(common) == repr(shape)
            if not is_stable:
                raise ShapeChanged
            return results

        test = graph.producer(node.input[0]).input[1]
        results = tf.while_loop(
            lambda *now: inside([test], now)[0], body, first, shapes, return_same_structure=True
        )
        last = dict(zip((merge.name for merge in merges), results, strict=True))
        for exit_node in self._groups[key]:
            built[exit_node.name] = [last[node_of(graph.origin(exit_node.input[0]))]]


def _of_rank(rank: int | None) -> Any:
    return tf.TensorShape(None if rank is None else [None] * rank)
