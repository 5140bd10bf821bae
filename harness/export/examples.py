"""Real examples for calibrating and checking an export, one to a batch."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from harness.bundle import Input, ToInputs
from harness.cli.flagset import Flags
from harness.compat import tf
from harness.data import pipeline, shuffle
from harness.data.array_files import read_inputs
from harness.data.damage import DamageBudget
from harness.data.reader import Reader
from harness.data.sources import open_source
from harness.data.streams import Batches, Position, Share
from harness.errors import InputError
from harness.export import graph as graphs
from harness.export.graph import Arrays
from harness.export.subject import Subject

_HELD_OUT_SHARE = 5


def for_flags(flags: Flags, subject: Subject) -> tuple[list[Arrays], list[Arrays]]:
    """Those to calibrate on, and others to measure the error on."""
    held_out, most = [], flags.calibration_examples
    if flags.validation_files:
        place, count = flags.validation_files, flags.validation_examples
        held_out = _read(subject, "--validation_files", place, count, held_out=True)
    if not flags.calibration_files:
        return [], held_out
    spare = 0 if held_out else -(-most // (_HELD_OUT_SHARE - 1))
    drawn = _read(subject, "--calibration_files", flags.calibration_files, most + spare)
    if held_out:
        return drawn, held_out
    if len(drawn) < 2:
        raise InputError(
            "--calibration_files holds one example, and one must be held out. Add more."
        )
    spare = max(1, len(drawn) // _HELD_OUT_SHARE)
    return drawn[spare:], drawn[:spare]


def _read(
    subject: Subject, flag: str, place: str, most: int, held_out: bool = False
) -> list[Arrays]:
    """Up to `most` different examples, drawn from all over the files."""
    serving = subject.serving
    if serving is None or Path(place).suffix in (".npy", ".npz"):
        columns = read_inputs(Path(place).expanduser(), flag, subject.graph.takes)
        rows = _spread(len(next(iter(columns.values()))))[:most]
        return [{name: x[row : row + 1] for name, x in columns.items()} for row in rows]
    if serving.predictor and (paths := serving.predictor.find(place)):
        return list(serving.predictor.load([paths[n] for n in _spread(len(paths))[:most]]))
    if serving.records is None:
        raise InputError(f"{flag}: this model reads no records. Give its inputs as an .npz file.")
    return list(each_record(*serving.records(flag, place, held_out), most))


def _spread(count: int) -> list[int]:
    return [int(place) for place in np.argsort(shuffle.hash_of(np.arange(count)))]


def each_record(wanted: Input, convert: ToInputs, most: int | None = None) -> Iterator[Arrays]:
    """All of them in order, or `most` drawn from all over the files."""
    budget = DamageBudget(0, is_adjustable=False)
    source = open_source(wanted, budget)

    def drawn() -> Batches:
        seen: set[tuple[str, int]] = set()
        for batch in source.training_batches(Position(0), 1, Share(0, 1)):
            if batch.records[0][1:] in seen or len(seen) == most:
                return
            seen.add(batch.records[0][1:])
            yield batch

    reader = Reader(drawn if most else lambda: source.evaluation_batches(1, 0, Share(0, 1)))
    decoding = pipeline.Decoding(wanted.decode, budget, 1, 0) if wanted.decode else None
    with tf.Graph().as_default():
        feed = pipeline.feed(reader, source.schema, decoding, training=False)
        inputs, session = convert(feed.features), graphs.session()
    with contextlib.closing(session), contextlib.suppress(tf.errors.OutOfRangeError):
        session.run(feed.initializer)
        while True:
            yield session.run(inputs)
    if reader.failure:
        raise reader.failure
