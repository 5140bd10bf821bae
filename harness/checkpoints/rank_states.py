"""PREFIX.ranks: each rank's input, random ops and own variables, in a run of a plain `model_fn`."""

import json
import logging
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness.checkpoints.manifest import Unreadable, check_version
from harness.errors import first_line

log = logging.getLogger(__name__)

VERSION = 2
# Of one rank's iterator, which holds whatever its shuffles and caches do.
MAX_ITERATOR_BYTES = 256 << 20
_INDEX = "ranks.json"


@dataclass(frozen=True)
class RankState:
    """What one rank needs, besides the variables, to go on as if it had never stopped."""

    # Philox's counter and key for each random op.
    random: list[list[int]]
    # The graph's seed while the `input_fn` ran, the batches taken so far, and what they came from.
    input_seed: int
    batches: int
    fingerprint: str
    # Serialized by TensorFlow. It is empty if it could not be, or if the input had ended.
    iterator: bytes = b""
    # By name, the serialized values of those variables that the checkpoint's tensors do not give.
    variables: Mapping[str, bytes] = field(default_factory=dict)
    # Set in a run that began with a stream for each rank, whatever they read.
    keeps_own_stream: bool = False

    def fields(self) -> dict[str, object]:
        """JSON values for all but `contents`."""
        fields = {name: value for name, value in vars(self).items() if name != "iterator"}
        return {**fields, "variables": list(self.variables)}

    def contents(self) -> list[bytes]:
        return [self.iterator, *self.variables.values()]

    @classmethod
    def from_parts(cls, fields: Mapping[str, Any], contents: Sequence[bytes]) -> "RankState":
        variables = dict(zip(fields["variables"], contents[1:], strict=True))
        return cls(**{**fields, "iterator": contents[0], "variables": variables})


def write(prefix: Path, states: Sequence[RankState]) -> None:
    if not states:
        return
    with zipfile.ZipFile(f"{prefix}.ranks", "w") as archive:
        archive.writestr(
            _INDEX, json.dumps({"version": VERSION, "ranks": [x.fields() for x in states]})
        )
        for rank, state in enumerate(states):
            for name, content in zip(_members(rank, state.fields()), state.contents(), strict=True):
                archive.writestr(name, content)


def read(prefix: Path) -> list[RankState]:
    """None are returned if the file is absent or damaged, since the weights are of use without."""
    path = Path(f"{prefix}.ranks")
    if not path.exists():
        return []
    try:
        with zipfile.ZipFile(path) as archive:
            # We compress nothing, so only a member that is compressed can outgrow the file.
            if any(
                x.file_size > max(x.compress_size, MAX_ITERATOR_BYTES) for x in archive.infolist()
            ):
                raise Unreadable("a member is too large")
            check_version(content := json.loads(archive.read(_INDEX)), VERSION, path)
            ranks = content["ranks"]
            if content["version"] == 1:
                ranks = _from_version_1(ranks, archive)
            return [
                RankState.from_parts(fields, list(map(archive.read, _members(rank, fields))))
                for rank, fields in enumerate(ranks)
            ]
    except (zipfile.BadZipFile, Unreadable, KeyError, TypeError, ValueError) as error:
        log.warning("%s is damaged (%s), so it is ignored.", path, first_line(error))
        return []


def _members(rank: int, fields: Mapping[str, Any]) -> list[str]:
    numbers = range(len(fields["variables"]))
    return [f"iterator-{rank}", *(f"variable-{rank}-{number}" for number in numbers)]


def _from_version_1(ranks: list[Any], archive: zipfile.ZipFile) -> list[Any]:
    """It did not say whether the ranks took turns, but an iterator's state names its stages."""
    iterator = archive.read("iterator-0")
    is_own = len(ranks) > 1 and bool(iterator) and b"::Shard" not in iterator
    return [{**fields, "variables": [], "keeps_own_stream": is_own} for fields in ranks]
