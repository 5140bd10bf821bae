"""The names of the files in a run's directory."""

import re
from pathlib import Path

from harness.errors import InputError
from harness.storage import files

MANIFEST_NAME = "manifest.json"

# The configs and vocabularies that come with a published checkpoint.
COMPANIONS = ("*config.json", "*.config", "*vocab.txt", "*.model")
# Ends the files of a sharded checkpoint of before TensorFlow 0.12, and the pattern that names them.
V1_SHARD = re.compile(r"-[\d?]{5}-of-(\d{5})$")
# The subdirectory that holds the checkpoint of --keep_best.
BEST_NAME = "best"
# The subdirectory that holds rank 0's checkpoint of a step at which the ranks' weights differed.
DISAGREED_NAME = "disagreed"
# A checkpoint's state holds about 15 kB for each rank.
MAX_STATE_BYTES = 256 << 20
_MEMBER = re.compile(r"model\.ckpt-(\d+)\.(index|meta|json|ranks|data-\d+-of-\d+)")


def step_of(name: str) -> int | None:
    """The step in the name of a checkpoint's file, or None for any other file."""
    return int(match[1]) if (match := _MEMBER.fullmatch(name)) else None


def is_diverged(state: Path) -> bool:
    """Whether the checkpoint of that PREFIX.json was saved after its run had gone wrong."""
    try:
        health = files.read_json_object(state, "", MAX_STATE_BYTES).get("health")
    except InputError:
        return False
    return isinstance(health, dict) and bool(health.get("diverged"))


def prefix_of(path: Path) -> Path:
    """The prefix, given it or any file of the checkpoint."""
    return Path(re.sub(r"\.(index|meta|ranks|data-\d+-of-\d+)$", "", str(path)))


def meta_graph_of(prefix: Path) -> Path:
    return Path(V1_SHARD.sub("", str(prefix)) + ".meta")
