"""Runs a model's inference graph from a checkpoint: the reference that every export must match."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.checkpoints import restoring, stored_names
from harness.checkpoints.loading import Checkpoint
from harness.compat import Session, Tensor, tf
from harness.export.graph import editable as graphs
from harness.export.graph.editable import Arrays
from harness.nn import onednn
from harness.spec import Serving

_INIT_OP = "inference_init_op"


@dataclass(frozen=True)
class Restored:
    """A model's inference graph, in a session that holds its weights."""

    session: Session
    inputs: list[Tensor]
    outputs: list[Tensor]

    def run(self, batch: Arrays) -> Arrays:
        return graphs.run(self.session, batch, [output.op.name for output in self.outputs])


def build(serving: Serving) -> tuple[list[Tensor], list[Tensor]]:
    """Returns the inputs and the outputs, each under its own name."""
    sample = serving.sample(1, np.random.default_rng(0))
    inputs = {}
    for name, x in sample.items():
        free = (0, *serving.free_axes.get(name, ()))
        shape = [None if axis in free else size for axis, size in enumerate(x.shape)]
        inputs[name] = tf.placeholder(x.dtype, shape, name)
    with tf.variable_scope(tf.get_variable_scope(), use_resource=True):
        outputs = serving.build(inputs)
    named = [x if x.op.name == name else tf.identity(x, name) for name, x in outputs.items()]
    return list(inputs.values()), named


def set_init_op(op: Any) -> None:
    """For a `Serving.build` whose graph needs more after restoring than to fill its tables."""
    tf.add_to_collection(_INIT_OP, tf.group(op))


def init_op() -> Any:
    """What `set_init_op` was given for the default graph, or None."""
    return next(iter(tf.get_collection(_INIT_OP)), None)


def initialize(session: Session) -> None:
    session.run(init_op() or tf.tables_initializer())


def signature(serving: Serving, inputs: list[Tensor], outputs: list[Tensor]) -> Any:
    def keyed(tensors: list[Tensor]) -> dict[str, Tensor]:
        return {serving.signature_keys.get(x.op.name, x.op.name): x for x in tensors}

    return tf.saved_model.predict_signature_def(keyed(inputs), keyed(outputs))


@contextlib.contextmanager
def restored(
    serving: Serving, checkpoint: Checkpoint | None, flag: str, for_saving: bool = False
) -> Iterator[Restored]:
    """Ordinary variables in the default graph, restored by TensorFlow's own Saver, or random.

    A graph `for_saving` takes no detours, and is left to be initialized once it has been saved.
    """
    with tf.Graph().as_default():
        tf.set_random_seed(0)
        inputs, outputs = build(serving)
        if not for_saving:
            onednn.add_detours(tf.get_default_graph())
        with graphs.session() as opened:
            if checkpoint:
                restoring.require_weights(checkpoint, flag)
                stored_names.saver(reshape=True).restore(opened, str(checkpoint.prefix))
            else:
                opened.run(tf.global_variables_initializer())
            if not for_saving:
                initialize(opened)
            yield Restored(opened, inputs, outputs)
