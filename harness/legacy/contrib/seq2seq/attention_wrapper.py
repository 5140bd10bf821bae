"""`AttentionWrapper`: a cell that attends to a memory."""

from typing import Any, NamedTuple

from harness.compat import Tensor, tf
from harness.legacy.contrib.rnn.base import plain_python


class AttentionWrapperState(NamedTuple):
    """The state of an `AttentionWrapper`. With several mechanisms, the last three are tuples."""

    cell_state: Any
    attention: Tensor
    time: Tensor
    alignments: Any
    alignment_history: Any
    attention_state: Any

    def clone(self, **changes: Any) -> Any:
        """A copy with some fields replaced. The new tensors take the known sizes of the old."""

        def alike(old: Any, new: Any) -> Any:
            are_tensors = isinstance(old, tf.Tensor) and isinstance(new, tf.Tensor)
            return tf.ensure_shape(new, old.shape) if are_tensors else new

        return tf.nest.map_structure(alike, self, self._replace(**changes))


def _compute_attention(
    attention_mechanism: Any, cell_output: Tensor, attention_state: Any, attention_layer: Any
) -> tuple[Tensor, Tensor, Any]:
    alignments, state = attention_mechanism(cell_output, state=attention_state)
    attention = tf.matmul(alignments[:, None], attention_mechanism.values)[:, 0]
    if attention_layer is not None:
        attention = attention_layer(tf.concat([cell_output, attention], 1))
    return attention, alignments, state


def _several(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, list | tuple) else (value,)


class AttentionWrapper(tf.nn.rnn_cell.RNNCell):
    """A cell whose input includes the last step's attention, from one mechanism or a list."""

    def __init__(
        self,
        cell: Any,
        attention_mechanism: Any,
        attention_layer_size: Any = None,
        alignment_history: bool = False,
        cell_input_fn: Any = None,
        output_attention: bool = True,
        initial_cell_state: Any = None,
        name: str | None = None,
        attention_layer: Any = None,
        attention_fn: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(name=name, dtype=dtype)
        self._cell, self._is_multi = cell, isinstance(attention_mechanism, list | tuple)
        self._attention_mechanisms = mechanisms = _several(attention_mechanism)
        layers = None if attention_layer is None else _several(attention_layer)
        if attention_layer_size is not None:
            if layers:
                raise ValueError("Give attention_layer_size or attention_layer, and not both.")
            options = {"name": "attention_layer", "use_bias": False, "dtype": mechanisms[0].dtype}
            layers = tuple(tf.layers.Dense(x, **options) for x in _several(attention_layer_size))
        self._attention_layers = layers
        sizes = [int(mechanism.values.shape[-1]) for mechanism in mechanisms]
        if layers:
            sizes = [
                int(layer.compute_output_shape([None, cell.output_size + size])[-1])
                for layer, size in zip(layers, sizes, strict=True)
            ]
        self._attention_layer_size = sum(sizes)
        self._cell_input_fn = cell_input_fn or (lambda x, attention: tf.concat([x, attention], -1))
        self._attention_fn = attention_fn or _compute_attention
        self._output_attention, self._alignment_history = output_attention, alignment_history
        self._first_cell_state: Any = lambda: initial_cell_state  # Keras would wrap a structure.

    def _item_or_tuple(self, values: Any) -> Any:
        return tuple(values) if self._is_multi else next(iter(values))

    @property
    def output_size(self) -> Any:
        return self._attention_layer_size if self._output_attention else self._cell.output_size

    @property
    def state_size(self) -> Any:
        sizes = [mechanism.alignments_size for mechanism in self._attention_mechanisms]
        return AttentionWrapperState(
            self._cell.state_size,
            self._attention_layer_size,
            tf.TensorShape([]),
            self._item_or_tuple(sizes),
            self._item_or_tuple(size if self._alignment_history else () for size in sizes),
            self._item_or_tuple(mechanism.state_size for mechanism in self._attention_mechanisms),
        )

    def zero_state(self, batch_size: Any, dtype: Any) -> Any:
        def history(first: Tensor) -> Any:
            return tf.TensorArray(dtype, 0, dynamic_size=True, element_shape=first.shape)

        mechanisms, given = self._attention_mechanisms, self._first_cell_state()
        alignments = [mechanism.initial_alignments(batch_size, dtype) for mechanism in mechanisms]
        return AttentionWrapperState(
            self._cell.zero_state(batch_size, dtype) if given is None else given,
            tf.zeros([batch_size, self._attention_layer_size], dtype),
            tf.zeros([], tf.int32),
            self._item_or_tuple(alignments),
            self._item_or_tuple(history(x) if self._alignment_history else () for x in alignments),
            self._item_or_tuple(x.initial_state(batch_size, dtype) for x in mechanisms),
        )

    @plain_python
    def call(self, inputs: Any, state: Any) -> tuple[Tensor, Any]:
        if not isinstance(state, AttentionWrapperState):
            raise TypeError("The state must be zero_state(...), or its clone(cell_state=...).")
        output, cell_state = self._cell(
            self._cell_input_fn(inputs, state.attention), state.cell_state
        )
        earlier, histories = (
            x if self._is_multi else [x] for x in (state.attention_state, state.alignment_history)
        )
        mechanisms = self._attention_mechanisms
        layers = self._attention_layers or [None] * len(mechanisms)
        results = map(self._attention_fn, mechanisms, [output] * len(layers), earlier, layers)
        attentions, alignments, states = zip(*results, strict=True)
        if self._alignment_history:
            histories = [x.write(state.time, y) for x, y in zip(histories, alignments, strict=True)]
        attention = tf.concat(attentions, 1)
        per_mechanism = map(self._item_or_tuple, (alignments, histories, states))
        state = AttentionWrapperState(cell_state, attention, state.time + 1, *per_mechanism)
        return attention if self._output_attention else output, state
