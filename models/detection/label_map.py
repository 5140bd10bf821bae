"""The Object Detection API's label maps."""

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
# In the order of the original's field numbers, so that its binary form reads too.
_Message = text_protos.message_class(
    "LabelMap", {"item": [{"name": "", "id": 0, "display_name": ""}]}
)


@dataclass(frozen=True)
class LabelMap:
    """The names and ids of a detector's classes."""

    # What reports call each id.
    names: Mapping[int, str]
    # The id for each text that a record may hold.
    ids: Mapping[str, int]

    @classmethod
    def of(cls, names: Mapping[int, str]) -> "LabelMap":
        return cls(dict(sorted(names.items())), {name: number for number, name in names.items()})

    @classmethod
    def read(cls, path: str | Path, what: str) -> "LabelMap":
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
                    f"{where}: the item {(texts or [''])[0][:60]!r} has id {item.id}. Give each a "
                    f"name, and an id from 1 to {MAX_ID:,}; 0 is the background."
                )
            if names.setdefault(item.id, texts[0]) != texts[0]:
                log.warning(
                    "%s: id %d is both %r and %r.", where, item.id, names[item.id], texts[0]
                )
            ids.update({text: max(item.id, ids.get(text, 0)) for text in texts})
        if not names:
            raise InputError(f'{where} lists no class. Write each as item {{ id: 1 name: "cat" }}.')
        return cls(dict(sorted(names.items())), ids)

    def write(self, path: Path) -> None:
        message = _Message(
            item=[{"name": name, "id": number} for number, name in self.names.items()]
        )
        atomic.write_text(path, text_format.MessageToString(message, as_utf8=True))

    def to_json(self) -> dict[str, Any]:
        return {"names": {str(number): x for number, x in self.names.items()}, "ids": {**self.ids}}


def beside(records: FilePatterns) -> LabelMap | None:
    """The one that `harness.records` left with these records."""
    if channels.pipe_of(records):
        return None
    path = Path(records.expand()[0]).with_name(FILE_NAME)
    return LabelMap.read(path, records.flag) if path.exists() else None


def from_json(content: Any) -> LabelMap | None:
    if not content:
        return None
    try:
        names = {int(number): str(name) for number, name in content["names"].items()}
        return LabelMap(names, {text: int(number) for text, number in content["ids"].items()})
    except (AttributeError, LookupError, TypeError, ValueError):
        raise InputError("the classes in the manifest are damaged. Restore it.") from None


def _items(path: str | Path, what: str) -> Any:
    content = files.read_bytes(path, what, text_protos.MAX_BYTES)
    if b"\x10" in content and content.startswith(b"\n"):  # The tags of an id and of an item.
        try:
            return _Message.FromString(content).item
        except DecodeError:
            pass
    source, message = (
        text_protos.Source("\n".join(files.read_lines(path, what)), f"{what}: {path}"),
        _Message(),
    )
    for field, line in source.merge_into(message):
        if field.partition(".")[0] != "item":
            raise InputError(
                f"{source.where}, line {line}: {field} is not a label map's. Write item."
            )
    return message.item
