"""The cells that ran as one op a step, and the layers that run a whole sequence."""

import abc
from typing import Any

from harness.compat import Tensor, tf
from harness.legacy.contrib.rnn.base import LayerRNNCell, LSTMStateTuple, plain_python


class LSTMBlockCell(tf.nn.rnn_cell.LSTMCell):
    """`LSTMCell`, which has the same variables, under this one's arguments."""

    def __init__(
        self,
        num_units: int,
        forget_bias: float = 1.0,
        cell_clip: float | None = None,
        use_peephole: bool = False,
        dtype: Any = None,
        reuse: Any = None,
        name: str = "lstm_cell",
    ) -> None:
        clip = cell_clip if cell_clip and cell_clip > 0 else None
        layer = {"reuse": reuse, "name": name, "dtype": dtype}
        super().__init__(num_units, use_peephole, clip, forget_bias=forget_bias, **layer)


class GRUBlockCell(LayerRNNCell):
    """A GRU with variable names of its own."""

    _names = ("w_ru", "b_ru", "w_c", "b_c")

    def __init__(
        self,
        num_units: int | None = None,
        cell_size: int | None = None,
        reuse: Any = None,
        name: str = "gru_cell",
    ) -> None:
        super().__init__(_reuse=reuse, name=name)
        self._units: Any = num_units or cell_size

    @property
    def state_size(self) -> Any:
        return self._units

    output_size = state_size

    def build(self, input_shape: Any) -> None:
        rows, units = int(input_shape[1]) + self._units, self._units
        shapes = ([rows, 2 * units], [2 * units], [rows, units], [units])
        starts = (None, tf.ones_initializer(), None, tf.zeros_initializer())
        self._parts = [
            self.add_weight(name, shape, initializer=start)
            for name, shape, start in zip(self._names, shapes, starts, strict=True)
        ]

    @plain_python
    def call(self, inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        gates = tf.nn.xw_plus_b(tf.concat([inputs, state], 1), *self._parts[:2])
        reset, kept = tf.split(tf.sigmoid(gates), 2, 1)
        new = tf.nn.xw_plus_b(tf.concat([inputs, reset * state], 1), *self._parts[2:])
        state = kept * state + (1 - kept) * tf.tanh(new)
        return state, state


class GRUBlockCellV2(GRUBlockCell):
    """`GRUBlockCell` with the variable names of `GRUCell`."""

    _names = ("gates/kernel", "gates/bias", "candidate/kernel", "candidate/bias")


class FusedRNNCell(abc.ABC):
    """The base of the cells that take a whole sequence, time first."""

    @abc.abstractmethod
    def __call__(
        self,
        inputs: Any,
        initial_state: Any = None,
        dtype: Any = None,
        sequence_length: Any = None,
        scope: Any = None,
    ) -> tuple[Any, Any]: ...


class FusedRNNCellAdaptor(FusedRNNCell):
    """An ordinary cell as a fused one."""

    def __init__(self, cell: Any, use_dynamic_rnn: bool = False) -> None:
        self._cell, self._is_dynamic = cell, use_dynamic_rnn

    def __call__(self, inputs: Any, *arguments: Any, **options: Any) -> tuple[Any, Any]:
        options |= zip(
            ("initial_state", "dtype", "sequence_length", "scope"), arguments, strict=False
        )
        is_list = isinstance(inputs, list)
        if self._is_dynamic:
            whole = tf.stack(inputs) if is_list else inputs
            outputs, state = tf.nn.dynamic_rnn(self._cell, whole, time_major=True, **options)
            return tf.unstack(outputs) if is_list else outputs, state
        steps = inputs if is_list else tf.unstack(inputs)
        outputs, state = tf.nn.static_rnn(self._cell, steps, **options)
        return outputs if is_list else tf.stack(outputs), state


class TimeReversedFusedRNN(FusedRNNCell):
    """A fused cell that reads each sequence from its end."""

    def __init__(self, cell: Any) -> None:
        self._cell = cell

    def __call__(
        self,
        inputs: Any,
        initial_state: Any = None,
        dtype: Any = None,
        sequence_length: Any = None,
        scope: Any = None,
    ) -> tuple[Any, Any]:
        def flip(x: Any) -> Any:
            if isinstance(x, list):
                return x[::-1]
            if sequence_length is None:
                return tf.reverse(x, [0])
            return tf.reverse_sequence(x, sequence_length, 0, 1)

        options = {"initial_state": initial_state, "sequence_length": sequence_length}
        outputs, state = self._cell(flip(inputs), dtype=dtype, scope=scope, **options)
        return flip(outputs), state


class LSTMBlockFusedCell(tf.layers.Layer):
    """An LSTM over a whole sequence, time first, as one op."""

    def __init__(
        self,
        num_units: int,
        forget_bias: float = 1.0,
        cell_clip: float | None = None,
        use_peephole: bool = False,
        reuse: Any = None,
        dtype: Any = None,
        name: str = "lstm_fused_cell",
    ) -> None:
        super().__init__(_reuse=reuse, name=name, dtype=dtype)
        self.num_units, self._forget_bias = num_units, forget_bias
        self._cell_clip, self._peepholes = -1 if cell_clip is None else cell_clip, use_peephole

    def build(self, input_shape: Any) -> None:
        shape = input_shape[0] if isinstance(input_shape, list) else input_shape
        units = self.num_units
        self._kernel = self.add_weight("kernel", [int(shape[-1]) + units, 4 * units])
        self._bias = self.add_weight("bias", [4 * units], initializer=tf.zeros_initializer())
        gates = "ifo" if self._peepholes else ""
        self._diagonals = [self.add_weight(f"w_{gate}_diag", [units]) for gate in gates]

    @plain_python
    def call(
        self, inputs: Any, initial_state: Any = None, dtype: Any = None, sequence_length: Any = None
    ) -> tuple[Any, Any]:
        x = tf.stack(inputs) if isinstance(inputs, list) else inputs
        steps, batch = (size or tf.shape(x)[n] for n, size in enumerate(x.shape.as_list()[:2]))
        c, h = initial_state or [tf.zeros([batch, self.num_units], x.dtype)] * 2
        wci, wcf, wco = self._diagonals or [tf.zeros([self.num_units], x.dtype)] * 3
        lengths = tf.fill([batch], steps) if sequence_length is None else sequence_length
        result = tf.raw_ops.BlockLSTM(
            seq_len_max=tf.to_int64(tf.reduce_max(lengths)),
            **{"x": x, "cs_prev": c, "h_prev": h, "w": self._kernel, "b": self._bias},
            **{"wci": wci, "wcf": wcf, "wco": wco, "use_peephole": self._peepholes},
            forget_bias=self._forget_bias,
            cell_clip=self._cell_clip,
        )
        outputs = result.h
        if sequence_length is not None:
            outputs *= tf.transpose(tf.sequence_mask(lengths, steps, x.dtype))[..., None]
        last = tf.stack([tf.to_int32(lengths), tf.range(batch)], 1)
        c, h = (
            tf.gather_nd(tf.concat([[first], rest], 0), last)
            for first, rest in ((c, result.cs), (h, outputs))
        )
        return tf.unstack(outputs) if isinstance(inputs, list) else outputs, LSTMStateTuple(c, h)
