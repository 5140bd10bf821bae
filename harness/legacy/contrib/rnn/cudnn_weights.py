"""The named tensors that a checkpoint has in place of cuDNN's one vector of weights."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from harness.compat import Tensor, internals, tf
from harness.nn.cudnn import Layout, Weights, pack

_CELLS = {"lstm": "cudnn_compatible_lstm_cell", "gru": "cudnn_compatible_gru_cell"}


def _scopes(layout: Layout) -> Iterator[str]:
    cell = _CELLS.get(layout.mode, "basic_rnn_cell")
    for layer in range(layout.layers):
        if layout.directions == 1:
            yield f"rnn/multi_rnn_cell/cell_{layer}/{cell}"
        else:
            both = f"stack_bidirectional_rnn/cell_{layer}/bidirectional_rnn"
            yield from (f"{both}/fw/{cell}", f"{both}/bw/{cell}")


def _swap_gates(x: Tensor) -> Tensor:
    """cuDNN's LSTM has its forget gate before the candidate, and TensorFlow's after."""
    i, one, other, o = tf.split(x, 4)
    return tf.concat([i, other, one, o], 0)


def _named(mode: str, weights: Weights, units: int) -> dict[str, Tensor]:
    kernel, bias = tf.concat(weights[:2], 1), weights.input_bias + weights.state_bias
    if mode == "lstm":
        kernel, bias = _swap_gates(kernel), _swap_gates(bias)
    if mode != "gru":
        return {"kernel": tf.transpose(kernel), "bias": bias}
    cut = 2 * units
    return {
        "gates/kernel": tf.transpose(kernel[:cut]),
        "gates/bias": bias[:cut],
        "candidate/input_projection/kernel": tf.transpose(weights.of_input[cut:]),
        "candidate/input_projection/bias": weights.input_bias[cut:],
        "candidate/hidden_projection/kernel": tf.transpose(weights.of_state[cut:]),
        "candidate/hidden_projection/bias": weights.state_bias[cut:],
    }


def _from_named(mode: str, named: Mapping[str, Tensor], units: int) -> Weights:
    """A bias that is saved as a sum is halved."""
    prefix = "gates/" if mode == "gru" else ""
    kernel, half = tf.transpose(named[f"{prefix}kernel"]), named[f"{prefix}bias"] / 2
    if mode == "lstm":
        kernel, half = _swap_gates(kernel), _swap_gates(half)
    parts = [kernel[:, :-units], kernel[:, -units:], half, half]
    if mode == "gru":
        order = itertools.product(("kernel", "bias"), ("input", "hidden"))
        rest = (tf.transpose(named[f"candidate/{side}_projection/{kind}"]) for kind, side in order)
        parts = [tf.concat(pair, 0) for pair in zip(parts, rest, strict=True)]
    return Weights(*parts)


class Saveable(internals.SaveableObject):
    """Saves the vector as the variables of the compatible cells, and restores it from those."""

    def __init__(self, vector: Any, layout: Layout, scope: str) -> None:
        self._vector, self._layout = vector, layout
        named = [_named(layout.mode, weights, layout.units) for weights in layout.unpack(vector)]
        self._keys = list(named[0])
        specs = [
            internals.SaveSpec(tensor, "", f"{scope}/{cell}/{key}")
            for cell, tensors in zip(_scopes(layout), named, strict=True)
            for key, tensor in tensors.items()
        ]
        super().__init__(tf.identity(vector), specs, f"{vector.op.name}_saveable")

    def restore(self, restored_tensors: Sequence[Tensor], restored_shapes: Any) -> Any:
        layout, pairs = self._layout, zip(restored_tensors, self.specs, strict=True)
        tensors = (tf.ensure_shape(value, spec.tensor.shape) for value, spec in pairs)
        cells = [
            _from_named(layout.mode, {key: next(tensors) for key in self._keys}, layout.units)
            for _ in layout.depths()
        ]
        matrices, biases = ([x for cell in cells for x in cell[n : n + 2]] for n in (0, 2))
        return tf.assign(self._vector, pack(matrices, biases))
