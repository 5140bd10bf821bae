"""Builds a model's inference graph with its weights as constants, and checks it."""

import logging
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from harness import files
from harness.bundle import Serving, find_model
from harness.checkpoints import loading, restoring
from harness.checkpoints.loading import Checkpoint
from harness.compat import Tensor, tf
from harness.errors import HarnessError, InputError

log = logging.getLogger(__name__)

MAX_GRAPH_BYTES = 2**31 - 2**24
# Of the largest value in an output, or of 1 if that is smaller.
TOLERANCE = 1e-4

Arrays = Mapping[str, Any]


def freeze(checkpoint_name: str, output_file: Path) -> None:
    checkpoint = loading.locate(checkpoint_name, "--checkpoint")
    manifest = checkpoint.manifest()
    if manifest is None:
        raise InputError(
            f"--checkpoint: nothing beside {checkpoint.prefix} says which model it is. Copy its "
            ".json file or the run's manifest.json too; for a checkpoint of another program, "
            "first resume its training with harness."
        )
    serving = find_model(manifest.model).serving(manifest.config, manifest.serving)
    random = np.random.default_rng(0)
    samples = [serving.sample(batch, random) for batch in (1, 3)]
    expected = _run_checkpoint(serving, checkpoint, samples)

    files.make_directory(output_file.parent, "--output_file")
    with files.replacing(output_file) as scratch:
        signature = _write_frozen(serving, checkpoint, samples[0], scratch)
        found = run_frozen(scratch, samples, list(expected[0]))
        difference = max(map(_checked_difference, expected, found))
    size = output_file.stat().st_size / 1e6
    log.info("Froze %s into %s (%.1f MB).\n%s", checkpoint.prefix, output_file, size, signature)
    log.info("Largest difference from the checkpoint: %.2g.", difference)


def run_frozen(path: Path, batches: list[Arrays], outputs: list[str]) -> list[Arrays]:
    with tf.Graph().as_default():
        tf.import_graph_def(tf.GraphDef.FromString(path.read_bytes()), name="")
        with _session() as session:
            return [_run(session, batch, outputs) for batch in batches]


def _build(
    serving: Serving, sample: Arrays, getter: Callable[..., Any] | None
) -> list[list[Tensor]]:
    """Returns the inputs and the outputs, each under its own name."""
    inputs = {
        name: tf.placeholder(x.dtype, [None, *x.shape[1:]], name) for name, x in sample.items()
    }
    with tf.variable_scope(tf.get_variable_scope(), custom_getter=getter, use_resource=True):
        outputs = serving.build(inputs)
    return [list(inputs.values()), [tf.identity(x, name) for name, x in outputs.items()]]


def _run_checkpoint(
    serving: Serving, checkpoint: Checkpoint, batches: list[Arrays]
) -> list[Arrays]:
    """The reference: ordinary variables, restored by TensorFlow's own Saver."""
    with tf.Graph().as_default():
        _, outputs = _build(serving, batches[0], getter=None)
        restoring.require_weights(checkpoint, "--checkpoint")
        size = sum(math.prod(v.shape) * v.dtype.size for v in tf.global_variables())
        if size > MAX_GRAPH_BYTES:
            raise InputError(
                f"--checkpoint: the weights of {checkpoint.prefix} take {size / 1e9:.1f} GB, and "
                "a GraphDef holds at most 2 GB. Serve this model from its checkpoint."
            )
        with _session() as session:
            tf.train.Saver().restore(session, str(checkpoint.prefix))
            return [_run(session, batch, [x.op.name for x in outputs]) for batch in batches]


def _write_frozen(serving: Serving, checkpoint: Checkpoint, sample: Arrays, path: Path) -> str:
    """Returns a description of the inputs and outputs."""
    reader = tf.train.NewCheckpointReader(str(checkpoint.prefix))

    def constant(getter: object, name: str, **_: object) -> Tensor:
        return tf.constant(reader.get_tensor(name), name=name)

    with tf.Graph().as_default() as graph:
        inputs, outputs = _build(serving, sample, constant)
    needed = [tensor.op.name for tensor in (*inputs, *outputs)]
    path.write_bytes(
        tf.graph_util.extract_sub_graph(graph.as_graph_def(), needed).SerializeToString()
    )
    return "\n".join(
        f"  {role:<7}{tensor.op.name:<24}{tensor.dtype.name} {tensor.shape.as_list()}"
        for role, tensors in (("input", inputs), ("output", outputs))
        for tensor in tensors
    )


def _session() -> tf.Session:
    config = tf.ConfigProto(device_count={"GPU": 0})
    # Optimising copies every constant several times, for the sake of two batches.
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = tf.OptimizerOptions.L0
    return tf.Session(config=config)


def _run(session: tf.Session, batch: Arrays, outputs: list[str]) -> Arrays:
    feeds = {f"{name}:0": value for name, value in batch.items()}
    results: Arrays = session.run({name: f"{name}:0" for name in outputs}, feeds)
    return results


def _checked_difference(expected: Arrays, found: Arrays) -> float:
    largest = 0.0
    for name, reference in expected.items():
        difference = float(np.abs(found[name] - reference).max())
        if not difference <= TOLERANCE * max(1.0, float(np.abs(reference).max())):
            raise HarnessError(
                f"the frozen graph's {name} differs from the checkpoint's by {difference:.3g}, so "
                "no file was written. Evaluate the checkpoint to see whether it is sound."
            )
        largest = max(largest, difference)
    return largest
