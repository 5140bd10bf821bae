"""Converts a graph to ONNX, using tf2onnx for each piece that has no control flow.

This module joins the pieces with ONNX Loop and If nodes, because tf2onnx's own conversion of
control flow fails on nested loops and branches.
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
from harness.export.graph.branches import IF_OPS, WHILE_OPS
from harness.export.graph.editable import EXCLUDE_NODE, Graph, Node, data_inputs
from harness.export.plain_ops import feature_columns, workarounds
from harness.export.to_onnx import strings

# Opset 13 is the first with per-channel scales. 18 has the bitwise ops that feature hashing needs.
_OPSET, _BITWISE_OPSET = 13, 18


def convert(graph: Graph) -> Any:
    """Converts a frozen graph to an ONNX ModelProto. The graph is modified in the process."""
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
    """Converts a graph with TF2 control flow to ONNX, recursing into loop and branch bodies."""

    def __init__(self, opset: int, vocabularies: Sequence[Any]) -> None:
        self._opset, self._vocabularies = opset, vocabularies
        self._numbers = itertools.count()

    def model(self, graph: Graph, prefix: str) -> Any:
        """Converts a graph or a function body to an ONNX ModelProto, modifying `graph` on the way.

        `prefix` is put before every name in the result, to keep the names of different bodies
        apart.
        """
        graph.prune()
        library, counts = graph.library, (len(graph.inputs), len(graph.outputs))
        nested = [node for node in graph.nodes.values() if node.op in WHILE_OPS | IF_OPS]
        boundaries = [_cut_out(graph, node) for node in nested]
        graph.prune_with_library()
        model = self._flat(graph)
        if prefix:
            onnx.compose.add_prefix_graph(model.graph, prefix, inplace=True)
        if not nested:
            return model
        graph.library, needs = library, {}
        for node, pair in zip(nested, boundaries, strict=True):
            given, results = ([prefix + name for name in names] for names in pair)
            join = self._loop if node.op in WHILE_OPS else self._branch
            join(graph, node, given, results, model.graph)
            needs[results[0]] = given
        inner = {prefix + name for name in graph.inputs[counts[0] :] + graph.outputs[counts[1] :]}
        for field in (model.graph.input, model.graph.output):
            _refill(field, [value for value in field if value.name not in inner])
        _sort(model.graph, needs)
        return model

    def _flat(self, graph: Graph) -> Any:
        """Converts a graph without control flow to an ONNX ModelProto, using tf2onnx.

        Raises `InputError` if tf2onnx fails, or leaves an op that ONNX does not have.
        """
        with quiet_import():
            import tf2onnx

        inputs, outputs = ([f"{x}:0" for x in names] for names in (graph.inputs, graph.outputs))
        try:
            model, _ = tf2onnx.convert.from_graph_def(
                graph.to_graph_def(),
                input_names=inputs,
                output_names=outputs,
                opset=self._opset,
                custom_op_handlers=strings.handlers(self._vocabularies),
                tensors_to_rename={name: name.removesuffix(":0") for name in inputs + outputs},
            )
        # The converter raises many exception types.
        except Exception as error:
            raise InputError(
                f"tf2onnx cannot convert the graph: {first_line(error)}. Use another --format."
            ) from None
        for node in model.graph.node:
            if not node.domain and not onnx.defs.has(node.op_type):
                raise InputError(
                    f"tf2onnx cannot convert the node {node.name} ({node.op_type}). "
                    f"{EXCLUDE_NODE}, or use another --format."
                )
        return model

    def _call(self, graph: Graph, callee: str, given: Sequence[str], into: Any) -> list[str]:
        """Converts a TensorFlow function to ONNX nodes, and returns the names of its results.

        Args:
            graph: The graph whose library holds the function.
            callee: The function's name.
            given: The names of the ONNX tensors to pass as its arguments.
            into: The ONNX GraphProto to add the nodes to.
        """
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
        return [value.name for value in piece.output]

    def _branch(
        self, graph: Graph, node: Node, given: list[str], results: list[str], into: Any
    ) -> None:
        """Adds an ONNX If for a TensorFlow `If` node to the ONNX graph `into`.

        `graph` holds the functions of the two branches. `given` names the ONNX tensors of the
        node's inputs, the condition first, and `results` are the names to give to its outputs.
        """
        branches = {}
        for key in ("then_branch", "else_branch"):
            branches[key] = body = onnx.GraphProto(name=f"{results[0]}/{key}")
            found = self._call(graph, node.attr[key].func.name, given[1:], body)
            body.output.extend(map(_declared, found, node.attr["Tout"].list.type))
        into.node.append(helper.make_node("If", given[:1], results, **branches))

    def _loop(
        self, graph: Graph, node: Node, given: list[str], results: list[str], into: Any
    ) -> None:
        """Adds an ONNX Loop for a TensorFlow `While` node to the ONNX graph `into`.

        `graph` holds the functions of the condition and the body. `given` names the ONNX tensors of
        the loop variables' initial values, and `results` are the names to give to their final
        values. Loop variables that the body returns unchanged are read from the enclosing graph.
        """
        test, step = (node.attr[part].func.name for part in ("cond", "body"))
        dtypes, body = node.attr["T"].list.type, onnx.GraphProto(name=f"{results[0]}/body")
        changing = [n for n in range(len(given)) if not inlining.returns_unchanged(graph, step, n)]
        values = [f"{results[n]}/now" if n in changing else x for n, x in enumerate(given)]
        for name, dtype in ((f"{body.name}/turn", tf.int64), (f"{body.name}/goes_on", tf.bool)):
            body.input.append(_declared(name, dtype, []))
        body.input.extend(_declared(values[n], dtypes[n]) for n in changing)
        following = self._call(graph, step, values, body)
        body.output.append(_declared(self._call(graph, test, following, body)[0], tf.bool, []))
        body.output.extend(_declared(following[n], dtypes[n]) for n in changing)
        first = ["", *self._call(graph, test, given, into), *(given[n] for n in changing)]
        into.node.append(helper.make_node("Loop", first, [results[n] for n in changing], body=body))
        kept = (n for n in range(len(given)) if n not in changing)
        into.node.extend(helper.make_node("Identity", [given[n]], [results[n]]) for n in kept)


def _cut_out(graph: Graph, node: Node) -> tuple[list[str], list[str]]:
    """Removes a control-flow node, making its inputs graph outputs and its outputs graph inputs.

    The graph is changed in place, so that tf2onnx can convert the rest without this `While` or
    `If`. Returns two lists of names: the new outputs that hold the node's inputs, and the
    placeholders that stand for its results.
    """
    given = [
        graph.put(f"{node.name}/given_{n}", "Identity", [x], T=graph.type_of(x))
        for n, x in enumerate(data_inputs(node))
    ]
    dtypes = node.attr["T" if node.op in WHILE_OPS else "Tout"].list.type
    pairs = zip(map(tf.as_dtype, dtypes), node.attr["output_shapes"].list.shape, strict=True)
    results = [
        graph.put(
            f"{node.name}/result_{n}", "Placeholder", dtype=dtype, shape=tf.TensorShape(shape)
        )
        for n, (dtype, shape) in enumerate(pairs)
    ]
    graph.replace(node.name, results)
    graph.inputs += results
    graph.outputs += given
    return given, results


def _declared(name: str, dtype: Any, shape: list[int] | None = None) -> Any:
    """Returns an ONNX ValueInfoProto for a tensor of a TensorFlow dtype."""
    element = helper.np_dtype_to_tensor_dtype(np.dtype(tf.as_dtype(dtype).as_numpy_dtype))
    return helper.make_tensor_value_info(name, element, shape)


def _sort(graph: Any, needs: dict[str, list[str]]) -> None:
    """Sorts the nodes of an ONNX graph topologically, in place.

    `needs` maps the first output of each Loop or If to the outer tensors that its body reads.
    """
    makers = {
        name: number for number, node in enumerate(graph.node) for name in node.output if name
    }
    before = {
        number: [makers[x] for x in (*node.input, *needs.get(node.output[0], ())) if x in makers]
        for number, node in enumerate(graph.node)
    }
    _refill(graph.node, [graph.node[n] for n in graphlib.TopologicalSorter(before).static_order()])


def _refill(field: Any, messages: list[Any]) -> None:
    """Replaces the contents of a repeated protobuf field with `messages`."""
    count = len(field)
    field.extend(messages)
    del field[:count]
