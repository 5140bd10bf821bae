"""Our own flags, as they reach the script's process and its children."""

import json
import os
from dataclasses import asdict, dataclass

_VARIABLE = "HARNESS_LEGACY_OPTIONS"


@dataclass(frozen=True)
class Options:
    tf2: bool
    throughput_log: str | None
    throughput_every_steps: int
    checkpoint_on_sigterm: bool

    def as_environment(self) -> dict[str, str]:
        return {_VARIABLE: json.dumps(asdict(self))}

    @classmethod
    def from_environment(cls) -> "Options":
        return cls(**json.loads(os.environ[_VARIABLE]))
