"""The cells from the research literature."""

from typing import Any

from harness.compat import Tensor, tf
from harness.legacy.contrib.rnn.base import Cell, LSTMStateTuple, _linear, plain_python, width

Step = tuple[Tensor, Any]


def _normalized(x: Tensor, scope: str, gain: float, shift: float) -> Tensor:
    with tf.variable_scope(scope):
        gamma, beta = (
            tf.get_variable(name, [width(x)], x.dtype, tf.constant_initializer(start))
            for name, start in (("gamma", gain), ("beta", shift))
        )
    mean, variance = tf.nn.moments(x, [1], keep_dims=True)
    return tf.nn.batch_normalization(x, mean, variance, beta, gamma, 1e-12)


class LayerNormBasicLSTMCell(Cell):
    """An LSTM with layer normalization, and dropout on its candidate."""

    def __init__(
        self,
        num_units: int,
        forget_bias: float = 1.0,
        input_size: Any = None,
        activation: Any = tf.tanh,
        layer_norm: bool = True,
        norm_gain: float = 1.0,
        norm_shift: float = 0.0,
        dropout_keep_prob: Any = 1.0,
        dropout_prob_seed: int | None = None,
        reuse: Any = None,
    ) -> None:
        super().__init__(LSTMStateTuple(num_units, num_units), num_units, reuse)
        self._forget_bias, self._activation = forget_bias, activation
        self._layer_norm, self._norm_gain, self._norm_shift = layer_norm, norm_gain, norm_shift
        self._keep_prob, self._seed = dropout_keep_prob, dropout_prob_seed

    @plain_python
    def call(self, inputs: Tensor, state: Any) -> Step:
        def norm(x: Tensor, name: str) -> Tensor:
            return (
                _normalized(x, name, self._norm_gain, self._norm_shift) if self._layer_norm else x
            )

        joined = tf.concat([inputs, state[1]], 1)
        size = 4 * self.output_size
        gates = tf.matmul(joined, tf.get_variable("kernel", [width(joined), size], joined.dtype))
        if not self._layer_norm:
            gates += tf.get_variable("bias", [size], joined.dtype)
        i, j, f, o = map(norm, tf.split(gates, 4, 1), ("input", "transform", "forget", "output"))
        candidate = tf.nn.dropout(self._activation(j), self._keep_prob, seed=self._seed)
        c = norm(state[0] * tf.sigmoid(f + self._forget_bias) + tf.sigmoid(i) * candidate, "state")
        h = self._activation(c) * tf.sigmoid(o)
        return h, LSTMStateTuple(c, h)


