"""Expands a flag's paths and patterns into a list of files, and finds missing shards."""

import glob
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from harness.errors import InputError
from harness.storage import inputs, placeholders, remote

NUMBERED = re.compile(r"(?P<stem>.*\D)(?P<number>\d{1,6})-of-(?P<count>\d{1,6})(?P<end>\D[^/]*|)")

# An empty shard beside one of this size counts as missing. A writer leaves a shard empty only if
# there are fewer records than shards.
_FULL_SHARD_BYTES = 1 << 20

_COMPANION_PREFIXES = (".", "_SUCCESS", "_committed_", "_started_", "_metadata", "_temporary")
_COMPANION_SUFFIXES = (".idx", ".index", ".tfindex", ".crc", ".pbtxt", "_$folder$")


@dataclass(frozen=True)
class FilePatterns:
    """The data files that a flag names.

    Args:
        flag: The flag's name, such as "--train_file", for error messages.
        value: A comma-separated list of files, directories and glob patterns, which may be s3:// or
            gs:// URLs.
        in_directory: The glob pattern that selects files when an entry is a directory.
    """

    flag: str
    value: str
    in_directory: str = "*"

    def expand(self) -> list[str]:
        """Returns the paths of the matching files, in the order of the entries and sorted in each.

        Raises:
            InputError: If the value is empty, or an entry matches no file.
        """
        whole = os.path.lexists(self.value)
        entries = [self.value] if whole else [entry.strip() for entry in self.value.split(",")]
        paths = [path for entry in entries if entry for path in self._matches(entry)]
        if not paths:
            raise InputError(
                f"{self.flag} is empty. Set it to a comma-separated list of files, directories or "
                "glob patterns."
            )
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
                f"{self.flag}: no data files match {pattern}. Check the path; a relative path "
                f"starts from {os.getcwd()}."
            )
        return sorted(paths)


def missing_shards(sizes: Mapping[str, int]) -> list[str]:
    """Returns the paths that are missing from sets of shards such as part-00002-of-00008.

    `sizes` has the size of each listed file, by path. A shard that exists but is not listed was
    left out on purpose, and is not missing. An empty shard beside large ones counts as missing,
    because that is what a failed copy leaves.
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
    """Returns a sentence such as "2 of 8 shards are missing, such as PATH.", for a message.

    `paths` are the missing or empty shards that `missing_shards` returned, at least one.
    """
    found = NUMBERED.fullmatch(paths[0])
    assert found
    state = "empty" if os.path.lexists(paths[0]) else "missing"
    count = sum(path.startswith(found["stem"]) for path in paths)
    return f"{count} of {int(found['count'])} shards are {state}, such as {paths[0]}."


def describe_mixed_sets(paths: Iterable[str]) -> str | None:
    """Returns a sentence for a message if `paths` mix two sets of shards, or else None.

    An example is train-00000-of-00004 beside train-00000-of-00008. That happens when data is
    written again with another number of shards, and the old ones are left.
    """
    for (stem, _), by_count in _sets(paths).items():
        if len(by_count) > 1:
            counts = " and of ".join(str(int(count)) for count in by_count)
            return f"{stem}* holds sets of {counts} shards, which would be read together."
    return None


def _sets(paths: Iterable[str]) -> dict[tuple[str, str], dict[str, dict[int, str]]]:
    """Groups shard paths by name without the numbers, then by shard count, then by shard number."""
    sets: dict[tuple[str, str], dict[str, dict[int, str]]] = {}
    for found in filter(None, map(NUMBERED.fullmatch, paths)):
        by_count = sets.setdefault((found["stem"], found["end"]), {})
        by_count.setdefault(found["count"], {})[int(found["number"])] = found[0]
    return sets


def _is_companion(path: str) -> bool:
    name = os.path.basename(path)
    return name.startswith(_COMPANION_PREFIXES) or name.endswith(_COMPANION_SUFFIXES)
