"""Bidirectional layers, each of which reads both directions of the one below."""

from collections.abc import Callable, Sequence
from typing import Any

from harness.compat import Tensor, tf

Stacked = tuple[Any, tuple[Any, ...], tuple[Any, ...]]


def stack_bidirectional_rnn(
    cells_fw: Sequence[Any],
    cells_bw: Sequence[Any],
    inputs: Sequence[Tensor],
    initial_states_fw: Any = None,
    initial_states_bw: Any = None,
    dtype: Any = None,
    sequence_length: Any = None,
    scope: Any = None,
) -> Stacked:
    def layer(cells: Any, x: Any, states: Any) -> Any:
        own = tf.get_variable_scope()
        return tf.nn.static_bidirectional_rnn(*cells, x, *states, dtype, sequence_length, own)

    return _stack(layer, inputs, scope, cells_fw, cells_bw, initial_states_fw, initial_states_bw)


def stack_bidirectional_dynamic_rnn(
    cells_fw: Sequence[Any],
    cells_bw: Sequence[Any],
    inputs: Tensor,
    initial_states_fw: Any = None,
    initial_states_bw: Any = None,
    dtype: Any = None,
    sequence_length: Any = None,
    parallel_iterations: int | None = None,
    time_major: bool = False,
    scope: Any = None,
    swap_memory: bool = False,
) -> Stacked:
    def layer(cells: Any, x: Tensor, states: Any) -> Any:
        outputs, states = tf.nn.bidirectional_dynamic_rnn(
            *cells, x, sequence_length, *states, dtype, parallel_iterations, swap_memory, time_major
        )
        return tf.concat(outputs, 2), *states

    return _stack(layer, inputs, scope, cells_fw, cells_bw, initial_states_fw, initial_states_bw)


def _stack(layer: Callable[..., Any], x: Any, scope: Any, *by_layer: Any) -> Stacked:
    """`by_layer` is the two directions' cells, and then their first states."""
    finals = []
    columns = (column or [None] * len(by_layer[0]) for column in by_layer)
    with tf.variable_scope(scope or "stack_bidirectional_rnn"):
        for number, row in enumerate(zip(*columns, strict=True)):
            with tf.variable_scope(f"cell_{number}"):
                x, *states = layer(row[:2], x, row[2:])
            finals.append(states)
    forward, backward = zip(*finals, strict=True)
    return x, forward, backward
