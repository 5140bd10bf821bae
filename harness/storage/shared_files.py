"""Lets thousands of readers share one file descriptor for each local file."""

import os
import weakref
from typing import Any

from harness.storage.seekable import SeekableFile


class SharedFile:
    """Owns a file descriptor, and closes it when the last of its readers is gone."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)


class Section(SeekableFile):
    """A read-only file object for `size` bytes of a shared file, beginning at offset `start`.

    Each section has its own position, so many can read the same descriptor at once.
    """

    def __init__(self, file: SharedFile, start: int, size: int) -> None:
        super().__init__(size)
        self._file, self._start = file, start

    def read(self, size: int = -1) -> bytes:
        left = max(self._size - self._place, 0)
        count = left if size < 0 else min(size, left)
        content = os.pread(self._file.descriptor, count, self._start + self._place)
        self._place += len(content)
        return content

    def readinto(self, buffer: Any) -> int:
        content = self.read(len(buffer))
        buffer[: len(content)] = content
        return len(content)
