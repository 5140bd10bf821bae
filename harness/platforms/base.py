"""`Platform`: what a managed training service gives a job, and what it expects back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.cli.flagset import FlagSet


@dataclass(frozen=True)
class Channel:
    """A named input that a platform puts at a path."""

    name: str
    # A job may declare train_0, train_1 and so on, one for each rank of a host. Theirs is "train".
    stem: str
    directory: Path
    # Set for a pipe: the directory in which its passes are counted.
    pipe_state: Path | None
    # Whether each host has only a part of the data.
    is_sharded: bool


class Platform:
    """An ordinary machine, which gives and takes nothing. Other platforms override this."""

    # What messages call `model_dir`.
    model_dir_name = ""

    @classmethod
    def find(cls) -> "Platform | None":
        """An instance, if this process runs on such a platform."""
        return None

    @property
    def channels(self) -> Mapping[str, Channel]:
        return {}

    @property
    def model_dir(self) -> Path | None:
        """Where the platform collects a SavedModel."""
        return None

    def arguments(self, given: Sequence[str]) -> Sequence[str]:
        """A training program's command line, with the platform's own arguments."""
        return given

    def fill_flags(self, flag_set: FlagSet) -> None:
        """Sets the flags that the command line left open."""

    def keep_results(self, output_dir: Path, log_path: Path) -> None:
        """Copies the scores, answers and log to where the platform collects them."""

    def record_failure(self, reason: str) -> None:
        """Tells the platform why the job failed."""
