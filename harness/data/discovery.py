"""Expands the paths that a flag names into a sorted list of files."""

import glob
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from harness.errors import InputError
from harness.storage import inputs, placeholders, remote

NUMBERED = re.compile(r"(?P<stem>.*\D)(?P<number>\d{1,6})-of-(?P<count>\d{1,6})(?P<end>\D[^/]*|)")

# Writers leave a shard empty only if there are too few records to go round.
_FULL_SHARD_BYTES = 1 << 20

_COMPANION_PREFIXES = (".", "_SUCCESS", "_committed_", "_started_", "_metadata", "_temporary")
_COMPANION_SUFFIXES = (".idx", ".index", ".tfindex", ".crc", ".pbtxt", "_$folder$")


@dataclass(frozen=True)
class FilePatterns:
    """A flag's value: a comma list of files, directories and glob patterns."""

    flag: str
    value: str
    # What is taken from a directory.
    in_directory: str = "*"

    def expand(self) -> list[str]:
        """Keeps the order of the list, and sorts the matches of each entry."""
        whole = os.path.lexists(self.value)
        entries = [self.value] if whole else [entry.strip() for entry in self.value.split(",")]
        paths = [path for entry in entries if entry for path in self._matches(entry)]
        if not paths:
            raise InputError(f"{self.flag} is empty. Name files, directories or patterns.")
        return paths

    def _matches(self, entry: str) -> list[str]:
        if "://" in (entry := inputs.local(entry, self.flag)):
            raise InputError(f"{self.flag}: {entry} {remote.UNKNOWN_SCHEME}")
        entry = os.path.expanduser(entry)
        if placeholders.is_file(entry):
            return [entry]
        pattern = entry
        if os.path.isdir(entry):
            pattern = os.path.join(glob.escape(entry), self.in_directory)
        # A dangling link stays in the list, so that its loss is reported.
        paths = [p for p in glob.glob(pattern) if not _is_companion(p) and not os.path.isdir(p)]
        if not paths:
            raise InputError(
                f"{self.flag}: no data files match {pattern}. Check the path, which is relative "
                f"to {os.getcwd()}."
            )
        return sorted(paths)


def missing_shards(sizes: Mapping[str, int]) -> list[str]:
    """Given each file's size, the paths that its sets of numbered shards lack.

    A shard that a pattern left out on purpose is still there, and is not missing. An empty one
    beside full ones is what a failed copy leaves, and is.
    """
    missing = []
    for (stem, end), by_count in _sets(sizes).items():
        for count, paths in by_count.items():
            first = int(int(count) in paths)  # Some tools count from 1.
            absent = sorted(set(range(first, first + int(count))) - paths.keys())
            names = (f"{stem}{number:0{len(count)}}-of-{count}{end}" for number in absent)
            if len(paths) < int(count):
                missing += [name for name in names if not os.path.lexists(name)]
            if max(sizes[path] for path in paths.values()) >= _FULL_SHARD_BYTES:
                missing += [path for path in paths.values() if not sizes[path]]
    return missing


def describe_missing(paths: Sequence[str]) -> str:
    """For the result of `missing_shards`."""
    found = NUMBERED.fullmatch(paths[0])
    assert found
    state = "empty" if os.path.lexists(paths[0]) else "missing"
    count = sum(path.startswith(found["stem"]) for path in paths)
    return f"{count} of {int(found['count'])} shards are {state}, such as {paths[0]}."


def describe_mixed_sets(paths: Iterable[str]) -> str | None:
    """Two sets of one name are what is left when the data was made again with another count."""
    for (stem, _), by_count in _sets(paths).items():
        if len(by_count) > 1:
            counts = " and of ".join(str(int(count)) for count in by_count)
            return f"{stem}* holds sets of {counts} shards, which would be read together."
    return None


def _sets(paths: Iterable[str]) -> dict[tuple[str, str], dict[str, dict[int, str]]]:
    """Each numbered path, by the rest of its name, its set's count as written, and its number."""
    sets: dict[tuple[str, str], dict[str, dict[int, str]]] = {}
    for found in filter(None, map(NUMBERED.fullmatch, paths)):
        by_count = sets.setdefault((found["stem"], found["end"]), {})
        by_count.setdefault(found["count"], {})[int(found["number"])] = found[0]
    return sets


def _is_companion(path: str) -> bool:
    name = os.path.basename(path)
    return name.startswith(_COMPANION_PREFIXES) or name.endswith(_COMPANION_SUFFIXES)
