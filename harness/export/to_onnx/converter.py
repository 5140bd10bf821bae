"""Converts each flat piece of a graph with tf2onnx, and joins the pieces with Loop and If nodes.

tf2onnx has its own code for those two, which breaks on nested ones.
"""

import graphlib
import itertools
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from harness.compat import function_body, quiet_import, tf
from harness.errors import InputError, first_line
from harness.export import plain_ops
from harness.export.graph import functional, inlining, splicing
from harness.export.graph.editable import Graph, Node, data_inputs
from harness.export.plain_ops import feature_columns, workarounds
from harness.export.to_onnx import strings

# The first with a scale for each channel, and the first with the bitwise ops that crosses need.
_OPSET, _BITWISE_OPSET = 13, 18
_LOOPS, _BRANCHES = ("While", "StatelessWhile"), ("If", "StatelessIf")


def convert(graph: Graph) -> Any:
    """Returns a ModelProto. It changes the graph."""
    logging.getLogger("tf2onnx").setLevel(logging.CRITICAL)
    vocabularies = strings.mark_lookups(graph)
    strings.take_fingerprints(graph)
    builders: dict[str, splicing.Builder] = {
        **plain_ops.FUSED_CELLS,
        **feature_columns.BUILDERS,
        "OneHot": workarounds.one_hot,
    }
    splicing.expand(graph, builders)
    graph.prune()
    is_bitwise = any(node.op.startswith("Bitwise") for node in graph.nodes.values())
    converter = _Converter(_BITWISE_OPSET if is_bitwise else _OPSET, vocabularies)
    return converter.model(functional.rebuilt(graph), "")


class _Converter:
    def __init__(self, opset: int, vocabularies: Sequence[Any]) -> None:
        self._opset, self._vocabularies = opset, vocabularies
        self._numbers = itertools.count()

    def model(self, graph: Graph, prefix: str) -> Any:
        """`prefix` begins each of its names, which must differ from those of other pieces."""
        graph.prune()
        library, counts = graph.library, (len(graph.inputs), len(graph.outputs))
        nested = [node for node in graph.nodes.values() if node.op in _LOOPS + _BRANCHES]
        ends = [_cut_out(graph, node) for node in nested]
        graph.prune()
        graph.prune_library()
        model = self._flat(graph)
        if prefix:
            onnx.compose.add_prefix_graph(model.graph, prefix, inplace=True)
        if not nested:
            return model
        graph.library, needs = library, {}
        for node, sides in zip(nested, ends, strict=True):
            given, results = ([prefix + name for name in side] for side in sides)
            join = self._loop if node.op in _LOOPS else self._branch
            join(graph, node, given, results, model.graph)
            needs[results[0]] = given
        inner = {prefix + name for name in graph.inputs[counts[0] :] + graph.outputs[counts[1] :]}
        for side in (model.graph.input, model.graph.output):
            _refill(side, [end for end in side if end.name not in inner])
        _sort(model.graph, needs)
        return model

    def _flat(self, graph: Graph) -> Any:
        with quiet_import():
            import tf2onnx

        inputs, outputs = ([f"{x}:0" for x in side] for side in (graph.inputs, graph.outputs))
        try:
            model, _ = tf2onnx.convert.from_graph_def(
                graph.to_graph_def(),
                input_names=inputs,
                output_names=outputs,
                opset=self._opset,
                custom_op_handlers=strings.handlers(self._vocabularies),
                tensors_to_rename={name: name.removesuffix(":0") for name in inputs + outputs},
            )
        except Exception as error:  # The converter raises many kinds.
            raise InputError(
                f"tf2onnx cannot convert the graph: {first_line(error)}. Use another --format."
            ) from None
        for node in model.graph.node:
            if not node.domain and not onnx.defs.has(node.op_type):
                raise InputError(
                    f"tf2onnx cannot convert the node {node.name} ({node.op_type}). Cut it off "
                    "with --input_node_names or --output_node_names, or use another --format."
                )
        return model

    def _call(self, graph: Graph, callee: str, given: Sequence[str], into: Any) -> list[str]:
        """Adds a function's nodes to an ONNX graph, and returns the names of its results."""
        function = inlining.function_of(graph, callee)
        graph_def, results = function_body(function, graph.library)
        graph_def.library.CopyFrom(graph.library)
        body = Graph(graph_def, [argument.name for argument in function.signature.input_arg], [])
        for result in (x.removesuffix(":0") for x in results):
            name = body.unused_name(f"result_{len(body.outputs)}")
            body.outputs.append(body.put(name, "Identity", [result], T=body.type_of(result)))
        prefix = f"part_{next(self._numbers)}/"
        arguments = dict(zip((prefix + name for name in body.inputs), given, strict=True))
        piece = self.model(body, prefix).graph
        into.node.extend(
            helper.make_node("Identity", [arguments[x.name]], [x.name]) for x in piece.input
        )
        into.node.extend(piece.node)
        into.initializer.extend(piece.initializer)
        return [end.name for end in piece.output]

    def _branch(
        self, graph: Graph, node: Node, given: list[str], results: list[str], into: Any
    ) -> None:
        sides = {}
        for side in ("then_branch", "else_branch"):
            sides[side] = body = onnx.GraphProto(name=f"{results[0]}/{side}")
            found = self._call(graph, node.attr[side].func.name, given[1:], body)
            body.output.extend(map(_declared, found, node.attr["Tout"].list.type))
        into.node.append(helper.make_node("If", given[:1], results, **sides))

    def _loop(
        self, graph: Graph, node: Node, given: list[str], results: list[str], into: Any
    ) -> None:
        """What the body only hands on, it reads from outside."""
        test, step = (node.attr[part].func.name for part in ("cond", "body"))
        kinds, body = node.attr["T"].list.type, onnx.GraphProto(name=f"{results[0]}/body")
        changing = [n for n in range(len(given)) if not inlining.hands_on(graph, step, n)]
        values = [f"{results[n]}/now" if n in changing else x for n, x in enumerate(given)]
        for name, kind in ((f"{body.name}/turn", tf.int64), (f"{body.name}/goes_on", tf.bool)):
            body.input.append(_declared(name, kind, []))
        body.input.extend(_declared(values[n], kinds[n]) for n in changing)
        following = self._call(graph, step, values, body)
        body.output.append(_declared(self._call(graph, test, following, body)[0], tf.bool, []))
        body.output.extend(_declared(following[n], kinds[n]) for n in changing)
        first = ["", *self._call(graph, test, given, into), *(given[n] for n in changing)]
        into.node.append(helper.make_node("Loop", first, [results[n] for n in changing], body=body))
        kept = (n for n in range(len(given)) if n not in changing)
        into.node.extend(helper.make_node("Identity", [given[n]], [results[n]]) for n in kept)


