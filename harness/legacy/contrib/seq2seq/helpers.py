"""Helpers, which choose a decoder's next input."""

import abc
from collections.abc import Callable
from typing import Any

from harness.compat import Tensor, tf
from harness.legacy.contrib.rnn.base import transpose_batch_time

_transpose_batch_time = transpose_batch_time
# Which sequences have finished, the next inputs, and the state.
Next = tuple[Tensor, Any, Any]


def _unstack_ta(inp: Tensor) -> Any:
    return tf.TensorArray(inp.dtype, tf.shape(inp)[0], element_shape=inp.shape[1:]).unstack(inp)


def _embedder(embedding: Any) -> Callable[[Tensor], Tensor]:
    found: Callable[[Tensor], Tensor] = (
        embedding if callable(embedding) else lambda ids: tf.nn.embedding_lookup(embedding, ids)
    )
    return found


def _draw(logits: Tensor, seed: int | None) -> Tensor:
    return tf.random.categorical(logits, 1, tf.int32, seed)[:, 0]


def _chance(probability: Tensor, size: Tensor, seed: int | None) -> Tensor:
    return tf.random_uniform([size], seed=seed) < probability


class Helper(abc.ABC):
    """The base of the helpers. A sample is one int32 a sequence, unless they say otherwise."""

    _batch_size: Any

    @property
    def batch_size(self) -> Tensor:
        return self._batch_size

    @property
    def sample_ids_shape(self) -> Any:
        return getattr(self, "_sample_ids_shape", tf.TensorShape([]))

    @property
    def sample_ids_dtype(self) -> Any:
        return getattr(self, "_sample_ids_dtype", tf.int32)

    @abc.abstractmethod
    def initialize(self, name: Any = None) -> tuple[Tensor, Any]: ...

    def sample(self, time: Tensor, outputs: Any, state: Any, name: Any = None) -> Tensor:
        return tf.argmax(outputs, -1, output_type=tf.int32)

    @abc.abstractmethod
    def next_inputs(
        self, time: Tensor, outputs: Any, state: Any, sample_ids: Any, name: Any = None
    ) -> Next: ...


class CustomHelper(Helper):
    """A helper made of three functions."""

    def __init__(
        self,
        initialize_fn: Any,
        sample_fn: Any,
        next_inputs_fn: Any,
        sample_ids_shape: Any = None,
        sample_ids_dtype: Any = None,
    ) -> None:
        self._initialize_fn, self._sample_fn = initialize_fn, sample_fn
        self._next_inputs_fn = next_inputs_fn
        self._sample_ids_shape = tf.TensorShape(sample_ids_shape or [])
        self._sample_ids_dtype = sample_ids_dtype or tf.int32

    def initialize(self, name: Any = None) -> tuple[Tensor, Any]:
        finished, inputs = self._initialize_fn()
        self._batch_size = tf.size(finished)
        return finished, inputs

    def sample(self, time: Tensor, outputs: Any, state: Any, name: Any = None) -> Tensor:
        return self._sample_fn(time=time, outputs=outputs, state=state)

    def next_inputs(
        self, time: Tensor, outputs: Any, state: Any, sample_ids: Any, name: Any = None
    ) -> Any:
        return self._next_inputs_fn(time=time, outputs=outputs, state=state, sample_ids=sample_ids)


class InferenceHelper(Helper):
    """A helper that feeds back whatever `sample_fn` makes of an output."""

    def __init__(
        self,
        sample_fn: Any,
        sample_shape: Any,
        sample_dtype: Any,
        start_inputs: Any,
        end_fn: Any,
        next_inputs_fn: Any = None,
    ) -> None:
        self._sample_fn, self._end_fn = sample_fn, end_fn
        self._sample_ids_shape, self._sample_ids_dtype = tf.TensorShape(sample_shape), sample_dtype
        self._start_inputs, self._next_inputs_fn = (
            tf.convert_to_tensor(start_inputs),
            next_inputs_fn,
        )
        self._batch_size = tf.shape(start_inputs)[0]

    def initialize(self, name: Any = None) -> tuple[Tensor, Any]:
        return tf.fill([self._batch_size], False), self._start_inputs

    def sample(self, time: Tensor, outputs: Any, state: Any, name: Any = None) -> Tensor:
        return self._sample_fn(outputs)

    def next_inputs(
        self, time: Tensor, outputs: Any, state: Any, sample_ids: Any, name: Any = None
    ) -> Next:
        return self._end_fn(sample_ids), (self._next_inputs_fn or tf.identity)(sample_ids), state


class GreedyEmbeddingHelper(Helper):
    """A helper that feeds back the likeliest token."""

    def __init__(self, embedding: Any, start_tokens: Any, end_token: Any) -> None:
        self._embedding_fn = _embedder(embedding)
        self._start_tokens = tf.convert_to_tensor(start_tokens, tf.int32)
        self._end_token = tf.convert_to_tensor(end_token, tf.int32)
        self._batch_size = tf.size(start_tokens)
        self._start_inputs = self._embedding_fn(self._start_tokens)

    def initialize(self, name: Any = None) -> tuple[Tensor, Any]:
        return tf.fill([self._batch_size], False), self._start_inputs

    def next_inputs(
        self, time: Tensor, outputs: Any, state: Any, sample_ids: Any, name: Any = None
    ) -> Next:
        return tf.equal(sample_ids, self._end_token), self._embedding_fn(sample_ids), state


