"""Counts and samples the records that a flag names, in files or in a SageMaker Pipe channel."""

from pathlib import Path

from harness.data import records as record_files
from harness.data.discovery import FilePatterns
from harness.data.formats.tfrecord import OnCorrupt
from harness.data.pipes import fifos
from harness.data.pipes.source import PipeReader
from harness.errors import InputError
from harness.platforms.base import Channel, Platform
from harness.storage import files

_platform = Platform()
# One reader for each pipe, by directory, so that the job continues the pass that the startup checks
# began.
_pipes: dict[Path, PipeReader] = {}


def configure(platform: Platform, timeout_secs: float, on_corrupt: OnCorrupt) -> None:
    """Creates the process's reader for each SageMaker Pipe-mode channel. Call it as a job starts.

    The other functions of this module use those readers, and the channels of `platform`.

    Args:
        platform: The training service that the job runs on. Outside SageMaker it has no channels.
        timeout_secs: How long to wait for a pipe's data.
        on_corrupt: Called with each corrupt record.
    """
    global _platform
    _platform = platform
    _pipes.clear()
    for each in platform.channels.values():
        if each.pipe_state:
            pipe = fifos.Pipe(each.name, each.directory.parent, each.pipe_state, timeout_secs)
            _pipes[each.directory] = PipeReader(pipe, on_corrupt)


def pipe_of(records: FilePatterns) -> PipeReader | None:
    """Returns the reader of a SageMaker Pipe-mode channel, or None for ordinary files.

    Args:
        records: A data flag and its value. It names a channel if the value is that channel's
            directory.
    """
    return _pipes.get(Path(records.value))


def holding_a_part(path: str) -> Channel | None:
    """Returns the SageMaker channel that contains `path`, if this host sees only part of its data.

    That is so for a Pipe-mode channel, a channel that is sharded among hosts, and one of several
    numbered channels that make up one data set. For any other path it returns None.
    """
    for channel in _platform.channels.values():
        is_partial = channel.pipe_state or channel.is_sharded or channel.stem != channel.name
        if is_partial and Path(path).is_relative_to(channel.directory):
            return channel
    return None


def count(records: FilePatterns, estimate: bool = False) -> int:
    """Returns the number of records in the TFRecord files that a data flag names.

    Args:
        records: The flag, and its paths or patterns.
        estimate: Whether to read only the first and the last file, and assume that the others have
            as many records as the first.

    Raises:
        InputError: If the flag names a SageMaker channel that is a pipe or holds only part of the
            data.
    """
    if channel := holding_a_part(records.value):
        raise InputError(
            f"{records.flag}: the channel {channel.name} is a pipe or holds only a part of the "
            "data, so the records in an epoch cannot be counted. Set --num_train_examples to the "
            "size of the data set."
        )
    paths = records.expand()
    with files.reading(records.flag):
        if estimate:
            return record_files.count(paths[0]) * (len(paths) - 1) + record_files.count(paths[-1])
        return sum(map(record_files.count, paths))


def first_records(records: FilePatterns, most: int) -> tuple[str, list[bytes]]:
    """Returns the path of a data flag's first file or pipe, and up to `most` records from it.

    `records` is the flag with its paths or patterns. The records are returned serialized. Damaged
    ones in a file are skipped here, and are reported when the job reads them.
    """
    if channel := pipe_of(records):
        return records.value, [record.payload for record in channel.sample[:most]]
    with files.reading(records.flag):
        return (path := records.expand()[0]), record_files.first(path, most)