def _cut_out(graph: Graph, node: Node) -> tuple[list[str], list[str]]:
    """A node's inputs become outputs of the graph, and its outputs inputs. Returns both."""
    given = [
        graph.put(f"{node.name}/given_{n}", "Identity", [x], T=graph.type_of(x))
        for n, x in enumerate(data_inputs(node))
    ]
    kinds = node.attr["T" if node.op in _LOOPS else "Tout"].list.type
    pairs = zip(map(tf.as_dtype, kinds), node.attr["output_shapes"].list.shape, strict=True)
    results = [
        graph.put(f"{node.name}/result_{n}", "Placeholder", dtype=kind, shape=tf.TensorShape(shape))
        for n, (kind, shape) in enumerate(pairs)
    ]
    graph.replace(node.name, results)
    graph.inputs += results
    graph.outputs += given
    return given, results


def _declared(name: str, kind: Any, shape: list[int] | None = None) -> Any:
    element = helper.np_dtype_to_tensor_dtype(np.dtype(tf.as_dtype(kind).as_numpy_dtype))
    return helper.make_tensor_value_info(name, element, shape)


def _sort(graph: Any, needs: dict[str, list[str]]) -> None:
    """`needs` has what a loop or a branch reads from inside, by the first of its outputs."""
    makers = {
        name: number for number, node in enumerate(graph.node) for name in node.output if name
    }
    before = {
        number: [makers[x] for x in (*node.input, *needs.get(node.output[0], ())) if x in makers]
        for number, node in enumerate(graph.node)
    }
    _refill(graph.node, [graph.node[n] for n in graphlib.TopologicalSorter(before).static_order()])


def _refill(field: Any, messages: list[Any]) -> None:
    count = len(field)
    field.extend(messages)
    del field[:count]
