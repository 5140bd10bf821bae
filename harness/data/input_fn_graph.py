"""Inspects the ops that a user's `input_fn` built: what they read, and whether in a fixed order."""

import hashlib
import os
import re
import warnings
from collections.abc import Callable
from typing import Any

from harness.compat import Session, tf
from harness.nn.dependencies import PYTHON_OPS

# Longer lists are taken for data, and not for the names of files.
MAX_FILES = 10_000
_PARALLEL = re.compile("Parallel|MapAndBatch|ParseExampleDataset")


class InputGraph:
    """Calls a user's `input_fn`, and records the ops and functions it adds to the default graph.

    The constructor makes the call, and stores its result in the attribute `returned`. The other
    attributes tell what the pipeline does, such as whether it calls Python, so that callers can
    decide how to split it among ranks and how to resume it.

    Args:
        build: A function without arguments that calls the `input_fn` and returns its result.
    """

    def __init__(self, build: Callable[[], Any]) -> None:
        graph = tf.get_default_graph()
        count = len(graph.get_operations())
        known = {x.signature.name for x in graph.as_graph_def().library.function}
        self.returned = build()
        ops, functions = graph.get_operations()[count:], graph.as_graph_def().library.function
        inner = [x for f in functions if f.signature.name not in known for x in f.node_def]
        nodes = [*(op.node_def for op in ops), *inner]
        self.ops, self.inner_nodes = ops, inner
        self._listings = [op.outputs[0] for op in ops if op.type == "MatchingFiles"]
        self._digests = sorted(map(digest_of, nodes))
        # `options` warns that it cannot see those set inside a function.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            options = getattr(self.returned, "options", lambda: None)()
        self._has_own_threads = bool(options and options.threading.private_threadpool_size)
        self.waives_order = getattr(options, "deterministic", None) is False
        # Whether two processes that read the same files get the same batches in the same order.
        self.is_repeatable = not self.waives_order and not any(map(_is_unrepeatable, nodes))
        self.has_generator = any(node.op == "GeneratorDataset" for node in nodes)
        self.calls_python = any(node.op in PYTHON_OPS for node in inner)
        has_state = any(x.op in PYTHON_OPS or "seed2" in x.attr for x in inner)
        self._uses_threads = not has_state and any(map(_PARALLEL.search, (x.op for x in nodes)))

    def on_own_threads(self, dataset: Any, threads: int) -> Any:
        """Returns `dataset` with its own thread pool, so that it need not wait for the step's ops.

        The pool has `threads` threads if the pipeline has parallel stages. It has one if there are
        none, or if the pipeline's functions have random or Python ops, whose calls must stay in
        order. A pool size that the user has set is kept.
        """
        options = tf.data.Options()
        # Nothing may read ahead while a saved state is only partly restored.
        options.experimental_warm_start = False
        if not self._has_own_threads:
            options.threading.private_threadpool_size = threads if self._uses_threads else 1
            options.threading.max_intra_op_parallelism = 1
        return dataset.with_options(options)

    def fingerprint(self, session: Session) -> str:
        """Returns a hash of the pipeline's ops and constants, and of its files' names and sizes.

        A resumed run compares it with the saved one, to learn whether the input has changed.
        `session` runs the ops that list files.
        """
        listed = [_describe_files(names) for names in session.run(self._listings)]
        return hashlib.sha256(b"".join([*self._digests, *listed])).hexdigest()[:16]


def digest_of(node: Any) -> bytes:
    """Returns a hash of a `NodeDef`, for comparing input pipelines between ranks or runs.

    It covers the op type and, for a constant, the value and the sizes of any files that the value
    names. Node names are left out, since those of functions depend on what else the process has
    built.
    """
    total = hashlib.sha256(node.op.encode())
    if node.op == "Const":
        tensor = node.attr["value"].tensor
        total.update(tensor.SerializeToString())
        total.update(_describe_files(tensor.string_val))
    return total.digest()


def _describe_files(names: Any) -> bytes:
    may_be_files = len(names) <= MAX_FILES
    sizes = [os.path.getsize(x) for x in names if may_be_files and os.path.isfile(x)]
    return b"\0".join([*names, str(sizes).encode()])


def _is_unrepeatable(node: Any) -> bool:
    is_sloppy = "sloppy" in node.attr and node.attr["sloppy"].b
    is_unordered = "deterministic" in node.attr and node.attr["deterministic"].s == b"false"
    return bool(node.op in PYTHON_OPS or is_sloppy or is_unordered)
