"""The container's directories, channels, hosts and hyperparameters."""

import contextlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness import files
from harness.errors import InputError

_FAILURE_CHARACTERS = 1024


@dataclass(frozen=True)
class Channel:
    name: str
    # A job may declare train_0, train_1 and so on, one for each rank of a host. Theirs is "train".
    stem: str
    directory: Path
    is_pipe: bool
    # Whether each host has only a part of the data.
    is_sharded: bool


@dataclass(frozen=True)
class Container:
    base: Path

    @classmethod
    def find(cls) -> "Container | None":
        """The toolkit sets SM_TRAINING_ENV. An image without it has only the job's name."""
        environ = os.environ
        given = environ.get("SM_INPUT_DIR")
        base = Path(given).parent if given else Path(environ.get("SAGEMAKER_BASE_DIR", "/opt/ml"))
        is_job = "SM_TRAINING_ENV" in environ or "TRAINING_JOB_NAME" in environ
        return cls(base) if is_job and (base / "input/config").is_dir() else None

    @property
    def model_dir(self) -> Path:
        return Path(os.environ.get("SM_MODEL_DIR") or self.base / "model")

    @property
    def output_data_dir(self) -> Path:
        return Path(os.environ.get("SM_OUTPUT_DATA_DIR") or self.base / "output/data")

    @property
    def hosts(self) -> int:
        hosts = self._config("resourceconfig").get("hosts")
        return len(hosts) if isinstance(hosts, list) else 1

    @property
    def channels(self) -> dict[str, Channel]:
        found, has_hosts = {}, self.hosts > 1
        declared = self._config("inputdataconfig")
        for name, stated in declared.items():
            if not isinstance(stated, Mapping):
                raise InputError(
                    f"inputdataconfig.json does not describe the channel {name!r}. Correct it."
                )
            is_pipe = str(stated.get("TrainingInputMode")).lower() == "pipe"
            is_sharded = has_hosts and stated.get("S3DistributionType") == "ShardedByS3Key"
            stem, _, number = name.rpartition("_")
            stem = stem if number.isdecimal() and f"{stem}_0" in declared else name
            found[name] = Channel(name, stem, self.base / "input/data" / name, is_pipe, is_sharded)
        return found

    @property
    def hyperparameters(self) -> dict[str, Any]:
        """The SDK stores each value as JSON in a string. The platform's own are among them."""
        return {name: _decoded(value) for name, value in self._config("hyperparameters").items()}

    def channel_at(self, path: str) -> Channel | None:
        return next((x for x in self.channels.values() if x.directory == Path(path)), None)

    def record_failure(self, reason: str) -> None:
        """The first reason stands: those of other ranks and of the toolkit only follow from it."""
        with contextlib.suppress(OSError):
            (self.base / "output").mkdir(exist_ok=True)
            with (self.base / "output/failure").open("x", errors="replace") as file:
                file.write(reason[:_FAILURE_CHARACTERS])

    def _config(self, name: str) -> dict[str, Any]:
        path = self.base / f"input/config/{name}.json"
        return files.read_json_object(path, "SageMaker's config") if path.exists() else {}


def _decoded(value: Any) -> Any:
    try:
        decoded = json.loads(value)
    except (TypeError, ValueError, RecursionError):
        return value
    # A name such as 1.10 must keep its spelling, which serves a number's flag as well.
    return value if isinstance(decoded, float) and not decoded.is_integer() else decoded
