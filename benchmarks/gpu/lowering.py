"""Runs a program on a null GPU, and stores its training step as one StableHLO module.

python -m benchmarks.gpu.lowering DIRECTORY MODULE [FLAGS]

The ops are those that TensorFlow would compile, after its own rewrites. Where one of its clusters
ends, an optimization barrier stops XLA from fusing across. What the host computes becomes an input.
"""

import functools
import gzip
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np

from tools.null_gpu.first_step import run_until_step

# A float array with more elements is stored only as its mean and standard deviation.
_MAX_STORED_FLOATS = 40_000


def store(directory: Path, session: Any, step: list[Any]) -> dict[str, Any]:
    """Writes the step's StableHLO, its inputs and their description into `directory`."""
    from benchmarks.gpu.pure_step import PureStep
    from harness.compat import tf
    from tools.null_gpu.step_graph import StepGraph

    graph = session.graph
    fetched = {
        "loss": graph.get_collection(tf.GraphKeys.LOSSES)[-1].name,
        "flops": next(x.name for x in step if x.name.startswith("flops/")),
    }
    pure = PureStep(StepGraph(directory).graph, fetched)

    # Null kernels compute nothing, so the values come from the CPU. Only the batch is real there.
    (batches,) = (op for op in graph.get_operations() if op.type == "IteratorGetNext")
    batch = session.run({x.name: x for x in batches.outputs})
    # The null driver copies any single byte back as false, which would mark the batch as unusable.
    batch |= {name: np.True_ for name, x in batch.items() if x.dtype == bool and x.size == 1}
    config = tf.ConfigProto(device_count={"GPU": 0}, allow_soft_placement=True)
    config.graph_options.place_pruned_graph = True
    variables = {x.op.name: x for x in (*tf.global_variables(), *tf.local_variables())}
    with tf.Session(graph=graph, config=config) as on_cpu:
        values = on_cpu.run({name: variables[name].initial_value for name in pure.variables})
    values |= pure.host_values(batch, config)

    module, inputs = pure.lower(values)
    (directory / "step.mlir.gz").write_bytes(gzip.compress(module.encode()))
    arrays = [np.asarray(values[name]) for name in inputs]
    exact: dict[str, Any] = {str(n): x for n, x in enumerate(arrays) if _is_stored(x)}
    np.savez_compressed(directory / "inputs.npz", **exact)
    description = {
        "inputs": [_describe(name, x) for name, x in zip(inputs, arrays, strict=True)],
        "updated": len(pure.updated),
        "results": pure.results,
    }
    (directory / "step.json").write_text(json.dumps(description))
    return {}


def _is_stored(array: Any) -> bool:
    return bool(array.dtype.kind != "f" or array.size <= _MAX_STORED_FLOATS)


def _describe(name: str, array: Any) -> dict[str, Any]:
    form = {"name": name, "shape": array.shape, "dtype": array.dtype.name}
    spread = {} if _is_stored(array) else {"mean": float(array.mean()), "std": float(array.std())}
    return form | spread


if __name__ == "__main__":
    target = Path(sys.argv[1])
    run_until_step(sys.argv[2:], target, functools.partial(store, target), dumps=True)