class SampleEmbeddingHelper(GreedyEmbeddingHelper):
    """A helper that feeds back a drawn token."""

    def __init__(
        self,
        embedding: Any,
        start_tokens: Any,
        end_token: Any,
        softmax_temperature: Any = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(embedding, start_tokens, end_token)
        self._softmax_temperature = 1.0 if softmax_temperature is None else softmax_temperature
        self._seed = seed

    def sample(self, time: Tensor, outputs: Any, state: Any, name: Any = None) -> Tensor:
        return _draw(outputs / self._softmax_temperature, self._seed)


class TrainingHelper(Helper):
    """A helper that feeds the true inputs."""

    def __init__(
        self, inputs: Any, sequence_length: Any, time_major: bool = False, name: Any = None
    ) -> None:
        self.inputs = tf.nest.map_structure(tf.convert_to_tensor, inputs)
        if isinstance(inputs, list):  # Of numbers, and not a structure.
            self.inputs = tf.convert_to_tensor(inputs)
        steps = (
            self.inputs if time_major else tf.nest.map_structure(transpose_batch_time, self.inputs)
        )
        self._input_tas = tf.nest.map_structure(_unstack_ta, steps)
        self._zero_inputs = tf.nest.map_structure(lambda x: tf.zeros_like(x[0]), steps)
        self.sequence_length = self._sequence_length = tf.convert_to_tensor(sequence_length)
        self._batch_size = tf.size(sequence_length)

    def initialize(self, name: Any = None) -> tuple[Tensor, Any]:
        return self._at(0)

    def next_inputs(
        self, time: Tensor, outputs: Any, state: Any, sample_ids: Any = None, name: Any = None
    ) -> Next:
        return *self._at(time + 1), state

    def _at(self, time: Any) -> tuple[Tensor, Any]:
        finished = time >= tf.to_int32(self._sequence_length)
        return finished, tf.cond(
            tf.reduce_all(finished),
            lambda: self._zero_inputs,
            lambda: tf.nest.map_structure(lambda array: array.read(time), self._input_tas),
        )


class ScheduledEmbeddingTrainingHelper(TrainingHelper):
    """A helper that feeds a drawn token at times. Elsewhere the sample is -1."""

    def __init__(
        self,
        inputs: Any,
        sequence_length: Any,
        embedding: Any,
        sampling_probability: Any,
        time_major: bool = False,
        seed: int | None = None,
        scheduling_seed: int | None = None,
        name: Any = None,
    ) -> None:
        super().__init__(inputs, sequence_length, time_major)
        self._embedding_fn, self._sampling_probability = _embedder(embedding), sampling_probability
        self._seed, self._scheduling_seed = seed, scheduling_seed

    def sample(self, time: Tensor, outputs: Any, state: Any, name: Any = None) -> Tensor:
        chosen = _chance(self._sampling_probability, self.batch_size, self._scheduling_seed)
        return tf.where_v2(chosen, _draw(outputs, self._seed), -1)

    def next_inputs(
        self, time: Tensor, outputs: Any, state: Any, sample_ids: Any = None, name: Any = None
    ) -> Next:
        finished, true = self._at(time + 1)
        drawn = self._embedding_fn(tf.maximum(sample_ids, 0))
        return finished, tf.where(sample_ids >= 0, drawn, true), state


class ScheduledOutputTrainingHelper(TrainingHelper):
    """A helper that feeds the decoder's own output at times. The sample tells where."""

    def __init__(
        self,
        inputs: Any,
        sequence_length: Any,
        sampling_probability: Any,
        time_major: bool = False,
        seed: int | None = None,
        next_inputs_fn: Any = None,
        auxiliary_inputs: Any = None,
        name: Any = None,
    ) -> None:
        if auxiliary_inputs is not None:
            inputs = tf.concat([inputs, auxiliary_inputs], -1)
        super().__init__(inputs, sequence_length, time_major)
        self._sampling_probability, self._seed = sampling_probability, seed
        self._next_inputs_fn = next_inputs_fn or tf.identity

    def sample(self, time: Tensor, outputs: Any, state: Any, name: Any = None) -> Tensor:
        return tf.to_int32(_chance(self._sampling_probability, self.batch_size, self._seed))

    def next_inputs(
        self, time: Tensor, outputs: Any, state: Any, sample_ids: Any = None, name: Any = None
    ) -> Next:
        finished, true = self._at(time + 1)
        own = self._next_inputs_fn(outputs)
        with_auxiliary = tf.concat([own, true[..., int(own.shape[-1]) :]], -1)
        return finished, tf.where(sample_ids > 0, with_auxiliary, true), state
