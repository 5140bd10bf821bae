"""PREFIX.ranks: each rank's input pipeline and random ops, in a run of a plain `model_fn`."""

import dataclasses
import json
import logging
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.checkpoints.manifest import Unreadable, check_version
from harness.errors import first_line

log = logging.getLogger(__name__)

VERSION = 1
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

    def fields(self) -> dict[str, object]:
        """All but the iterator, as JSON values."""
        return {name: value for name, value in vars(self).items() if name != "iterator"}


def write(prefix: Path, states: Sequence[RankState]) -> None:
    if not states:
        return
    with zipfile.ZipFile(f"{prefix}.ranks", "w") as archive:
        archive.writestr(
            _INDEX, json.dumps({"version": VERSION, "ranks": [x.fields() for x in states]})
        )
        for rank, state in enumerate(states):
            archive.writestr(f"iterator-{rank}", state.iterator)


def read(prefix: Path) -> list[RankState]:
    """None are returned if the file is absent or damaged, since the weights are of use without."""
    path = Path(f"{prefix}.ranks")
    if not path.exists():
        return []
    try:
        with zipfile.ZipFile(path) as archive:
            if any(x.file_size > MAX_ITERATOR_BYTES for x in archive.infolist()):
                raise Unreadable("a member is too large")
            check_version(content := json.loads(archive.read(_INDEX)), VERSION, path)
            return [
                dataclasses.replace(RankState(**fields), iterator=archive.read(f"iterator-{rank}"))
                for rank, fields in enumerate(content["ranks"])
            ]
    except (zipfile.BadZipFile, Unreadable, KeyError, TypeError, ValueError) as error:
        log.warning("%s is damaged (%s), so it is ignored.", path, first_line(error))
        return []
