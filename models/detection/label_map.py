"""Reads and writes the Object Detection API's label maps, which name a detector's classes."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from google.protobuf.message import DecodeError

from harness.data import channels
from harness.data.discovery import FilePatterns
from harness.errors import InputError
from harness.models.detection import text_protos
from harness.storage import atomic, files, inputs

log = logging.getLogger(__name__)

FILE_NAME = "label_map.pbtxt"
MAX_ID = 1 << 14
# The fields are in the order of the original's field numbers, so that binary label maps parse too.
_Message = text_protos.message_class(
    "LabelMap", {"item": [{"name": "", "id": 0, "display_name": ""}]}
)


@dataclass(frozen=True)
class LabelMap:
    """The names and ids of a detector's classes."""

    # The display name of each class id.
    names: Mapping[int, str]
    # The class id for each name that a record's `image/object/class/text` may hold.
    ids: Mapping[str, int]

    @classmethod
    def of(cls, names: Mapping[int, str]) -> "LabelMap":
        """Returns a label map for class names that are keyed by id."""
        return cls(dict(sorted(names.items())), {name: number for number, name in names.items()})

    @classmethod
    def read(cls, path: str | Path, what: str) -> "LabelMap":
        """Reads a text or binary label map file, or raises `InputError` if it is invalid.

        `what` is the flag or config field that gave `path`, for error messages.
        """
        path = inputs.local(str(path), what)
        where = f"{what}: {path}"
        names: dict[int, str] = {}
        ids: dict[str, int] = {}
        for item in _items(path, what):
            texts = list(filter(None, (item.display_name, item.name)))
            if item.id == 0 and "background" in texts:
                continue
            if not (0 < item.id <= MAX_ID and texts):
                raise InputError(
                    f"{where}: the item {(texts or [''])[0][:60]!r} has id {item.id}. Every item "
                    f"needs a name and an id from 1 to {MAX_ID:,}; 0 is the background."
                )
            if names.setdefault(item.id, texts[0]) != texts[0]:
                log.warning(
                    "%s: id %d is named both %r and %r. Results use the first name.",
                    where,
                    item.id,
                    names[item.id],
                    texts[0],
                )
            ids.update({text: max(item.id, ids.get(text, 0)) for text in texts})
        if not names:
            raise InputError(f'{where} lists no class. Write each as item {{ id: 1 name: "cat" }}.')
        return cls(dict(sorted(names.items())), ids)

    def write(self, path: Path) -> None:
        """Writes the label map to `path` in protobuf text format."""
        message = _Message(
            item=[{"name": name, "id": number} for number, name in self.names.items()]
        )
        atomic.write_text(path, text_format.MessageToString(message, as_utf8=True))

    def to_json(self) -> dict[str, Any]:
        """Returns the label map as a dictionary, to be stored in a checkpoint's manifest."""
        return {"names": {str(number): x for number, x in self.names.items()}, "ids": {**self.ids}}


def beside(records: FilePatterns) -> LabelMap | None:
    """Reads the label_map.pbtxt that lies beside the first TFRecord file that `records` names.

    Returns None if there is no such file, or if the records come from a SageMaker pipe.
    """
    if channels.pipe_of(records):
        return None
    path = Path(records.expand()[0]).with_name(FILE_NAME)
    return LabelMap.read(path, records.flag) if path.exists() else None


def _items(path: str | Path, what: str) -> Any:
    content = files.read_bytes(path, what, text_protos.MAX_BYTES)
    # A binary label map begins with an item's tag, and holds an id's tag.
    if b"\x10" in content and content.startswith(b"\n"):
        try:
            return _Message.FromString(content).item
        except DecodeError:
            pass
    source = text_protos.Source("\n".join(files.read_lines(path, what)), f"{what}: {path}")
    message = _Message()
    for field, line in source.merge_into(message):
        if field.partition(".")[0] != "item":
            raise InputError(
                f"{source.where}, line {line}: {field} is not a field of a label map. Write each "
                f"class as item {{ id: 1 name: 'cat' }}."
            )
    return message.item
