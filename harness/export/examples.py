"""Reads real examples for calibrating and validating an export, in batches of one example."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from harness.compat import tf
from harness.data import pipeline, shuffle
from harness.data.corruption import CorruptRecordLimit
from harness.data.input import Input
from harness.data.reader import Reader
from harness.data.sources import open_source
from harness.data.streams import Batches, Position, Share
from harness.errors import InputError
from harness.export import input_files
from harness.export.graph import editable as graphs
from harness.export.graph.editable import Arrays
from harness.export.options import ExportOptions
from harness.export.sources.base import ExportSource
from harness.spec import ToInputs

_HELD_OUT_SHARE = 5


def read(options: ExportOptions, source: ExportSource) -> tuple[list[Arrays], list[Arrays]]:
    """Returns the examples to calibrate on, and the held-out examples to measure the error on.

    `options` names the files, and `source` is the model whose inputs they are read for. Each
    example is a batch of one. Without --validation_files, a fifth of the examples from
    --calibration_files are held out. A list is empty if no flag gives examples for it.
    """
    held_out, most = [], options.calibration_examples
    if options.validation_files:
        place, count = options.validation_files, options.validation_examples
        held_out = _read(source, "--validation_files", place, count, held_out=True)
    if not options.calibration_files:
        return [], held_out
    spare = 0 if held_out else -(-most // (_HELD_OUT_SHARE - 1))
    sampled = _read(source, "--calibration_files", options.calibration_files, most + spare)
    if held_out:
        return sampled, held_out
    if len(sampled) < 2:
        raise InputError(
            "--calibration_files holds only one example, but at least two are needed: one to "
            "calibrate on and one to measure the error on. Add more examples, or pass "
            "--validation_files."
        )
    spare = max(1, len(sampled) // _HELD_OUT_SHARE)
    return sampled[spare:], sampled[:spare]


def _read(
    source: ExportSource, flag: str, place: str, most: int, held_out: bool = False
) -> list[Arrays]:
    """Returns up to `most` distinct examples, sampled from all over the files at `place`.

    Args:
        source: The model whose inputs to read. Each example is returned as a batch of one.
        flag: The flag that gave `place`, for error messages.
        place: A file of input values, or for a built-in model, its images or record files.
        most: The largest number of examples to return.
        held_out: Whether to read the validation records of a data set, and not its training
            records.
    """
    serving = source.serving
    if serving is None or Path(place).suffix in input_files.ARRAY_SUFFIXES:
        rows = input_files.examples(source.inputs, place, flag)
        return [rows[number] for number in _spread(len(rows))[:most]]
    if serving.predictor and (paths := serving.predictor.find(place)):
        return list(serving.predictor.load([paths[n] for n in _spread(len(paths))[:most]]))
    if serving.records is None:
        raise InputError(
            f"{flag}: this model cannot read record files such as {place}. Pass an .npz file with "
            "one array for each of the model's inputs."
        )
    return list(each_record(*serving.records(flag, place, held_out), most))


def _spread(count: int) -> list[int]:
    """Returns the numbers below `count` in a fixed pseudo-random order.

    Taking the first few of them gives a repeatable sample from all over a list of `count` examples.
    """
    return [int(place) for place in np.argsort(shuffle.hash_of(np.arange(count)))]


def each_record(wanted: Input, convert: ToInputs, most: int | None = None) -> Iterator[Arrays]:
    """Yields a model's inputs for each record, as a batch of one, preprocessed as for evaluation.

    Args:
        wanted: Describes the record files and how to decode them.
        convert: Maps a batch of features to the inputs of the inference graph.
        most: If set, samples this many records from all over the files. Otherwise all records are
            read in order.
    """
    corrupt_limit = CorruptRecordLimit(0, is_adjustable=False)
    source = open_source(wanted, corrupt_limit)

    def sampled() -> Batches:
        seen: set[tuple[str, int]] = set()
        for batch in source.training_batches(Position(0), 1, Share(0, 1)):
            if batch.records[0][1:] in seen or len(seen) == most:
                return
            seen.add(batch.records[0][1:])
            yield batch

    reader = Reader(sampled if most else lambda: source.evaluation_batches(1, 0, Share(0, 1)))
    decoding = pipeline.Decoding(wanted.decode, corrupt_limit, 1, 0) if wanted.decode else None
    with tf.Graph().as_default():
        feed = pipeline.feed(reader, source.schema, decoding, training=False)
        inputs, session = convert(feed.features), graphs.session()
    with contextlib.closing(session), contextlib.suppress(tf.errors.OutOfRangeError):
        session.run(feed.initializer)
        while True:
            yield session.run(inputs)
    if reader.failure:
        raise reader.failure
