"""Passes the flags of `harness.legacy` to the script's process and its children."""

import json
import os
from dataclasses import asdict, dataclass

_VARIABLE = "HARNESS_LEGACY_OPTIONS"


@dataclass(frozen=True)
class Options:
    """The flags of `harness.legacy`."""

    tf2: bool = False
    tune: bool = True
    throughput_log: str | None = None
    throughput_every_steps: int = 100
    checkpoint_on_sigterm: bool = True

    def as_environment(self) -> dict[str, str]:
        """Returns the environment variable that carries these options."""
        return {_VARIABLE: json.dumps(asdict(self))}

    @classmethod
    def from_environment(cls) -> "Options":
        """Returns the options that `harness.legacy` has put into the environment."""
        return cls(**json.loads(os.environ[_VARIABLE]))
