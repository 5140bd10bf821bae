"""Defines the base class of the read-only file objects that keep their own position."""

import io
import os


class SeekableFile(io.RawIOBase):
    """A read-only, seekable file of `size` bytes. Subclasses implement `readinto`."""

    def __init__(self, size: int) -> None:
        self._size, self._place = size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._place = offset + (0, self._place, self._size)[whence]
        return self._place
