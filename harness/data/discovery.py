"""Expands the paths that a flag names into a sorted list of files."""

import glob
import os
from dataclasses import dataclass

from harness.errors import InputError
from harness.storage import inputs, remote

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
        whole = os.path.exists(self.value)
        entries = [self.value] if whole else [entry.strip() for entry in self.value.split(",")]
        paths = [path for entry in entries if entry for path in self._matches(entry)]
        if not paths:
            raise InputError(f"{self.flag} is empty. Name files, directories or patterns.")
        return paths

    def _matches(self, entry: str) -> list[str]:
        if "://" in (entry := inputs.local(entry, self.flag)):
            raise InputError(f"{self.flag}: {entry} {remote.UNKNOWN_SCHEME}")
        entry = os.path.expanduser(entry)
        if os.path.isfile(entry):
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


def _is_companion(path: str) -> bool:
    name = os.path.basename(path)
    return name.startswith(_COMPANION_PREFIXES) or name.endswith(_COMPANION_SUFFIXES)
