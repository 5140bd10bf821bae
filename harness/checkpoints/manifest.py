"""The JSON files that describe a run and each of its checkpoints (docs/formats.md)."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness import files
from harness.errors import InputError

MANIFEST_NAME = "manifest.json"
MANIFEST_VERSION = 1
STATE_VERSION = 1


class Unreadable(Exception):
    """A file of ours is damaged, as opposed to written by a newer release."""


@dataclass(frozen=True)
class Manifest:
    model: str
    config: dict[str, Any]
    serving: dict[str, Any]
    seed: int
    # How many times training has been started in this directory.
    attempt: int
    # Choices that follow from the flags and the hardware.
    settings: dict[str, Any]
    flags: dict[str, Any]
    versions: dict[str, Any]
    # What `eval_results.txt` was computed from, so that a finished job need not repeat it.
    evaluated: dict[str, Any] = dataclasses.field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        return {"version": MANIFEST_VERSION, **dataclasses.asdict(self)}

    @classmethod
    def from_json(cls, content: Any, path: Path) -> "Manifest":
        _check_version(content, MANIFEST_VERSION, path)
        values = {}
        for field in dataclasses.fields(cls):
            kind: Any = getattr(field.type, "__origin__", field.type)
            values[field.name] = _typed(content, field.name, kind, path)
        return cls(**values)

    def write(self, directory: Path) -> None:
        files.write_text(directory / MANIFEST_NAME, json.dumps(self.to_json(), indent=2) + "\n")

    @classmethod
    def read(cls, directory: Path) -> "Manifest | None":
        path = directory / MANIFEST_NAME
        return cls.from_json(_load(path), path) if path.exists() else None


@dataclass(frozen=True)
class State:
    """What a checkpoint needs besides its tensors. It lies beside them, in PREFIX.json."""

    manifest: Manifest
    # By the fingerprint of each set of files: [seed, epoch, window, record].
    positions: dict[str, list[int]]
    # The --keep_best metric and its value, if this checkpoint was the best when saved.
    best: dict[str, float]

    def write(self, prefix: Path) -> None:
        content = {"version": STATE_VERSION, **vars(self), "manifest": self.manifest.to_json()}
        Path(f"{prefix}.json").write_text(json.dumps(content, indent=2) + "\n")

    @classmethod
    def read(cls, prefix: Path) -> "State | None":
        path = Path(f"{prefix}.json")
        if not path.exists():
            return None
        content = _load(path)
        _check_version(content, STATE_VERSION, path)
        positions, best = (_typed(content, key, dict, path) for key in ("positions", "best"))
        for position in positions.values():
            valid = isinstance(position, list) and len(position) == 4
            if not (valid and all(isinstance(n, int) and 0 <= n < 2**63 for n in position)):
                raise Unreadable(f"{path} holds an invalid data position")
        if not all(isinstance(value, float) for value in best.values()):
            raise Unreadable(f"{path} holds an invalid metric")
        return cls(Manifest.from_json(content.get("manifest"), path), positions, best)


def _load(path: Path) -> dict[str, Any]:
    try:
        return files.read_json_object(path, "run description")
    except InputError:
        raise Unreadable(f"{path} is not readable JSON") from None


def _check_version(content: Any, newest: int, path: Path) -> None:
    if (version := _typed(content, "version", int, path)) > newest:
        raise InputError(
            f"{path} has format version {version}, and this release reads up to {newest}. "
            "Upgrade harness."
        )


def _typed(content: Any, key: str, kind: type, path: Path) -> Any:
    if not isinstance(content, dict) or not isinstance(content.get(key), kind):
        raise Unreadable(f"{path} has no valid {key!r}")
    return content[key]
