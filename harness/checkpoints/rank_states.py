"""Reads and writes model.ckpt-N.ranks, which lets each rank resume exactly where it stopped.

The file is written for a user's Estimator `model_fn` that trains on its own `input_fn`. For each
rank it holds the input iterator, the state of the random ops, and the variables whose values differ
from those in the checkpoint.
"""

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
# The limit for one rank's serialized iterator, which includes its shuffle buffers and caches.
MAX_ITERATOR_BYTES = 256 << 20
_INDEX = "ranks.json"


@dataclass(frozen=True)
class RankState:
    """What one rank needs, besides the checkpoint's tensors, to resume exactly where it stopped."""

    # Philox's counter and key for each random op.
    random: list[list[int]]
    # The graph's seed while the `input_fn` ran, the number of batches consumed so far, and a
    # fingerprint of the input pipeline.
    input_seed: int
    batches: int
    fingerprint: str
    # The serialized iterator. It is empty if TensorFlow could not serialize it, or the input had
    # ended.
    iterator: bytes = b""
    # By name, the serialized values of those variables that the checkpoint's tensors do not give.
    variables: Mapping[str, bytes] = field(default_factory=dict)
    # True if the run began with a separate input stream on each rank, whatever the ranks read.
    # Resuming keeps that arrangement.
    keeps_own_stream: bool = False

    def fields(self) -> dict[str, object]:
        """Returns the state as a JSON object, without the binary parts that `contents` returns.

        The iterator is left out, and "variables" lists only the variables' names.
        """
        fields = {name: value for name, value in vars(self).items() if name != "iterator"}
        return {**fields, "variables": list(self.variables)}

    def contents(self) -> list[bytes]:
        """Returns the binary parts of the state: the iterator, and then each variable's value."""
        return [self.iterator, *self.variables.values()]

    @classmethod
    def from_parts(cls, fields: Mapping[str, Any], contents: Sequence[bytes]) -> "RankState":
        """Rebuilds a state from the results of `fields` and `contents`."""
        variables = dict(zip(fields["variables"], contents[1:], strict=True))
        return cls(**{**fields, "iterator": contents[0], "variables": variables})


def write(prefix: Path, states: Sequence[RankState]) -> None:
    """Writes the states of all ranks to PREFIX.ranks. Writes nothing if `states` is empty."""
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
    """Returns the state of each rank from PREFIX.ranks.

    The list is empty if the file is absent or damaged, since the weights can be resumed without it.
    """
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
        log.warning(
            "%s is damaged (%s), so it is ignored. The weights are restored, but not each rank's "
            "input position and random state.",
            path,
            first_line(error),
        )
        return []


def _members(rank: int, fields: Mapping[str, Any]) -> list[str]:
    numbers = range(len(fields["variables"]))
    return [f"iterator-{rank}", *(f"variable-{rank}-{number}" for number in numbers)]


def _from_version_1(ranks: list[Any], archive: zipfile.ZipFile) -> list[Any]:
    """Returns `ranks`, each rank's JSON from a version 1 .ranks file, with the newer fields added.

    `variables` is empty. Version 1 did not record `keeps_own_stream` either, so that is inferred
    from rank 0's serialized iterator in the zip file `archive`: the ranks split one input stream
    among them if the iterator has a Shard stage, and otherwise each read its own.
    """
    iterator = archive.read("iterator-0")
    is_own = len(ranks) > 1 and bool(iterator) and b"::Shard" not in iterator
    return [{**fields, "variables": [], "keeps_own_stream": is_own} for fields in ranks]
