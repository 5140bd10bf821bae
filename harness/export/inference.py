"""Runs a model's inference graph from a checkpoint: the reference that every export must match."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.bundle import Serving
from harness.checkpoints import restoring
from harness.checkpoints.loading import Checkpoint
from harness.compat import Session, Tensor, tf
from harness.errors import HarnessError

# Of the largest value in an output, or of 1 if that is smaller.
TOLERANCE = 1e-4

Arrays = Mapping[str, Any]


@dataclass(frozen=True)
class Restored:
    session: Session
    inputs: list[Tensor]
    outputs: list[Tensor]

    def run(self, batch: Arrays) -> Arrays:
        return run(self.session, batch, [output.op.name for output in self.outputs])


def samples(serving: Serving) -> list[Arrays]:
    random = np.random.default_rng(0)
    return [serving.sample(batch, random) for batch in (1, 3)]


def build(
    serving: Serving, sample: Arrays, getter: Callable[..., Any] | None = None
) -> tuple[list[Tensor], list[Tensor]]:
    """Returns the inputs and the outputs, each under its own name."""
    inputs = {
        name: tf.placeholder(x.dtype, [None, *x.shape[1:]], name) for name, x in sample.items()
    }
    with tf.variable_scope(tf.get_variable_scope(), custom_getter=getter, use_resource=True):
        outputs = serving.build(inputs)
    named = [x if x.op.name == name else tf.identity(x, name) for name, x in outputs.items()]
    return list(inputs.values()), named


@contextlib.contextmanager
def restored(serving: Serving, checkpoint: Checkpoint, flag: str) -> Iterator[Restored]:
    """Ordinary variables in the default graph, restored by TensorFlow's own Saver."""
    with tf.Graph().as_default():
        inputs, outputs = build(serving, samples(serving)[0])
        restoring.require_weights(checkpoint, flag)
        with session() as opened:
            tf.train.Saver(reshape=True).restore(opened, str(checkpoint.prefix))
            yield Restored(opened, inputs, outputs)


def session() -> Session:
    config = tf.ConfigProto(device_count={"GPU": 0})
    # Optimising copies every constant several times, for the sake of two batches.
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = tf.OptimizerOptions.L0
    return tf.Session(config=config)


def run(opened: Session, batch: Arrays, outputs: Sequence[str]) -> Arrays:
    feeds = {f"{name}:0": value for name, value in batch.items()}
    results: Arrays = opened.run({name: f"{name}:0" for name in outputs}, feeds)
    return results


def checked_difference(expected: Sequence[Arrays], found: Sequence[Arrays], what: str) -> float:
    largest = 0.0
    for references, results in zip(expected, found, strict=True):
        for name, reference in references.items():
            difference = float(np.abs(results[name] - reference).max())
            if not difference <= TOLERANCE * max(1.0, float(np.abs(reference).max())):
                raise HarnessError(
                    f"the {what}'s {name} differs from the checkpoint's by {difference:.3g}, so "
                    "no file was written. Evaluate the checkpoint to see whether it is sound."
                )
            largest = max(largest, difference)
    return largest
