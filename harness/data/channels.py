"""Counts and samples a flag's records, whether they are files or a platform's channel."""

from pathlib import Path

from harness.data import records as record_files
from harness.data.discovery import FilePatterns
from harness.data.formats.tfrecord import OnCorrupt
from harness.data.pipes import fifos
from harness.data.pipes.source import PipeReader
from harness.errors import InputError
from harness.platforms.base import Channel, Platform

_platform = Platform()
# By directory. A pass that a check has begun must go on in the job, so each pipe has one reader.
_pipes: dict[Path, PipeReader] = {}


def configure(platform: Platform, timeout_secs: float, on_corrupt: OnCorrupt) -> None:
    """Begins a job."""
    global _platform
    _platform = platform
    _pipes.clear()
    for each in platform.channels.values():
        if each.pipe_state:
            pipe = fifos.Pipe(each.name, each.directory.parent, each.pipe_state, timeout_secs)
            _pipes[each.directory] = PipeReader(pipe, on_corrupt)


def pipe_of(records: FilePatterns) -> PipeReader | None:
    return _pipes.get(Path(records.value))


def holding_a_part(path: str) -> Channel | None:
    """The channel that this path lies in, if by design it does not hold all of the data."""
    for channel in _platform.channels.values():
        is_partial = channel.pipe_state or channel.is_sharded or channel.stem != channel.name
        if is_partial and Path(path).is_relative_to(channel.directory):
            return channel
    return None


def count(records: FilePatterns, estimate: bool = False) -> int:
    """The estimate takes every file but the last for as long as the first."""
    if channel := holding_a_part(records.value):
        raise InputError(
            f"{records.flag}: the channel {channel.name} is a pipe, or holds only a part of "
            "the data, so an epoch cannot be counted. Give --num_train_examples."
        )
    paths = records.expand()
    try:
        if estimate:
            return record_files.count(paths[0]) * (len(paths) - 1) + record_files.count(paths[-1])
        return sum(map(record_files.count, paths))
    except OSError as error:
        raise _unreadable(records, error) from None


def first_records(records: FilePatterns, most: int) -> tuple[str, list[bytes]]:
    """Where they are from, and their payloads. Damage is left for the job to report."""
    if channel := pipe_of(records):
        return records.value, [record.payload for record in channel.sample[:most]]
    try:
        return (path := records.expand()[0]), record_files.first(path, most)
    except OSError as error:
        raise _unreadable(records, error) from None


def _unreadable(records: FilePatterns, error: OSError) -> InputError:
    return InputError(
        f"{records.flag}: cannot read {error.filename}: {error.strerror}. Check that file."
    )
