"""Computes cuDNN's recurrent networks with ordinary ops, from cuDNN's flat vector of weights."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from harness.compat import Tensor, tf

GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}


class Weights(NamedTuple):
    """The weights of one direction of one RNN layer, with the gates stacked along axis 0.

    The matrix `of_input` multiplies the layer's input, and `of_state` its previous hidden state. As
    in cuDNN, each product has its own bias.
    """

    of_input: Tensor
    of_state: Tensor
    input_bias: Tensor
    state_bias: Tensor


class Layout(NamedTuple):
    """The sizes of a cuDNN RNN, which determine the layout of its flat vector of weights.

    The vector holds the matrices of all layers and directions, and then all their biases. `mode` is
    "lstm", "gru", "rnn_tanh" or "rnn_relu", and `directions` is 2 for a bidirectional RNN, or else
    1.
    """

    mode: str
    layers: int
    directions: int
    units: int
    input_size: int

    def depths(self) -> list[int]:
        """Returns the input size of each direction of each layer."""
        above = [self.units * self.directions] * (self.layers - 1)
        return [depth for depth in (self.input_size, *above) for _ in range(self.directions)]

    def unpack(self, vector: Tensor) -> list[Weights]:
        """Splits the flat vector into the `Weights` of each direction of each layer."""
        rows = GATES[self.mode] * self.units
        columns = [size for depth in self.depths() for size in (depth, self.units)]
        parts = tf.split(vector, [rows * size for size in columns] + [rows] * len(columns))
        matrices = [tf.reshape(x, [rows, size]) for x, size in zip(parts, columns, strict=False)]
        biases = parts[len(columns) :]
        return [
            Weights(*matrices[n : n + 2], *biases[n : n + 2]) for n in range(0, len(columns), 2)
        ]


def pack(matrices: Sequence[Tensor], biases: Sequence[Tensor]) -> Tensor:
    """Joins an RNN's matrices and biases into cuDNN's flat vector of weights."""
    return tf.concat([tf.reshape(part, [-1]) for part in (*matrices, *biases)], 0)


def run(
    layout: Layout,
    vector: Tensor,
    x: Tensor,
    first: Sequence[Tensor],
    lengths: Any = None,
    between_layers: Callable[[Tensor], Tensor] = tf.identity,
) -> tuple[Tensor, list[Tensor]]:
    """Runs a multi-layer RNN as cuDNN would, but with ordinary ops that work on any device.

    Args:
        layout: The kind and sizes of the RNN.
        vector: Its flat vector of weights.
        x: The inputs, as [time, batch, features].
        first: The initial state: (h, c) for an LSTM, and otherwise (h,). Each part is [layers *
            directions, batch, units].
        lengths: The length of each sequence, or None if all are full.
        between_layers: Applied to the input of each layer but the first, as dropout is.

    Returns:
        The time-major outputs, and the final state in the form of `first`.
    """
    cells, finals = layout.unpack(vector), []
    steps, batch = tf.unstack(tf.shape(x)[:2])
    lengths = tf.fill([batch], steps) if lengths is None else lengths
    for layer in range(layout.layers):
        x, halves = between_layers(x) if layer else x, []
        for number in range(layer * layout.directions, (layer + 1) * layout.directions):
            is_backward = number % layout.directions
            read = tf.reverse_sequence(x, lengths, 0, 1) if is_backward else x
            output, state = _scan(layout, cells[number], read, [y[number] for y in first], lengths)
            halves.append(tf.reverse_sequence(output, lengths, 0, 1) if is_backward else output)
            finals.append(state)
        x = tf.concat(halves, 2)
    return x, [tf.stack(part) for part in zip(*finals, strict=True)]


def _scan(layout: Layout, weights: Weights, x: Tensor, first: list[Tensor], lengths: Any) -> Any:
    def step(state: list[Tensor], now: Any) -> list[Tensor]:
        old = tf.matmul(state[0], weights.of_state, transpose_b=True) + weights.state_bias
        pairs = zip(_next_state(layout, now[0], old, state), state, strict=True)
        return [tf.ensure_shape(tf.where(now[1], a, b), b.shape) for a, b in pairs]

    is_real = tf.transpose(tf.sequence_mask(lengths, tf.shape(x)[0]))
    projected = tf.tensordot(x, weights.of_input, [[2], [1]]) + weights.input_bias
    states = tf.scan(step, (projected, is_real), first)
    output = states[0] * tf.cast(is_real, x.dtype)[..., None]
    output.set_shape([*x.shape[:2], layout.units])
    return output, [part[-1] for part in states]


def _next_state(layout: Layout, new: Tensor, old: Tensor, state: list[Tensor]) -> list[Tensor]:
    """Returns an RNN cell's state after one step: [h, c] for an LSTM, and otherwise [h].

    Args:
        layout: Gives the kind of cell and its number of units.
        new: The step's input times its weights, plus bias, for all gates: [batch, gates * units].
        old: The previous h times its weights, plus bias, in the same shape.
        state: The previous state.
    """
    if layout.mode == "lstm":
        i, f, candidate, o = tf.split(new + old, 4, 1)
        c = tf.sigmoid(f) * state[1] + tf.sigmoid(i) * tf.tanh(candidate)
        return [tf.sigmoid(o) * tf.tanh(c), c]
    if layout.mode == "gru":
        cut = 2 * layout.units
        reset, kept = tf.split(tf.sigmoid(new[:, :cut] + old[:, :cut]), 2, 1)
        return [kept * state[0] + (1 - kept) * tf.tanh(new[:, cut:] + reset * old[:, cut:])]
    return [(tf.tanh if layout.mode == "rnn_tanh" else tf.nn.relu)(new + old)]
