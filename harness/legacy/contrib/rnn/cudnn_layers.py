"""The cuDNN layers, as ordinary ops that run on any device."""

from typing import Any

from harness.compat import Tensor, tf
from harness.legacy.contrib.rnn import cudnn_weights
from harness.legacy.contrib.rnn.base import plain_python, transpose_batch_time
from harness.nn import cudnn
from harness.nn.cudnn import GATES, Layout

CUDNN_RNN_UNIDIRECTION, CUDNN_RNN_BIDIRECTION = "unidirectional", "bidirectional"
CUDNN_INPUT_LINEAR_MODE = "linear_input"


class _CudnnRNN(tf.layers.Layer):
    rnn_mode: str
    built: bool

    def __init__(
        self,
        num_layers: int,
        num_units: int,
        input_mode: str = CUDNN_INPUT_LINEAR_MODE,
        direction: str = CUDNN_RNN_UNIDIRECTION,
        dropout: Any = 0.0,
        seed: int | None = None,
        dtype: Any = tf.float32,
        kernel_initializer: Any = None,
        bias_initializer: Any = None,
        name: str | None = None,
    ) -> None:
        super().__init__(dtype=dtype, name=name)
        if input_mode != CUDNN_INPUT_LINEAR_MODE:
            raise ValueError(f"input_mode {input_mode!r} is not supported. Use 'linear_input'.")
        if direction not in (CUDNN_RNN_UNIDIRECTION, CUDNN_RNN_BIDIRECTION):
            raise ValueError(f"direction is {direction!r}, not unidirectional or bidirectional.")
        self.num_layers, self.num_units, self.direction = num_layers, num_units, direction
        self.num_dirs = 1 + (direction == CUDNN_RNN_BIDIRECTION)
        self._dropout, self._seed = dropout, seed
        self._kernel_initializer = kernel_initializer or tf.glorot_uniform_initializer(seed)
        self._bias_initializer = bias_initializer or tf.zeros_initializer()

    def state_shape(self, batch_size: Any) -> tuple[list[Any], ...]:
        shape = [self.num_layers * self.num_dirs, batch_size, self.num_units]
        return (shape, shape) if self.rnn_mode == "lstm" else (shape,)

    def _layout(self) -> Layout:
        return Layout(
            self.rnn_mode, self.num_layers, self.num_dirs, self.num_units, self.input_size
        )

    def build(self, input_shape: Any) -> None:
        if self.built:
            return
        self.input_size, units = int(tf.TensorShape(input_shape)[-1]), self.num_units
        depths, gates = self._layout().depths(), range(GATES[self.rnn_mode])
        shapes = [(units, size) for depth in depths for size in (depth, units) for _ in gates]

        def first_value(shape: Any, dtype: Any, partition_info: Any = None) -> Tensor:
            return cudnn.pack(
                [self._kernel_initializer(each, dtype=dtype) for each in shapes],
                [self._bias_initializer([units], dtype=dtype) for _ in shapes],
            )

        size = sum(rows * (columns + 1) for rows, columns in shapes)
        self.kernel = self.add_weight("opaque_kernel", [size], initializer=first_value)
        name = f"{self.kernel.op.name}_saveable"
        if all(x.name != name for x in tf.get_collection(tf.GraphKeys.SAVEABLE_OBJECTS)):
            with tf.init_scope():
                self.saveable = cudnn_weights.Saveable(self.kernel, self._layout(), self.scope_name)
            tf.add_to_collection(tf.GraphKeys.SAVEABLE_OBJECTS, self.saveable)
        self.built = True

    @plain_python
    def call(
        self,
        inputs: Tensor,
        initial_state: Any = None,
        sequence_lengths: Any = None,
        time_major: bool = True,
        training: Any = True,
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """The state is (h, c) for an LSTM, and otherwise (h,)."""
        arrange = tf.identity if time_major else transpose_batch_time
        x = arrange(inputs)
        zeros = (tf.zeros(shape, x.dtype) for shape in self.state_shape(tf.shape(x)[1]))
        first = list(map(arrange, initial_state) if initial_state else zeros)

        def dropout(x: Tensor) -> Tensor:
            rate = self._dropout * tf.cast(training, tf.float32)
            return tf.nn.dropout(x, seed=self._seed, rate=tf.cast(rate, x.dtype))

        between = tf.identity if training is False else dropout
        x, last = cudnn.run(self._layout(), self.kernel, x, first, sequence_lengths, between)
        return arrange(x), tuple(map(arrange, last))


class CudnnLSTM(_CudnnRNN):
    """Layers of LSTM."""

    rnn_mode = "lstm"


class CudnnGRU(_CudnnRNN):
    """Layers of GRU."""

    rnn_mode = "gru"


class CudnnRNNTanh(_CudnnRNN):
    """Plain recurrent layers with tanh."""

    rnn_mode = "rnn_tanh"


class CudnnRNNRelu(_CudnnRNN):
    """Plain recurrent layers with ReLU."""

    rnn_mode = "rnn_relu"
