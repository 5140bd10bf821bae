"""Builds a model's inference graph with its weights as constants, and checks it."""

import logging
import math
from pathlib import Path

from harness import files
from harness.bundle import Serving, find_model
from harness.checkpoints import loading
from harness.checkpoints.loading import Checkpoint
from harness.compat import Tensor, tf
from harness.errors import InputError
from harness.export import inference
from harness.export.inference import Arrays

log = logging.getLogger(__name__)

MAX_GRAPH_BYTES = 2**31 - 2**24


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
    samples = inference.samples(serving)
    with inference.restored(serving, checkpoint, "--checkpoint") as model:
        _require_fit(checkpoint)
        expected = [model.run(sample) for sample in samples]

    files.make_directory(output_file.parent, "--output_file")
    with files.replacing(output_file) as scratch:
        signature = _write_frozen(serving, checkpoint, samples[0], scratch)
        found = run_frozen(scratch, samples, list(expected[0]))
        difference = inference.checked_difference(expected, found, "frozen graph")
    size = output_file.stat().st_size / 1e6
    log.info("Froze %s into %s (%.1f MB).\n%s", checkpoint.prefix, output_file, size, signature)
    log.info("Largest difference from the checkpoint: %.2g.", difference)


def run_frozen(path: Path, batches: list[Arrays], outputs: list[str]) -> list[Arrays]:
    with tf.Graph().as_default():
        tf.import_graph_def(tf.GraphDef.FromString(path.read_bytes()), name="")
        with inference.session() as session:
            return [inference.run(session, batch, outputs) for batch in batches]


def _require_fit(checkpoint: Checkpoint) -> None:
    size = sum(math.prod(v.shape) * v.dtype.size for v in tf.global_variables())
    if size > MAX_GRAPH_BYTES:
        raise InputError(
            f"--checkpoint: the weights of {checkpoint.prefix} take {size / 1e9:.1f} GB, and "
            "a GraphDef holds at most 2 GB. Serve this model from its checkpoint."
        )


def _write_frozen(serving: Serving, checkpoint: Checkpoint, sample: Arrays, path: Path) -> str:
    """Returns a description of the inputs and outputs."""
    reader = tf.train.NewCheckpointReader(str(checkpoint.prefix))

    def constant(getter: object, name: str, shape: list[int], **_: object) -> Tensor:
        return tf.constant(reader.get_tensor(name).reshape(shape), name=name)

    with tf.Graph().as_default() as graph:
        inputs, outputs = inference.build(serving, sample, constant)
    needed = [tensor.op.name for tensor in (*inputs, *outputs)]
    path.write_bytes(
        tf.graph_util.extract_sub_graph(graph.as_graph_def(), needed).SerializeToString()
    )
    return "\n".join(
        f"  {role:<7}{tensor.op.name:<24}{tensor.dtype.name} {tensor.shape.as_list()}"
        for role, tensors in (("input", inputs), ("output", outputs))
        for tensor in tensors
    )
