"""The ordinary cells that read a cuDNN layer's checkpoint."""

from typing import Any

from harness.compat import Tensor, tf
from harness.legacy.contrib.rnn.base import plain_python
from harness.legacy.contrib.rnn.block_cells import LSTMBlockCell


class CudnnCompatibleLSTMCell(LSTMBlockCell):
    """An LSTM with no extra forget bias."""

    def __init__(self, num_units: int, reuse: Any = None) -> None:
        super().__init__(num_units, 0, reuse=reuse, name="cudnn_compatible_lstm_cell")


class CudnnCompatibleGRUCell(tf.nn.rnn_cell.GRUCell):
    """A GRU that resets its state after the product, and not before."""

    def __init__(self, num_units: int, reuse: Any = None, kernel_initializer: Any = None) -> None:
        super().__init__(num_units, reuse=reuse, kernel_initializer=kernel_initializer)

    def build(self, inputs_shape: Any) -> None:
        def dense(name: str, rows: int, columns: int, bias: float) -> tuple[Any, Any]:
            return (
                self.add_weight(f"{name}/kernel", [rows, columns], None, self._kernel_initializer),
                self.add_weight(f"{name}/bias", [columns], None, tf.constant_initializer(bias)),
            )

        depth, units = int(inputs_shape[1]), self._num_units
        self._gates = dense("gates", depth + units, 2 * units, 1)
        self._from_input = dense("candidate/input_projection", depth, units, 0)
        self._from_state = dense("candidate/hidden_projection", units, units, 0)
        self.built = True

    @plain_python
    def call(self, inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        dense = tf.nn.xw_plus_b
        reset, kept = tf.split(tf.sigmoid(dense(tf.concat([inputs, state], 1), *self._gates)), 2, 1)
        new = tf.tanh(dense(inputs, *self._from_input) + reset * dense(state, *self._from_state))
        state = kept * state + (1 - kept) * new
        return state, state
