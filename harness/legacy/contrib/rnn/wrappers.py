"""Cells that add to another cell."""

from typing import Any

from harness.compat import Tensor, tf
from harness.legacy.contrib.rnn.base import Cell, _linear, plain_python, width

Step = tuple[Tensor, Any]


class _Wrapper(Cell):
    def __init__(self, cell: Any, output_size: Any = None, reuse: Any = None) -> None:
        super().__init__(cell.state_size, output_size or cell.output_size, reuse)
        self._cell = cell

    def zero_state(self, batch_size: Any, dtype: Any) -> Any:
        return self._cell.zero_state(batch_size, dtype)


class OutputProjectionWrapper(_Wrapper):
    """A cell with a dense layer after it."""

    def __init__(
        self, cell: Any, output_size: int, activation: Any = None, reuse: Any = None
    ) -> None:
        super().__init__(cell, output_size, reuse)
        self._activation = activation or tf.identity

    @plain_python
    def call(self, inputs: Tensor, state: Any) -> Step:
        output, state = self._cell(inputs, state)
        return self._activation(_linear(output, self.output_size, True)), state


class InputProjectionWrapper(_Wrapper):
    """A cell with a dense layer before it."""

    def __init__(
        self,
        cell: Any,
        num_proj: int,
        activation: Any = None,
        input_size: Any = None,
        reuse: Any = None,
    ) -> None:
        super().__init__(cell, reuse=reuse)
        self._num_proj, self._activation = num_proj, activation or tf.identity

    @plain_python
    def call(self, inputs: Tensor, state: Any) -> Any:
        return self._cell(self._activation(_linear(inputs, self._num_proj, True)), state)


class EmbeddingWrapper(_Wrapper):
    """A cell that takes ids."""

    def __init__(
        self,
        cell: Any,
        embedding_classes: int,
        embedding_size: int,
        initializer: Any = None,
        reuse: Any = None,
    ) -> None:
        super().__init__(cell, reuse=reuse)
        self._shape, self._initializer = (embedding_classes, embedding_size), initializer

    @plain_python
    def call(self, inputs: Tensor, state: Any) -> Any:
        unit_variance = tf.random_uniform_initializer(-(3**0.5), 3**0.5)
        start = self._initializer or tf.get_variable_scope().initializer or unit_variance
        table = tf.get_variable("embedding", self._shape, tf.nest.flatten(state)[0].dtype, start)
        return self._cell(tf.nn.embedding_lookup(table, tf.reshape(inputs, [-1])), state)


class CompiledWrapper(_Wrapper):
    """A cell that asked for XLA, and runs without."""

    def __init__(self, cell: Any, compile_stateful: bool = False) -> None:
        super().__init__(cell)

    def __call__(self, inputs: Tensor, state: Any, scope: Any = None) -> Any:
        return self._cell(inputs, state, scope=scope)


class HighwayWrapper(_Wrapper):
    """A cell whose input passes it by, through a gate."""

    def __init__(
        self, cell: Any, couple_carry_transform_gates: bool = True, carry_bias_init: float = 1.0
    ) -> None:
        super().__init__(cell)
        self._is_coupled, self._carry_bias = couple_carry_transform_gates, carry_bias_init

    def __call__(self, inputs: Any, state: Any, scope: Any = None) -> Step:
        def mix(x: Tensor, y: Tensor) -> Tensor:
            def gate(name: str, bias: float) -> Tensor:
                kernel = tf.get_variable(f"{name}_w", [width(x), width(x)])
                start = tf.constant_initializer(bias)
                offset = tf.get_variable(f"{name}_b", [width(x)], initializer=start)
                return tf.sigmoid(tf.nn.xw_plus_b(x, kernel, offset))

            carry = gate("carry", self._carry_bias)
            passed = 1 - carry if self._is_coupled else gate("transform", -self._carry_bias)
            return x * carry + y * passed

        outputs, state = self._cell(inputs, state, scope=scope)
        return tf.nest.map_structure(mix, inputs, outputs), state


class AttentionCellWrapper(Cell):
    """A cell that attends to its own last `attn_length` outputs."""

    def __init__(
        self,
        cell: Any,
        attn_length: int,
        attn_size: int | None = None,
        attn_vec_size: int | None = None,
        input_size: int | None = None,
        state_is_tuple: bool = True,
        reuse: Any = None,
    ) -> None:
        size = attn_size or cell.output_size
        sizes = (cell.state_size, size, size * attn_length)
        super().__init__(sizes if state_is_tuple else sum(sizes), size, reuse)
        self._cell, self._length, self._is_tuple = cell, attn_length, state_is_tuple
        self._key_size, self._input_size = attn_vec_size or size, input_size

    @plain_python
    def call(self, inputs: Tensor, state: Any) -> Step:
        size, length = self.output_size, self._length
        if not self._is_tuple:
            state = tf.split(state, [self._cell.state_size, size, size * length], 1)
        inner, context, past = state
        past = tf.reshape(past, [-1, length, size])
        mixed = _linear([inputs, context], self._input_size or width(inputs), True)
        output, inner = self._cell(mixed, inner)
        with tf.variable_scope("attention"):
            kernel = tf.get_variable("attn_w", [1, 1, size, self._key_size])
            vector = tf.get_variable("attn_v", [self._key_size])
            keys = tf.tensordot(past, kernel[0, 0], 1)
            scores = vector * tf.tanh(keys + _linear(inner, self._key_size, True)[:, None])
            context = tf.reduce_sum(tf.nn.softmax(tf.reduce_sum(scores, 2))[..., None] * past, 1)
        with tf.variable_scope("attn_output_projection"):
            output = _linear([output, context], size, True)
        past = tf.reshape(tf.concat([past[:, 1:], output[:, None]], 1), [-1, length * size])
        state = (inner, context, past)
        return output, state if self._is_tuple else tf.concat(state, 1)
