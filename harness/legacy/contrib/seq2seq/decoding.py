"""`dynamic_decode`, the loop that runs a decoder, and the decoder that a helper drives."""

import abc
from typing import Any, NamedTuple

from harness.compat import Tensor, tf
from harness.legacy.contrib.rnn.base import transpose_batch_time


class Decoder(abc.ABC):
    """The base of the decoders. Each also has `batch_size`, `output_size` and `output_dtype`."""

    @property
    def tracks_own_finished(self) -> bool:
        return False

    @abc.abstractmethod
    def initialize(self, name: Any = None) -> Any:
        """Which sequences have finished, the first inputs, and the first state."""

    @abc.abstractmethod
    def step(self, time: Tensor, inputs: Any, state: Any, name: Any = None) -> Any:
        """The outputs, the next state, the next inputs, and which sequences have finished."""

    def finalize(self, outputs: Any, final_state: Any, sequence_lengths: Tensor) -> Any:
        return outputs, final_state


class BasicDecoderOutput(NamedTuple):
    """What a `BasicDecoder` emits."""

    rnn_output: Any
    sample_id: Any


class BasicDecoder(Decoder):
    """A cell, an optional layer on its outputs, and a helper."""

    def __init__(
        self, cell: Any, helper: Any, initial_state: Any, output_layer: Any = None
    ) -> None:
        self._cell, self._helper = cell, helper
        self._initial_state, self._output_layer = initial_state, output_layer

    @property
    def batch_size(self) -> Tensor:
        return self._helper.batch_size

    def _rnn_output_size(self) -> Any:
        if self._output_layer is None:
            return self._cell.output_size
        batched = tf.nest.map_structure(
            lambda size: tf.TensorShape([None]).concatenate(size), self._cell.output_size
        )
        shapes = self._output_layer.compute_output_shape(batched)
        return tf.nest.map_structure(lambda shape: shape[1:], shapes)

    @property
    def output_size(self) -> Any:
        return BasicDecoderOutput(self._rnn_output_size(), self._helper.sample_ids_shape)

    @property
    def output_dtype(self) -> Any:
        dtype = tf.nest.flatten(self._initial_state)[0].dtype
        types = tf.nest.map_structure(lambda _: dtype, self._rnn_output_size())
        return BasicDecoderOutput(types, self._helper.sample_ids_dtype)

    def initialize(self, name: Any = None) -> Any:
        return *self._helper.initialize(), self._initial_state

    def step(self, time: Tensor, inputs: Any, state: Any, name: Any = None) -> Any:
        outputs, state = self._cell(inputs, state)
        outputs = outputs if self._output_layer is None else self._output_layer(outputs)
        now = {"time": time, "outputs": outputs, "state": state}
        sample_ids = self._helper.sample(**now)
        finished, inputs, state = self._helper.next_inputs(**now, sample_ids=sample_ids)
        return BasicDecoderOutput(outputs, sample_ids), state, inputs, finished


def dynamic_decode(
    decoder: Any,
    output_time_major: bool = False,
    impute_finished: bool = False,
    maximum_iterations: Any = None,
    parallel_iterations: int = 32,
    swap_memory: bool = False,
    scope: Any = None,
) -> tuple[Any, Any, Tensor]:
    """Steps until every sequence has finished. Returns the outputs, the state and the lengths."""
    each = tf.nest.map_structure

    def new_array(size: Any, dtype: Any) -> Any:
        batch = tf.get_static_value(tf.convert_to_tensor(decoder.batch_size))
        is_static = not tf.is_tensor(size)
        shape = tf.TensorShape([batch]).concatenate(size) if is_static else None
        return tf.TensorArray(dtype, 0, dynamic_size=True, element_shape=shape)

    def step(time: Tensor, arrays: Any, state: Any, inputs: Any, ended: Any, lengths: Any) -> Any:
        def held(new: Any, old: Any) -> Any:
            if isinstance(old, tf.TensorArray) or old.shape.rank == 0:
                return new
            return tf.ensure_shape(tf.where(ended, old, new), old.shape)

        outputs, next_state, inputs, finished = decoder.step(time, inputs, state)
        if not decoder.tracks_own_finished:
            finished = tf.logical_or(finished, ended)
        if impute_finished:
            outputs = each(lambda x: tf.where(ended, tf.zeros_like(x), x), outputs)
            next_state = each(held, next_state, state)
        lengths = tf.where(ended, lengths, tf.zeros_like(lengths) + time + 1)
        arrays = each(lambda array, x: array.write(time, x), arrays, outputs)
        return time + 1, arrays, next_state, inputs, finished, lengths

    with tf.variable_scope(scope, "decoder"):
        finished, inputs, state = decoder.initialize()
        arrays = each(new_array, decoder.output_size, decoder.output_dtype)
        _, arrays, state, _, _, lengths = tf.while_loop(
            lambda *loop: ~tf.reduce_all(loop[4]),
            step,
            (tf.constant(0), arrays, state, inputs, finished, tf.zeros_like(finished, tf.int32)),
            parallel_iterations=parallel_iterations,
            swap_memory=swap_memory,
            maximum_iterations=maximum_iterations,
        )
        outputs, state = decoder.finalize(each(lambda array: array.stack(), arrays), state, lengths)
        return outputs if output_time_major else each(transpose_batch_time, outputs), state, lengths


def sequence_loss(
    logits: Tensor,
    targets: Tensor,
    weights: Tensor,
    average_across_timesteps: bool = True,
    average_across_batch: bool = True,
    sum_over_timesteps: bool = False,
    sum_over_batch: bool = False,
    softmax_loss_function: Any = None,
    name: str | None = None,
) -> Tensor:
    """An average divides by the sum of the weights, and a sum by the count of those not 0."""
    averaged = [
        n for n, is_on in enumerate((average_across_batch, average_across_timesteps)) if is_on
    ]
    summed = [n for n, is_on in enumerate((sum_over_batch, sum_over_timesteps)) if is_on]
    if averaged and summed:
        raise ValueError("Turn off both average_across arguments to use a sum_over one.")
    with tf.name_scope(name, "sequence_loss"):
        loss_of = softmax_loss_function or tf.nn.sparse_softmax_cross_entropy_with_logits
        rows = tf.reshape(logits, [-1, tf.shape(logits)[2]])
        losses = loss_of(labels=tf.reshape(targets, [-1]), logits=rows) * tf.reshape(weights, [-1])
        losses = tf.reshape(losses, tf.shape(logits)[:2])
        if not (axes := averaged or summed):
            return losses
        shares = weights if averaged else tf.cast(tf.not_equal(weights, 0), losses.dtype)
        return tf.div_no_nan(tf.reduce_sum(losses, axes), tf.reduce_sum(shares, axes))
