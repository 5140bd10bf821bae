"""What the recurrent cells share."""

from collections.abc import Callable
from typing import Any

from harness.compat import Tensor, tf

LSTMStateTuple = tf.nn.rnn_cell.LSTMStateTuple
LayerRNNCell = tf.nn.rnn_cell.LSTMCell.__base__
# Keras would rewrite each `call` with AutoGraph, which takes long and has nothing to find.
plain_python = tf.autograph.experimental.do_not_convert


class Cell(tf.nn.rnn_cell.RNNCell):
    """A cell whose sizes are known when it is made."""

    def __init__(self, state_size: Any, output_size: Any, reuse: Any = None, **layer: Any) -> None:
        super().__init__(_reuse=reuse, **layer)
        # Keras would track and wrap a structure.
        self._sizes: Callable[[], Any] = lambda: (state_size, output_size)

    @property
    def state_size(self) -> Any:
        return self._sizes()[0]

    @property
    def output_size(self) -> Any:
        return self._sizes()[1]


def width(x: Tensor) -> int:
    return int(x.shape[-1])


def _linear(
    args: Any,
    output_size: int,
    bias: bool,
    bias_initializer: Any = None,
    kernel_initializer: Any = None,
) -> Tensor:
    """A dense layer over tensors side by side, with its variables in the current scope."""
    joined = tf.concat(tf.nest.flatten(args), 1)
    shape = [width(joined), output_size]
    product = tf.matmul(joined, tf.get_variable("kernel", shape, joined.dtype, kernel_initializer))
    if not bias:
        return product
    start = bias_initializer or tf.zeros_initializer()
    offset = tf.get_variable("bias", [output_size], joined.dtype, start, partitioner=None)
    return tf.nn.bias_add(product, offset)


class _Linear:
    """`_linear`, whose variables are made once and used by each call."""

    def __init__(self, args: Any, output_size: int, build_bias: bool, **initializers: Any) -> None:
        self._scope, self._rest = tf.get_variable_scope(), (output_size, build_bias)
        _linear(args, *self._rest, **initializers)

    def __call__(self, args: Any) -> Tensor:
        with tf.variable_scope(self._scope, reuse=True, auxiliary_name_scope=False):
            return _linear(args, *self._rest)


def transpose_batch_time(x: Tensor) -> Tensor:
    rank = x.shape.rank
    if rank is None:
        return tf.transpose(x, tf.concat([[1, 0], tf.range(2, tf.rank(x))], 0))
    return x if rank < 2 else tf.transpose(x, [1, 0, *range(2, rank)])
