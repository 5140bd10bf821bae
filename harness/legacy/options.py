"""Passes the flags of `harness.legacy` to the script's process and its children."""

import json
import os
from dataclasses import asdict, dataclass

_VARIABLE = "HARNESS_LEGACY_OPTIONS"


@dataclass(frozen=True)
class Options:
    """The flags of `harness.legacy`, which reach the script's process in an environment variable.

    Attributes:
        tf2: Whether to keep TF2's API and behavior, instead of giving the script TF1's.
        tune: Whether to speed up training on a CPU, through oneDNN, the allocator and thread
            counts.
        throughput_log: The DLLogger file to which Estimators log their training speed, if any.
        throughput_every_steps: The number of steps between two records in that file.
        checkpoint_on_sigterm: Whether a stop signal makes `Estimator.train` save before it exits.
    """

    tf2: bool = False
    tune: bool = True
    throughput_log: str | None = None
    throughput_every_steps: int = 100
    checkpoint_on_sigterm: bool = True

    def as_environment(self) -> dict[str, str]:
        """Returns `{name: value}` for the environment variable that holds these options as JSON."""
        return {_VARIABLE: json.dumps(asdict(self))}

    @classmethod
    def from_environment(cls) -> "Options":
        """Returns the options that `harness.legacy` has put into the environment."""
        return cls(**json.loads(os.environ[_VARIABLE]))
