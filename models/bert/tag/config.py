"""The tagger's head: its rows, and the names of its weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from harness.errors import InputError
from harness.models.bert.tag import nvidia

# The label of a position that the loss leaves out.
IGNORED = -1


@dataclass(frozen=True)
class Head:
    """With `is_nvidias`, it learns to label every position, and has a classifier's names."""

    rows: Sequence[str]
    is_nvidias: bool = False

    @property
    def prefix(self) -> str:
        return "" if self.is_nvidias else "cls/tags/"

    @property
    def weights(self) -> tuple[str, str]:
        return f"{self.prefix}output_weights", f"{self.prefix}output_bias"

    @property
    def tag_rows(self) -> list[int]:
        """The rows that a word may get. A TF1 tagger often has others, for [CLS] and its like."""
        has_marks = self.is_nvidias and nvidia.FIRST in self.rows
        marks = (nvidia.PADDING, nvidia.CONTINUATION, nvidia.FIRST, nvidia.LAST) * has_marks
        return [number for number, tag in enumerate(self.rows) if tag not in marks]

    @property
    def tags(self) -> Sequence[str]:
        return [self.rows[number] for number in self.tag_rows]

    @property
    def stated(self) -> dict[str, Any]:
        """For `Job.config`."""
        return {"tags": list(self.rows), "labels_every_position": self.is_nvidias}

    @classmethod
    def read(cls, stated: Mapping[str, Any]) -> "Head":
        if not (isinstance(rows := stated.get("tags"), list) and rows):
            raise InputError("the checkpoint's manifest has no valid tags. Restore it.")
        return cls(list(map(str, rows)), bool(stated.get("labels_every_position")))
