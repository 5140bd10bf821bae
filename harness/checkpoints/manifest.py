"""Reads and writes the JSON files that describe a run and each of its checkpoints.

docs/reference/formats.md describes the formats.
"""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness import masking
from harness.checkpoints.health import Health
from harness.errors import InputError
from harness.storage import atomic, files
from harness.storage.run_files import MANIFEST_NAME, MAX_STATE_BYTES

MANIFEST_VERSION = 1
STATE_VERSION = 3
# The prefix of a user's own model's name in a manifest.
OWN_PREFIX = "own:"


class Unreadable(Exception):
    """Raised when a checkpoint or manifest is damaged.

    A file from a newer release is not damaged, and raises `InputError` instead.
    """


@dataclass(frozen=True)
class Manifest:
    """The content of manifest.json: a run's model, config, seed, flags and library versions."""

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
        """Returns the manifest as a JSON object, with its format version."""
        return {"version": MANIFEST_VERSION, **dataclasses.asdict(self)}

    @classmethod
    def from_json(cls, content: Any, path: Path) -> "Manifest":
        """Builds a `Manifest` from parsed JSON, with any secrets among its flags masked.

        It raises `Unreadable` if a field is missing or mistyped, and `InputError` if a newer
        release wrote it. `path` is the file that `content` came from, and is used only in those
        messages.
        """
        check_version(content, MANIFEST_VERSION, path)
        values = _fields_of(cls, content, path)
        # An earlier release may have recorded secrets.
        return cls(**values | {"flags": masking.masked(values["flags"])})

    def masked(self) -> "Manifest":
        """Returns a copy in which secrets, such as tokens and passwords, are hidden.

        They are masked in `flags`, and for a user's own model also in `config`, `serving` and
        `settings`.
        """
        names = ["flags"]
        if self.model.startswith(OWN_PREFIX):
            names += ["config", "serving", "settings"]
        changes = {name: masking.masked(getattr(self, name)) for name in names}
        return dataclasses.replace(self, **changes)

    def write(self, directory: Path) -> None:
        """Writes manifest.json in `directory`, atomically."""
        atomic.write_text(directory / MANIFEST_NAME, json.dumps(self.to_json(), indent=2) + "\n")

    @classmethod
    def read(cls, directory: Path) -> "Manifest | None":
        """Returns a directory's manifest, or None if absent. Raises `Unreadable` if damaged."""
        path = directory / MANIFEST_NAME
        return cls.from_json(_load(path), path) if path.exists() else None


@dataclass(frozen=True)
class CheckpointState:
    """The content of model.ckpt-N.json: what resuming needs besides the checkpoint's tensors."""

    manifest: Manifest
    # The data position, by the fingerprint of each set of files. It is [seed, epoch, window,
    # record], or in the sharded order a `Cursor` for each rank.
    positions: dict[str, list[Any]]
    # The --keep_best metric and its value, if this checkpoint was the best when saved.
    best: dict[str, float]
    health: Health | None = None

    @property
    def diverged(self) -> bool:
        """Whether training had diverged when the checkpoint was saved."""
        return bool(self.health and self.health.diverged)

    def write(self, prefix: Path) -> None:
        """Writes the state to PREFIX.json."""
        content = {"version": STATE_VERSION, **vars(self), "manifest": self.manifest.to_json()}
        # On one line, since the cursors of many ranks hold many numbers.
        Path(f"{prefix}.json").write_text(json.dumps(content, default=vars) + "\n")

    @classmethod
    def read(cls, prefix: Path) -> "CheckpointState | None":
        """Returns the state in PREFIX.json, or None if absent. Raises `Unreadable` if damaged."""
        path = Path(f"{prefix}.json")
        if not path.exists():
            return None
        content = _load(path)
        check_version(content, STATE_VERSION, path)
        positions, best = (_typed(content, key, dict, path) for key in ("positions", "best"))
        for position in positions.values():
            if not (_has_form(position, "nnnn") or _are_cursors(position)):
                raise Unreadable(f"{path} holds an invalid data position")
        if not all(isinstance(value, float) for value in best.values()):
            raise Unreadable(f"{path} holds an invalid metric")
        stated = content.get("health")
        health = Health(**_fields_of(Health, stated, path)) if stated else None
        return cls(Manifest.from_json(content.get("manifest"), path), positions, best, health)


def _has_form(values: Any, form: str) -> bool:
    """Returns whether `values` is a list whose items have the types that `form` spells.

    In `form`, "n" is a non-negative 64-bit integer, "f" is a float, and "l" is a list.
    """
    kinds = [{"n": int, "f": float, "l": list}[letter] for letter in form]
    return (
        isinstance(values, list)
        and len(values) == len(kinds)
        and all(map(isinstance, values, kinds))
        and all(0 <= value < 2**63 for value in values if isinstance(value, int))
    )


def _are_cursors(values: Any) -> bool:
    return (
        isinstance(values, list)
        and all(_is_cursor(x) and x[1] == len(values) for x in values)
        and [cursor[0] for cursor in values] == list(range(max(len(values), 1)))
        and all(_has_form(piece, "nnnnnnnf") for x in values for piece in x[6] + x[7])
    )


def _is_cursor(cursor: Any) -> bool:
    if _has_form(cursor, "nnnnnnll"):  # Version 2 has a block size in place of the layouts.
        return bool(cursor[3])
    return (
        _has_form(cursor, "nnnlnnlln")
        and bool(cursor[3])
        and all(_has_form(layout, "nnnn") and layout[1] for layout in cursor[3])
    )


def _load(path: Path) -> dict[str, Any]:
    try:
        return files.read_json_object(path, "run description", MAX_STATE_BYTES)
    except InputError:
        raise Unreadable(f"{path} is not readable JSON") from None


def check_version(content: Any, newest: int, path: Path) -> None:
    """Checks that this release can read a file, by the "version" in its parsed JSON, `content`.

    It raises `InputError` if the version is above `newest`, and `Unreadable` if there is no integer
    version. `path` names the file in those messages.
    """
    if (version := _typed(content, "version", int, path)) > newest:
        raise InputError(
            f"{path} has format version {version}, but this release of harness reads only "
            f"versions up to {newest}. Upgrade harness."
        )


def _fields_of(cls: Any, content: Any, path: Path) -> dict[str, Any]:
    """Returns the value of each field of the dataclass `cls` from the JSON object `content`.

    If one is missing or has the wrong type, it raises `Unreadable`, naming the file `path`.
    """
    return {
        field.name: _typed(content, field.name, getattr(field.type, "__origin__", field.type), path)
        for field in dataclasses.fields(cls)
    }


def _typed(content: Any, key: str, kind: Any, path: Path) -> Any:
    if not isinstance(content, dict) or not isinstance(content.get(key), kind):
        raise Unreadable(f"{path} has no valid {key!r}")
    return content[key]