class CoupledInputForgetGateLSTMCell(Cell):
    """An LSTM whose input gate is one minus its forget gate."""

    def __init__(
        self,
        num_units: int,
        use_peepholes: bool = False,
        initializer: Any = None,
        num_proj: int | None = None,
        proj_clip: float | None = None,
        num_unit_shards: int = 1,
        num_proj_shards: int = 1,
        forget_bias: float = 1.0,
        state_is_tuple: bool = True,
        activation: Any = tf.tanh,
        reuse: Any = None,
    ) -> None:
        sizes = LSTMStateTuple(num_units, num_proj or num_units)
        super().__init__(sizes if state_is_tuple else sum(sizes), sizes.h, reuse)
        self._num_units, self._num_proj, self._proj_clip = num_units, num_proj, proj_clip
        self._peepholes, self._forget_bias = use_peepholes, forget_bias
        self._unit_shards, self._proj_shards = num_unit_shards, num_proj_shards
        self._is_tuple, self._activation = state_is_tuple, activation

    @plain_python
    def call(self, inputs: Tensor, state: Any) -> Step:
        units, dtype = self._num_units, inputs.dtype

        def times(x: Tensor, name: str, size: int, shards: int) -> Tensor:
            rows = [width(x) // shards + (n < width(x) % shards) for n in range(shards)]
            parts = [tf.get_variable(f"{name}_{n}", [r, size], dtype) for n, r in enumerate(rows)]
            return tf.matmul(x, tf.concat(parts, 0))

        def peep(name: str, c: Tensor) -> Tensor:
            return tf.get_variable(name, [units], dtype) * c if self._peepholes else 0

        c, h = state if self._is_tuple else (state[:, :units], state[:, units:])
        gates = times(tf.concat([inputs, h], 1), "W", 3 * units, self._unit_shards)
        gates += tf.get_variable("B", [3 * units], dtype, tf.zeros_initializer())
        j, f, o = tf.split(gates, 3, 1)
        kept = tf.sigmoid(f + self._forget_bias + peep("W_F_diag", c))
        c = kept * c + (1 - kept) * self._activation(j)
        h = tf.sigmoid(o + peep("W_O_diag", c)) * self._activation(c)
        if self._num_proj:
            h = times(h, "W_P", self._num_proj, self._proj_shards)
            if self._proj_clip is not None:
                h = tf.clip_by_value(h, -self._proj_clip, self._proj_clip)
        return h, LSTMStateTuple(c, h) if self._is_tuple else tf.concat([c, h], 1)


class NASCell(Cell):
    """The cell that Zoph and Le's architecture search found."""

    def __init__(
        self,
        num_units: int,
        num_proj: int | None = None,
        use_bias: bool = False,
        reuse: Any = None,
        **layer: Any,
    ) -> None:
        sizes = LSTMStateTuple(num_units, num_proj or num_units)
        super().__init__(sizes, sizes.h, reuse, **layer)
        self._num_proj, self._use_bias = num_proj, use_bias

    @plain_python
    def call(self, inputs: Tensor, state: Any) -> Step:
        def times(x: Tensor, name: str, size: int) -> Tensor:
            return tf.matmul(x, tf.get_variable(name, [width(x), size], x.dtype))

        size = 8 * self.state_size.c
        old, new = times(state[1], "recurrent_kernel", size), times(inputs, "kernel", size)
        if self._use_bias:
            old += tf.get_variable("bias", [size], inputs.dtype, tf.zeros_initializer())
        sums, relu = tf.split(old + new, 8, 1), tf.nn.relu
        product = tf.split(old * new, 8, 1)[3]
        first = tf.tanh(tf.sigmoid(sums[0]) * relu(sums[1]))
        c = tf.tanh(first + state[0]) * tf.tanh(tf.sigmoid(sums[2]) + relu(product))
        third = tf.tanh(tf.tanh(sums[4]) * tf.sigmoid(sums[5]))
        h = tf.tanh(c * tf.tanh(third + tf.sigmoid(tf.tanh(sums[6]) + tf.sigmoid(sums[7]))))
        if self._num_proj:
            h = times(h, "projection_weights", self._num_proj)
        return h, LSTMStateTuple(c, h)


class UGRNNCell(Cell):
    """A cell with one gate, which chooses between the old state and a new one."""

    def __init__(
        self,
        num_units: int,
        initializer: Any = None,
        forget_bias: float = 1.0,
        activation: Any = tf.tanh,
        reuse: Any = None,
    ) -> None:
        super().__init__(num_units, num_units, reuse)
        self._initializer, self._forget_bias = initializer, forget_bias
        self._activation = activation

    @plain_python
    def call(self, inputs: Tensor, state: Tensor) -> Step:
        both = _linear([inputs, state], 2 * self.output_size, True, None, self._initializer)
        gate, candidate = tf.split(both, 2, 1)
        kept = tf.sigmoid(gate + self._forget_bias)
        state = kept * state + (1 - kept) * self._activation(candidate)
        return state, state


class SRUCell(Cell):
    """The simple recurrent unit, whose gates see only the input."""

    def __init__(
        self,
        num_units: int,
        activation: Any = None,
        reuse: Any = None,
        name: str | None = None,
        **layer: Any,
    ) -> None:
        super().__init__(num_units, num_units, reuse, name=name, **layer)
        self._activation = activation or tf.tanh

    @plain_python
    def call(self, inputs: Tensor, state: Tensor) -> Step:
        units = self.output_size
        new, forget, reset, skipped = tf.split(_linear(inputs, 4 * units, False), 4, 1)
        bias = tf.get_variable("bias", [2 * units], inputs.dtype, tf.zeros_initializer())
        forget, reset = tf.sigmoid(forget + bias[:units]), tf.sigmoid(reset + bias[units:])
        c = forget * state + (1 - forget) * new
        return reset * self._activation(c) + (1 - reset) * skipped, c


class ConvLSTMCell(Cell):
    """An LSTM over images or volumes, with convolutions for its products."""

    def __init__(
        self,
        conv_ndims: int,
        input_shape: Any,
        output_channels: int,
        kernel_shape: Any,
        use_bias: bool = True,
        skip_connection: bool = False,
        forget_bias: float = 1.0,
        initializers: Any = None,
        name: str = "conv_lstm_cell",
    ) -> None:
        if conv_ndims != len(input_shape) - 1:
            raise ValueError(f"input_shape {input_shape} needs {conv_ndims} sides, then channels.")
        *sides, channels = input_shape
        state = tf.TensorShape([*sides, output_channels])
        output = tf.TensorShape([*sides, output_channels + channels * skip_connection])
        super().__init__(LSTMStateTuple(state, state), output, name=name)
        self._kernel_shape, self._use_bias = tuple(kernel_shape), use_bias
        self._skips, self._forget_bias = skip_connection, forget_bias

    @plain_python
    def call(self, inputs: Tensor, state: Any) -> Step:
        joined, size = tf.concat([inputs, state[1]], -1), 4 * width(state[1])
        kernel = tf.get_variable("kernel", [*self._kernel_shape, width(joined), size], joined.dtype)
        gates = tf.nn.convolution(joined, kernel, "SAME")
        if self._use_bias:
            gates += tf.get_variable("biases", [size], joined.dtype, tf.zeros_initializer())
        i, j, f, o = tf.split(gates, 4, -1)
        c = tf.sigmoid(f + self._forget_bias) * state[0] + tf.sigmoid(i) * tf.tanh(j)
        h = tf.tanh(c) * tf.sigmoid(o)
        h = tf.concat([h, inputs], -1) if self._skips else h
        return h, LSTMStateTuple(c, h)


class Conv1DLSTMCell(ConvLSTMCell):
    """A `ConvLSTMCell` over sequences."""

    def __init__(self, name: str = "conv_1d_lstm_cell", **options: Any) -> None:
        super().__init__(1, name=name, **options)


class Conv2DLSTMCell(ConvLSTMCell):
    """A `ConvLSTMCell` over images."""

    def __init__(self, name: str = "conv_2d_lstm_cell", **options: Any) -> None:
        super().__init__(2, name=name, **options)


class Conv3DLSTMCell(ConvLSTMCell):
    """A `ConvLSTMCell` over volumes."""

    def __init__(self, name: str = "conv_3d_lstm_cell", **options: Any) -> None:
        super().__init__(3, name=name, **options)
