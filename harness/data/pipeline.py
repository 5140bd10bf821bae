"""Builds the tf.data pipeline that parses a `Reader`'s batches and feeds them to the graph."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.compat import Tensor, tf, timestamp
from harness.data import shuffle
from harness.data.corruption import CorruptRecordLimit
from harness.data.formats.tfrecord import CorruptRecord
from harness.data.input import Decoder
from harness.data.reader import Reader
from harness.data.schema import Feature, Schema
from harness.data.streams import Position
from harness.errors import HarnessError

_PREFETCHED_BATCHES, _STAGED_BATCHES = 4, 2
_GPU = "/gpu:0"
_TYPES = {"int64": tf.int64, "float": tf.float32, "bytes": tf.string}

_plain = tf.autograph.experimental.do_not_convert


@dataclass(frozen=True)
class Feed:
    """The output tensors of an input pipeline, and the op that initializes its iterator.

    Besides a batch's features, they give its number of examples, the data position after it, and
    the time that the step waited for it.
    """

    features: dict[str, Tensor]
    examples: Tensor
    # False if a record failed to decode and may not be skipped. `Reader.failure` has the error.
    usable: Tensor
    position: Tensor
    wait_seconds: Tensor
    initializer: Tensor


@dataclass(frozen=True)
class Decoding:
    """A model's function that decodes one record, with the settings for running it in tf.data.

    Attributes:
        decode: Maps a record's parsed features, and a seed for stateless random ops, to features.
        corrupt_limit: Decides whether a record that fails to decode is skipped or is an error.
        threads: How many records are decoded in parallel.
        rank: This process's rank, which goes into the seeds so that ranks augment differently.
    """

    decode: Decoder
    corrupt_limit: CorruptRecordLimit
    threads: int
    rank: int


class _Parsed(NamedTuple):
    features: dict[str, Tensor]
    examples: Tensor
    usable: Tensor
    position: Tensor


def feed(
    reader: Reader, schema: Schema, decoding: Decoding | None, training: bool, on_gpu: bool = False
) -> Feed:
    """Builds the tf.data pipeline for a reader in the default graph, and returns its tensors.

    Args:
        reader: Provides batches of serialized records.
        schema: The features to parse.
        decoding: How to decode each record after parsing, or None to only parse.
        training: Whether this is the training input, which never drops a batch.
        on_gpu: Whether to copy the next batches to the GPU while a step runs.
    """
    options = tf.data.Options()
    # Otherwise reading would queue behind the step's ops.
    options.threading.private_threadpool_size = decoding.threads if decoding else 1
    options.threading.max_intra_op_parallelism = 1
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    with tf.device("/cpu:0"):
        dataset = _decoded(reader, schema, decoding) if decoding else _parsed(reader, schema)
        if not training:  # In training, every rank must take a step for every batch.
            dataset = dataset.filter(_plain(lambda batch: batch.examples > 0))
        dataset = dataset.prefetch(_PREFETCHED_BATCHES).with_options(options)
        asked = timestamp()
    with tf.device(_GPU if on_gpu else "/cpu:0"):
        if on_gpu:
            dataset = dataset.apply(tf.data.experimental.copy_to_device(_GPU))
            dataset = dataset.prefetch(_STAGED_BATCHES)
        iterator = tf.data.make_initializable_iterator(dataset)
        with tf.control_dependencies([asked]):
            features, examples, usable, position = iterator.get_next()
        with tf.control_dependencies([examples]), tf.device("/cpu:0"):
            waited = timestamp() - asked
        # Holding the step back keeps its own ops out of the measured wait.
        with tf.control_dependencies([waited]):
            features = {name: tf.identity(value, name) for name, value in features.items()}
    return Feed(features, examples, usable, position, waited, iterator.initializer)


def _strings(values: list[Any]) -> NDArray[Any]:
    return np.array(values, dtype=object)  # NumPy's own type would drop trailing zero bytes.


def _parser(feature: Feature) -> Any:
    if feature.sparse:
        return tf.io.VarLenFeature(_TYPES[feature.kind])
    if feature.length is None:
        return tf.io.FixedLenSequenceFeature([], _TYPES[feature.kind], allow_missing=True)
    default = None if feature.default is None else [feature.default] * feature.length.value
    return tf.io.FixedLenFeature([feature.length.value], _TYPES[feature.kind], default)


def _parse(records: Tensor, schema: Schema, batched: bool) -> dict[str, Tensor]:
    layout = {feature.name: _parser(feature) for feature in schema.features}
    parsed = (tf.io.parse_example if batched else tf.io.parse_single_example)(records, layout)
    for feature in schema.features:
        value = parsed[feature.name]
        if feature.raw:
            value = tf.io.decode_raw(value[..., 0], feature.raw.dtype)
            parsed[feature.name] = tf.reshape(value, [-1] * batched + [feature.raw.count])
        elif feature.kind == "int64" and not feature.sparse:
            parsed[feature.name] = tf.cast(value, tf.int32)
    return dict(parsed)


def _parsed(reader: Reader, schema: Schema) -> Any:
    def generate() -> Iterator[tuple[NDArray[Any], list[int]]]:
        for records, position, _ in reader:
            yield _strings([record.payload for record in records]), list(position)

    def parse(records: Tensor, position: Tensor) -> _Parsed:
        features = _parse(records, schema, batched=True)
        return _Parsed(features, tf.size(records), tf.constant(True), position)

    shapes = ([None], [len(Position._fields)])
    dataset = tf.data.Dataset.from_generator(generate, (tf.string, tf.int64), shapes)
    return dataset.map(_plain(parse))


def _decoded(reader: Reader, schema: Schema, decoding: Decoding) -> Any:
    """Returns a Dataset of the reader's batches, with each record parsed and decoded by itself.

    `schema` gives the features to parse, and `decoding` the model's function, such as one that
    decodes and crops an image. A record on which that fails is dropped from its batch, and counts
    as corrupt. If all fail, the batch holds one example of zeros, and its `examples` is 0.
    """

    def generate() -> Iterator[tuple[Any, ...]]:
        for records, position, _ in reader:
            payloads, paths, offsets = zip(*records, strict=True)
            # Each record's randomness follows from where the stream stands.
            seeds = shuffle.hash_of(*position, decoding.rank, np.arange(len(records)))
            names = _strings([path.encode(errors="backslashreplace") for path in paths])
            keys = seeds.view(np.int32).reshape(-1, 2)
            yield _strings(list(payloads)), keys, names, list(offsets), list(position)

    def report(payloads: Any, paths: Any, offsets: Any, survivors: Any) -> bool:
        try:
            for lost in sorted(set(range(len(payloads))) - set(survivors - 1)):
                cause = f"{schema.describe(payloads[lost])} cannot be decoded"
                decoding.corrupt_limit(
                    CorruptRecord(paths[lost].decode(), int(offsets[lost]), cause)
                )
        except HarnessError as error:
            reader.failure = reader.failure or error
            return False
        return True

    def decode_one(number: Tensor, record: Tensor, key: Tensor) -> tuple[Tensor, Any]:
        return number, dict(decoding.decode(_parse(record, schema, batched=False), key))

    def decode_batch(
        records: Tensor, keys: Tensor, paths: Tensor, offsets: Tensor, position: Tensor
    ) -> Any:
        def finish(survivors: Tensor, features: dict[str, Tensor]) -> _Parsed:
            examples = tf.math.count_nonzero(survivors, dtype=tf.int32)
            usable = tf.cond(
                tf.equal(examples, count),
                lambda: tf.constant(True),
                lambda: tf.py_func(report, [records, paths, offsets, survivors], tf.bool),
            )
            return _Parsed(features, examples, tf.reshape(usable, []), position)

        count = tf.size(records)
        each = tf.data.Dataset.from_tensor_slices((tf.range(count) + 1, records, keys))
        each = each.map(_plain(decode_one), decoding.threads, deterministic=True).ignore_errors()
        zeros = tf.nest.map_structure(
            lambda spec: tf.zeros(spec.shape, spec.dtype), each.element_spec
        )
        # Padding comes last, so `take` reaches it only if no record survives.
        batches = each.batch(tf.cast(count, tf.int64))
        batches = batches.concatenate(tf.data.Dataset.from_tensors(zeros).batch(1))
        return batches.take(1).map(_plain(finish))

    types = (tf.string, tf.int32, tf.string, tf.int64, tf.int64)
    shapes = ([None], [None, 2], [None], [None], [len(Position._fields)])
    return tf.data.Dataset.from_generator(generate, types, shapes).flat_map(_plain(decode_batch))
