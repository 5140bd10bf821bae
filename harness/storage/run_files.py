"""Names and recognizes the checkpoint files and other files in a run's output directory."""

import re
from pathlib import Path

from harness.errors import InputError
from harness.storage import files

MANIFEST_NAME = "manifest.json"

# The configs and vocabularies that come with a published checkpoint.
COMPANIONS = ("*config.json", "*.config", "*vocab.txt", "*.model")
# The suffix of a shard of a V1 checkpoint (before TensorFlow 0.12), or of the glob pattern for all
# its shards.
V1_SHARD = re.compile(r"-[\d?]{5}-of-(\d{5})$")
# The subdirectory that holds the checkpoint of --keep_best.
BEST_NAME = "best"
# The subdirectory that holds rank 0's checkpoint of a step at which the ranks' weights differed.
DISAGREED_NAME = "disagreed"
# A checkpoint's state holds about 15 kB for each rank.
MAX_STATE_BYTES = 256 << 20
_MEMBER = re.compile(r"model\.ckpt-(\d+)\.(index|meta|json|ranks|data-\d+-of-\d+)")


def step_of(name: str) -> int | None:
    """Returns the step in a checkpoint file's name, such as model.ckpt-100.index, or else None."""
    return int(match[1]) if (match := _MEMBER.fullmatch(name)) else None


def is_diverged(state: Path) -> bool:
    """Returns whether the state file model.ckpt-N.json marks its checkpoint as diverged.

    A file that is missing or unreadable counts as not diverged.
    """
    try:
        health = files.read_json_object(state, "", MAX_STATE_BYTES).get("health")
    except InputError:
        return False
    return isinstance(health, dict) and bool(health.get("diverged"))


def prefix_of(path: Path) -> Path:
    """Returns a checkpoint's prefix, given the prefix itself or one of the checkpoint's files."""
    return Path(re.sub(r"\.(index|meta|ranks|data-\d+-of-\d+)$", "", str(path)))


def meta_graph_of(prefix: Path) -> Path:
    """Returns the path of the .meta file that belongs to a checkpoint prefix."""
    return Path(V1_SHARD.sub("", str(prefix)) + ".meta")
