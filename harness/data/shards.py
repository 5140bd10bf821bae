"""Writes a set of record files, which appear only once all are complete."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from harness import files
from harness.errors import InputError


class ShardWriter:
    """Deals framed records out in turn. It keeps no file open, so any number of shards works."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = paths
        self.count = 0

    def write(self, framed: Sequence[bytes]) -> None:
        shards = len(self._paths)
        for first in range(min(shards, len(framed))):
            with self._paths[(self.count + first) % shards].open("ab") as file:
                file.writelines(framed[first::shards])
        self.count += len(framed)


def shard_paths(output_file: str, num_shards: int | None, inputs: Sequence[str]) -> list[Path]:
    names = [os.path.expanduser(name.strip()) for name in output_file.split(",") if name.strip()]
    if not names or (num_shards and len(names) > 1):
        raise InputError("--output_file is a comma list of files, or one name with --num_shards.")
    if num_shards:
        names = [f"{names[0]}-{number:05d}-of-{num_shards:05d}" for number in range(num_shards)]
    taken = set(map(os.path.realpath, inputs))
    for name in names:
        if "://" in name or os.path.isdir(name):
            raise InputError(
                f"--output_file: {name} is a directory or an unusable URL. Name a file."
            )
        if os.path.realpath(name) in taken:
            raise InputError(f"--output_file: {name} is an input, or is named twice. Rename it.")
        taken.add(os.path.realpath(name))
    return [Path(name) for name in names]


@contextlib.contextmanager
def writing(paths: Sequence[Path], flag: str = "--output_file") -> Iterator[ShardWriter]:
    with contextlib.ExitStack() as stack:
        scratch = []
        for path in paths:
            files.make_directory(path.parent, flag)
            scratch.append(stack.enter_context(files.replacing(path)))
            scratch[-1].write_bytes(b"")
        yield ShardWriter(scratch)
