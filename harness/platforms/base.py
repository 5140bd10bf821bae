"""Defines `Platform`, the interface to a managed training service such as SageMaker.

A service may supply a job's flags and data, and collect its model, results and failure message.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.cli.flagset import FlagSet


@dataclass(frozen=True)
class Channel:
    """A named data input, such as "train", that a training service provides at a local path.

    Attributes:
        name: The channel's name, as the job declares it.
        stem: The name without a rank suffix. A job may declare train_0, train_1 and so on, one for
            each rank of a host, and their stem is "train".
        directory: The path at which the channel's data appears.
        pipe_state: For a Pipe-mode channel, the directory that records how many passes over the
            data have been read. None for a channel of files.
        is_sharded: Whether each host gets only a part of the data.
    """

    name: str
    stem: str
    directory: Path
    pipe_state: Path | None
    is_sharded: bool


class Platform:
    """The environment that a job runs in: where its flags and data come from, and results go.

    This base class is an ordinary machine, which adds no flags and collects no results. A subclass
    for a managed training service overrides its methods.
    """

    # The name of `model_dir` in messages, such as "SM_MODEL_DIR".
    model_dir_name = ""

    @classmethod
    def find(cls) -> "Platform | None":
        """Returns an instance if this process runs on this class's service, and None otherwise."""
        return None

    @property
    def channels(self) -> Mapping[str, Channel]:
        """The training service's data inputs, such as "train", by name, if there are any."""
        return {}

    @property
    def model_dir(self) -> Path | None:
        """The directory from which the service collects a SavedModel, or None if it does not."""
        return None

    def arguments(self, given: Sequence[str]) -> Sequence[str]:
        """Returns a training program's command line, with the training service's flags added.

        `given` is the command line as the process got it, without the program's name. The base
        class returns it unchanged.
        """
        return given

    def fill_flags(self, flag_set: FlagSet) -> None:
        """Lets the training service set flags that the user left unset, such as data paths.

        It is called after the command line has been parsed, and changes the values in `flag_set` in
        place. The base class sets none.
        """

    def keep_results(self, output_dir: Path, log_path: Path) -> None:
        """Copies a run's metrics, predictions and log to where the service collects outputs.

        Args:
            output_dir: The run's output directory.
            log_path: The run's DLLogger file, which may be outside that directory.
        """

    def record_failure(self, reason: str) -> None:
        """Passes the job's error message to the service, which shows it as the failure reason."""
