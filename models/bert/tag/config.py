"""Describes the tagger's output layer: its labels, and the names of its variables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from harness.models.bert.tag import nvidia
from harness.models.manifests import invalid_manifest

# The label of a position that the loss leaves out.
IGNORED = -1


@dataclass(frozen=True)
class Head:
    """The tagger's output layer.

    Attributes:
        rows: The label of each row of the weight matrix.
        is_nvidias: Whether it follows NVIDIA's `run_ner.py`, which labels every position, padding
            included, and names its variables as a classifier does.
    """

    rows: Sequence[str]
    is_nvidias: bool = False

    @property
    def prefix(self) -> str:
        """The prefix of the output layer's variable names."""
        return "" if self.is_nvidias else "cls/tags/"

    @property
    def weights(self) -> tuple[str, str]:
        """The names of the output layer's weight and bias variables."""
        return f"{self.prefix}output_weights", f"{self.prefix}output_bias"

    @property
    def tag_rows(self) -> list[int]:
        """The indices, among the output layer's labels, of the tags that a word can get.

        That is all of them, except that NVIDIA's layer has [PAD], X, [CLS] and [SEP] to leave out.
        """
        has_marks = self.is_nvidias and nvidia.FIRST in self.rows
        marks = (nvidia.PADDING, nvidia.CONTINUATION, nvidia.FIRST, nvidia.LAST) * has_marks
        return [number for number, tag in enumerate(self.rows) if tag not in marks]

    @property
    def tags(self) -> Sequence[str]:
        """The names of the labels that a word can get, in the order of `tag_rows`."""
        return [self.rows[number] for number in self.tag_rows]

    @property
    def stated(self) -> dict[str, Any]:
        """This output layer's description as a dict, which is saved with checkpoints for `read`."""
        return {"tags": list(self.rows), "labels_every_position": self.is_nvidias}

    @classmethod
    def read(cls, stated: Mapping[str, Any]) -> "Head":
        """Returns the `Head` that `stated`, the config dict saved with a checkpoint, describes.

        Raises `InputError` if the dict has no list of tags.
        """
        if not (isinstance(rows := stated.get("tags"), list) and rows):
            raise invalid_manifest("list of tags")
        return cls(list(map(str, rows)), bool(stated.get("labels_every_position")))
