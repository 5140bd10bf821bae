"""What can be asked of a flag's records, whether they are files or a platform's channel."""

import itertools
from pathlib import Path

from harness.data import pipes
from harness.data.damage import DamageBudget
from harness.data.discovery import FilePatterns
from harness.data.pipe_source import Channel
from harness.data.tfrecord import OnDamage, RecordFile, count_records
from harness.errors import InputError
from harness.sagemaker.container import Container


class _Open:
    """A pass that a check has begun must go on in the job, so a job has one reader a channel."""

    def __init__(self, timeout_secs: float, on_damage: OnDamage) -> None:
        self.timeout_secs, self.on_damage = timeout_secs, on_damage
        self.channels: dict[Path, Channel] = {}


_open = _Open(pipes.USUAL_TIMEOUT_SECS, DamageBudget(0))


def configure(timeout_secs: float, on_damage: OnDamage) -> None:
    """Begins a job."""
    global _open
    _open = _Open(timeout_secs, on_damage)


def pipe_of(records: FilePatterns) -> Channel | None:
    container = Container.find()
    channel = container.channel_at(records.value) if container else None
    if not (container and channel and channel.is_pipe):
        return None
    pipe = pipes.Pipe(
        channel.name, channel.directory.parent, container.base / "pipe_state", _open.timeout_secs
    )
    return _open.channels.setdefault(channel.directory, Channel(pipe, _open.on_damage))


def count(records: FilePatterns, estimate: bool = False) -> int:
    """The estimate takes every file but the last for as long as the first."""
    container = Container.find()
    for channel in container.channels.values() if container else ():
        is_partial = channel.is_sharded or channel.stem != channel.name
        if Path(records.value).is_relative_to(channel.directory) and (
            channel.is_pipe or is_partial
        ):
            raise InputError(
                f"{records.flag}: the channel {channel.name} is a pipe, or holds only a part of "
                "the data, so an epoch cannot be counted. Give --num_train_examples."
            )
    paths = records.expand()
    try:
        if estimate:
            return count_records(paths[0]) * (len(paths) - 1) + count_records(paths[-1])
        return sum(map(count_records, paths))
    except OSError as error:
        raise _unreadable(records, error) from None


def first_records(records: FilePatterns, most: int) -> tuple[str, list[bytes]]:
    """Where they are from, and their payloads. Damage is left for the job to report."""
    if channel := pipe_of(records):
        return records.value, [record.payload for record in channel.sample[:most]]
    try:
        with RecordFile(path := records.expand()[0]) as file:
            places = itertools.islice(file.walk(lambda damage: None), most)
            return path, list(filter(None, (file.read(*at, lambda damage: None) for at in places)))
    except OSError as error:
        raise _unreadable(records, error) from None


def _unreadable(records: FilePatterns, error: OSError) -> InputError:
    return InputError(
        f"{records.flag}: cannot read {error.filename}: {error.strerror}. Check that file."
    )
