"""Expands the paths that a flag names into a sorted list of files."""

import glob
import logging
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from harness.errors import InputError
from harness.storage import inputs, placeholders, remote

log = logging.getLogger(__name__)

NUMBERED = re.compile(r"(?P<stem>.*\D)(?P<number>\d{1,6})-of-(?P<count>\d{1,6})(?P<end>\D[^/]*|)")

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


def warn_of_gaps(flag: str, sizes: Mapping[str, int]) -> None:
    """Given each file's size, it warns of empty files, and of numbered sets that are not whole."""
    if empty := [path for path, size in sizes.items() if not size]:
        log.warning("%s: %d file(s) are empty, such as %s.", flag, len(empty), empty[0])
    sets: dict[tuple[str, str], dict[str, set[int]]] = {}
    for found in filter(None, map(NUMBERED.fullmatch, sizes)):
        by_count = sets.setdefault((found["stem"], found["end"]), {})
        by_count.setdefault(found["count"], set()).add(int(found["number"]))
    for (stem, end), by_count in sets.items():
        if len(by_count) > 1:
            log.warning(
                "%s: %s* holds sets of %s shards, and all are read. Remove any leftover.",
                *(flag, stem, " and of ".join(str(int(count)) for count in by_count)),
            )
        for count, numbers in by_count.items():
            first = int(int(count) in numbers)  # Some tools count from 1.
            absent = set(range(first, first + int(count))) - numbers
            names = (f"{stem}{number:0{len(count)}}-of-{count}{end}" for number in sorted(absent))
            # Those that a pattern left out on purpose are still there.
            if len(numbers) < int(count) and (lost := [x for x in names if not os.path.lexists(x)]):
                log.warning(
                    "%s: %d of %d shards are missing, such as %s. The others are read.",
                    *(flag, len(lost), int(count), lost[0]),
                )


def _is_companion(path: str) -> bool:
    name = os.path.basename(path)
    return name.startswith(_COMPANION_PREFIXES) or name.endswith(_COMPANION_SUFFIXES)
