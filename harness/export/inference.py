"""Builds a model's inference graph and restores its weights, to export it or check an export."""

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
from harness.graph_edits import rules
from harness.spec import Serving

_INIT_OP = "inference_init_op"


@dataclass(frozen=True)
class Restored:
    """A model's inference graph, in a session that holds its weights."""

    session: Session
    inputs: list[Tensor]
    outputs: list[Tensor]
    # The op to run after restoring, such as the tables initializer. None if there is no need.
    init_op: Any

    def run(self, batch: Arrays) -> Arrays:
        """Feeds one batch, and returns the model's outputs by name."""
        return graphs.run(self.session, batch, [output.op.name for output in self.outputs])


def build(serving: Serving) -> tuple[list[Tensor], list[Tensor]]:
    """Builds a model's inference graph in the default graph.

    `serving` is the model's description of that graph. Returns the input placeholders and the
    output tensors, whose ops have the names that `serving` gives them.
    """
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
    """Registers an op to run after the default graph's variables have been restored.

    A `Serving.build` function calls this if initializing its lookup tables is not enough. The op
    runs in place of `tf.tables_initializer()`.
    """
    tf.add_to_collection(_INIT_OP, tf.group(op))


def init_op() -> Any:
    """Returns the op to run after the default graph's variables are restored, or None.

    It is the op that the model registered with `set_init_op`.
    """
    return next(iter(tf.get_collection(_INIT_OP)), None)


def signature(serving: Serving, inputs: list[Tensor], outputs: list[Tensor]) -> Any:
    """Returns the predict SignatureDef of these tensors, under the model's signature keys.

    `serving.signature_keys` maps op names to keys. A tensor that is not listed there has its op's
    name as its key.
    """

    def keyed(tensors: list[Tensor]) -> dict[str, Tensor]:
        return {serving.signature_keys.get(x.op.name, x.op.name): x for x in tensors}

    return tf.saved_model.predict_signature_def(keyed(inputs), keyed(outputs))


@contextlib.contextmanager
def restored(
    serving: Serving, checkpoint: Checkpoint | None, flag: str, for_saving: bool = False
) -> Iterator[Restored]:
    """Builds a model's inference graph in a new default graph, and yields it with its weights.

    Args:
        serving: Describes the inference graph.
        checkpoint: The weights, which TensorFlow's own Saver restores. None gives random weights.
        flag: The flag that named the checkpoint, for error messages.
        for_saving: Prepares the graph to be saved as a SavedModel. It then gets no oneDNN
            workarounds, and the caller must run `Restored.init_op` after saving.
    """
    with tf.Graph().as_default():
        tf.set_random_seed(0)
        inputs, outputs = build(serving)
        if not for_saving:
            rules.work_around_onednn(tf.get_default_graph())
        with graphs.session() as opened:
            if checkpoint:
                restoring.require_weights(checkpoint, flag)
                stored_names.saver(reshape=True).restore(opened, str(checkpoint.prefix))
            else:
                opened.run(tf.global_variables_initializer())
            has_tables = bool(tf.get_collection(tf.GraphKeys.TABLE_INITIALIZERS))
            initializer = init_op() or (tf.tables_initializer() if has_tables else None)
            if initializer and not for_saving:
                opened.run(initializer)
            yield Restored(opened, inputs, outputs, initializer)
