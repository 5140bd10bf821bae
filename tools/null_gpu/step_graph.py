"""Reads the graphs that TensorFlow dumped while it prepared a step for a GPU."""

import collections
import functools
from pathlib import Path
from typing import Any

from tensorflow.core.framework import graph_pb2, types_pb2

from tools.null_gpu.first_step import MATMUL_OR_CONV, graph_directory

# The outputs of these ops depend on the shape of their input, and not on its values.
_SHAPE_OPS = {"Shape", "ShapeN", "Size", "Rank"}
_SOURCES_OF_VALUES = {"IteratorGetNext", "VarHandleOp", "VariableV2", "_Arg"}


def producer(name: str) -> str:
    """Returns the name of the node that produces an input such as `^name` or `name:1`."""
    return name.removeprefix("^").partition(":")[0]


def cluster_of(node: Any) -> bytes | None:
    """Returns the name of the XLA cluster that a node is in, or None if it is in none."""
    return node.attr["_XlaCluster"].s if "_XlaCluster" in node.attr else None


class StepGraph:
    """One rank's training step as TensorFlow placed and clustered it for a GPU.

    Args:
        directory: The directory in which `first_step` ran with `--dump`.
        rank: The rank whose step to read.
    """

    def __init__(self, directory: Path, rank: int = 0) -> None:
        self._directory = graph_directory(directory, rank)
        # After Grappler and placement, with each node's cluster named.
        self.graph = self._largest("mark_for_compilation")

    def matmul_types(self) -> set[str]:
        """Returns the data types of the step's matmuls and convolutions, such as `DT_HALF`."""
        return {types_pb2.DataType.Name(node.attr["T"].type) for node in self._matmuls}

    def matmuls_outside_xla(self) -> list[str]:
        """Returns the names of the matmuls and convolutions that are in no XLA cluster."""
        return [node.name for node in self._matmuls if not cluster_of(node)]

    def ops_on_cpu(self) -> set[str]:
        """Returns the types of the ops that are placed on the CPU."""
        return {node.op for node in self.graph.node if "CPU" in node.device}

    def clusters_behind(self, name: str) -> set[bytes]:
        """Returns the XLA clusters with a matmul or convolution that the named node waits for."""
        nodes = {node.name: node for node in self.graph.node}
        members = collections.defaultdict(list)
        for node in self.graph.node:
            members[cluster_of(node)].append(node.name)
        pending, seen, found = [name], set(), set()
        while pending:
            if (name := producer(pending.pop())) not in seen:
                seen.add(name)
                pending += nodes[name].input
                if (cluster := cluster_of(nodes[name])) and cluster not in found:
                    found.add(cluster)
                    pending += members[cluster]
        return found & set(map(cluster_of, self._matmuls))

    def values_in_cache_keys(self) -> set[str]:
        """Returns the batches and variables from which any compile-time constant is computed.

        XLA compiles a cluster again for each new value of such a constant.
        """
        graph = self._largest("encapsulate_subgraphs_after")
        nodes = {node.name: node for node in graph.node}
        functions = {function.signature.name: function for function in graph.library.function}
        clusters = [node for node in graph.node if "_XlaNumConstantArgs" in node.attr]
        assert clusters, "nothing is compiled"
        pending = [x for node in clusters for x in node.input[: node.attr["_XlaNumConstantArgs"].i]]
        seen, found = set(), set()
        while pending:
            if (name := pending.pop()) in seen or name.startswith("^"):
                continue
            seen.add(name)
            node = nodes[producer(name)]
            if node.op in _SOURCES_OF_VALUES:
                found.add(node.name)
            elif node.op in functions:
                output = int(name.partition(":")[2] or 0)
                pending += [node.input[n] for n in _arguments_behind(functions[node.op], output)]
            elif node.op not in _SHAPE_OPS:
                pending += node.input[: 1 if node.op == "Switch" else None]
        return found

    @functools.cached_property
    def _matmuls(self) -> list[Any]:
        return [node for node in self.graph.node if MATMUL_OR_CONV.search(node.op)]

    def _largest(self, stem: str) -> Any:
        """Returns the largest dumped graph whose file name starts with `stem`, which is the step.

        Each function that the step instantiates leaves a small graph under the same name.
        """
        paths = (path for path in self._directory.glob(f"{stem}*") if "annotated" not in path.name)
        graphs = (graph_pb2.GraphDef.FromString(path.read_bytes()) for path in paths)
        return max(graphs, key=lambda graph: len(graph.node))


def _arguments_behind(function: Any, output: int) -> set[int]:
    """Returns the indices of a function's arguments whose values reach the given output."""
    nodes = {node.name: node for node in function.node_def}
    pending, seen = [function.ret[function.signature.output_arg[output].name]], set()
    while pending:
        if not (name := pending.pop()).startswith("^") and (name := producer(name)) not in seen:
            seen.add(name)
            if name in nodes and nodes[name].op not in _SHAPE_OPS:
                pending += nodes[name].input
    return {n for n, argument in enumerate(function.signature.input_arg) if argument.name in seen}
