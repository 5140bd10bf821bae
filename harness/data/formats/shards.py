"""Writes a set of TFRecord shards, which appear only once all of them are complete."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from harness.errors import InputError
from harness.storage import atomic, files

_NUMBER = re.compile(r"-\d+-of-(\d+)$")


class ShardWriter:
    """Appends records to a set of shards, round-robin.

    It keeps no file open between writes, so the number of shards is not limited.
    """

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = paths
        self.count = 0

    def write(self, framed: Sequence[bytes]) -> None:
        """Appends records to the shards in turn, continuing where the last call stopped.

        Each of `framed` is one record with its TFRecord length and checksums, from
        `tfrecord.frame`.
        """
        shards = len(self._paths)
        for first in range(min(shards, len(framed))):
            with self._paths[(self.count + first) % shards].open("ab") as file:
                file.writelines(framed[first::shards])
        self.count += len(framed)


def shard_paths(output_file: str, num_shards: int | None, inputs: Sequence[str]) -> list[Path]:
    """Returns the paths of the shards to write, after checking that they are safe to write.

    Args:
        output_file: The value of --output_file: a comma-separated list of files, or one prefix.
        num_shards: If set, the shards are named PREFIX-00000-of-0000N and so on.
        inputs: The input files, which no shard may overwrite.
    """
    names = [os.path.expanduser(name.strip()) for name in output_file.split(",") if name.strip()]
    if not names or (num_shards and len(names) > 1):
        raise InputError(
            "--output_file must be a comma-separated list of files, or a single name if "
            f"--num_shards is set, but it is {output_file!r}."
        )
    if num_shards:
        names = [f"{names[0]}-{number:05d}-of-{num_shards:05d}" for number in range(num_shards)]
    taken = set(map(os.path.realpath, inputs))
    for name in names:
        if "://" in name or os.path.isdir(name):
            raise InputError(
                f"--output_file: {name} is a directory or an unusable URL. Pass the path of a "
                "file, or an s3:// or gs:// URL."
            )
        if os.path.realpath(name) in taken:
            raise InputError(
                f"--output_file: {name} is an input, or is named twice, so it would be "
                "overwritten. Choose another name for the output."
            )
        taken.add(os.path.realpath(name))
    paths = [Path(name) for name in names]
    refuse_leftovers(paths, "--output_file")
    return paths


def refuse_leftovers(paths: Sequence[Path], flag: str) -> None:
    """Raises `InputError` if old shards of another count lie beside the shards to write, `paths`.

    An example is train-00000-of-00004 when train-00000-of-00008 is to be written. A job that reads
    the directory would mix the two sets. `flag` is the flag that named the output, for the message.
    """
    wanted = set(paths)
    for directory, stem in {(path.parent, _NUMBER.sub("", path.name)) for path in paths}:
        named = (path for path in directory.glob("*") if _NUMBER.sub("", path.name) == stem)
        # A job may write one shard of a set that others complete.
        counts = {_count(path) for path in paths}
        if stale := sorted(
            path for path in named if path not in wanted and _count(path) not in counts
        ):
            raise InputError(
                f"{flag}: {stale[0]} is from an earlier set of shards, and would be read together "
                f"with the new set. Delete the {len(stale)} file(s) of the earlier set, or choose "
                "another name."
            )


def _count(path: Path) -> str | None:
    return found[1] if (found := _NUMBER.search(path.name)) else None


@contextlib.contextmanager
def writing(paths: Sequence[Path], flag: str = "--output_file") -> Iterator[ShardWriter]:
    """Yields a `ShardWriter` whose files replace `paths` only if the block succeeds.

    The records go to temporary files until then. Missing directories are created. `flag` is the
    flag that named the output, for error messages.
    """
    for directory in {path.parent for path in paths}:
        files.make_directory(directory, flag)
    # While old and new shards are mixed, the last is missing, and readers warn of that.
    with atomic.replacing_all(paths, withdrawn=paths[-1] if len(paths) > 1 else None) as scratches:
        for scratch in scratches:
            scratch.write_bytes(b"")
        yield ShardWriter(scratches)
        refuse_leftovers(paths, flag)  # Another job may have written some meanwhile.
