"""Decides whether a corrupt record is skipped or stops the run."""

import logging

from harness.data.formats.tfrecord import CorruptRecord
from harness.errors import InputError

log = logging.getLogger(__name__)

_MAX_WARNINGS = 20


class CorruptRecordLimit:
    """Enforces --max_corrupt_records. Readers call it with each corrupt record that they find.

    It logs and skips records up to the limit, and then raises `InputError`. A record that is found
    again in a later epoch counts only once.

    Args:
        allowed: How many corrupt records may be skipped.
        is_adjustable: False if the program has no --max_corrupt_records flag, so that the first
            corrupt record is an error.
    """

    def __init__(self, allowed: int, is_adjustable: bool = True) -> None:
        self.allowed, self._is_adjustable = allowed, is_adjustable
        self.skipped: set[tuple[str, int]] = set()

    def __call__(self, damage: CorruptRecord) -> None:
        place = (damage.path, damage.offset)
        if place in self.skipped:
            return
        if not self._is_adjustable:
            raise InputError(f"{damage}. Replace or remove the file.")
        if len(self.skipped) >= self.allowed:
            raise InputError(
                f"{damage}. Replace or remove the file, or skip damaged records by raising "
                f"--max_corrupt_records (now {self.allowed})."
            )
        self.skipped.add(place)
        if len(self.skipped) <= _MAX_WARNINGS:
            log.warning("%s; skipped (%d of at most %d).", damage, len(self.skipped), self.allowed)
