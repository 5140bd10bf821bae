"""Reads real examples for calibrating and checking an export, one to a batch."""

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
    """Those to calibrate on, and others to measure the error on."""
    held_out, most = [], options.calibration_examples
    if options.validation_files:
        place, count = options.validation_files, options.validation_examples
        held_out = _read(source, "--validation_files", place, count, held_out=True)
    if not options.calibration_files:
        return [], held_out
    spare = 0 if held_out else -(-most // (_HELD_OUT_SHARE - 1))
    drawn = _read(source, "--calibration_files", options.calibration_files, most + spare)
    if held_out:
        return drawn, held_out
    if len(drawn) < 2:
        raise InputError(
            "--calibration_files holds one example, and one must be held out. Add more."
        )
    spare = max(1, len(drawn) // _HELD_OUT_SHARE)
    return drawn[spare:], drawn[:spare]


def _read(
    source: ExportSource, flag: str, place: str, most: int, held_out: bool = False
) -> list[Arrays]:
    """Up to `most` different examples, drawn from all over the files."""
    serving = source.serving
    if serving is None or Path(place).suffix in input_files.ARRAY_SUFFIXES:
        rows = input_files.examples(source.inputs, place, flag)
        return [rows[number] for number in _spread(len(rows))[:most]]
    if serving.predictor and (paths := serving.predictor.find(place)):
        return list(serving.predictor.load([paths[n] for n in _spread(len(paths))[:most]]))
    if serving.records is None:
        raise InputError(f"{flag}: this model reads no records. Give its inputs as an .npz file.")
    return list(each_record(*serving.records(flag, place, held_out), most))


def _spread(count: int) -> list[int]:
    return [int(place) for place in np.argsort(shuffle.hash_of(np.arange(count)))]


def each_record(wanted: Input, convert: ToInputs, most: int | None = None) -> Iterator[Arrays]:
    """All of them in order, or `most` drawn from all over the files."""
    corrupt_limit = CorruptRecordLimit(0, is_adjustable=False)
    source = open_source(wanted, corrupt_limit)

    def drawn() -> Batches:
        seen: set[tuple[str, int]] = set()
        for batch in source.training_batches(Position(0), 1, Share(0, 1)):
            if batch.records[0][1:] in seen or len(seen) == most:
                return
            seen.add(batch.records[0][1:])
            yield batch

    reader = Reader(drawn if most else lambda: source.evaluation_batches(1, 0, Share(0, 1)))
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
