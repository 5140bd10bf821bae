"""Runs training programs on Amazon SageMaker, turning hyperparameters and channels into flags."""

import contextlib
import difflib
import json
import logging
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.cli.arguments import InputFileParser
from harness.cli.flagset import Flags, FlagSet, set_if_unset
from harness.errors import InputError
from harness.host import launchers
from harness.platforms.base import Channel, Platform
from harness.storage import files, remote
from harness.storage.run_files import step_of

log = logging.getLogger(__name__)
PROGRAM = "program"
# This channel holds the ssh key with which deploy/sagemaker/start.py lets the hosts log in to each
# other.
SSH_CHANNEL = "ssh_key"
# SageMaker's training toolkit forwards no stop signal, so only periodic checkpoints survive an
# interruption.
_SECONDS_BETWEEN_SAVES = 300
_SMDISTRIBUTED = "sagemaker_distributed_dataparallel_enabled"
_FAILURE_CHARACTERS = 1024


@dataclass(frozen=True)
class SageMaker(Platform):
    """A SageMaker training container. `base` is the root of its files, normally /opt/ml."""

    base: Path
    model_dir_name = "SM_MODEL_DIR"

    @classmethod
    def find(cls) -> "SageMaker | None":
        """Returns the SageMaker container that this process runs in, or None outside SageMaker.

        SageMaker's training toolkit sets SM_TRAINING_ENV. An image without the toolkit has only
        TRAINING_JOB_NAME.
        """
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
        """The directory from which SageMaker collects outputs other than the model."""
        return Path(os.environ.get("SM_OUTPUT_DATA_DIR") or self.base / "output/data")

    @property
    def hosts(self) -> int:
        """The number of instances in the training job."""
        hosts = self._config("resourceconfig").get("hosts")
        return len(hosts) if isinstance(hosts, list) else 1

    @property
    def channels(self) -> dict[str, Channel]:
        found, has_hosts = {}, self.hosts > 1
        declared = self._config("inputdataconfig")
        for name, stated in declared.items():
            if not isinstance(stated, Mapping):
                raise InputError(
                    f"SageMaker's inputdataconfig.json has {stated!r} for the channel {name!r}. "
                    "Replace it with a JSON object of the channel's settings."
                )
            is_pipe = str(stated.get("TrainingInputMode")).lower() == "pipe"
            is_sharded = has_hosts and stated.get("S3DistributionType") == "ShardedByS3Key"
            stem, _, number = name.rpartition("_")
            stem = stem if number.isdecimal() and f"{stem}_0" in declared else name
            state = self.base / "pipe_state" if is_pipe else None
            found[name] = Channel(name, stem, self.base / "input/data" / name, state, is_sharded)
        return found

    @property
    def hyperparameters(self) -> dict[str, Any]:
        """The job's hyperparameters by name, including SageMaker's own `sagemaker_*` entries.

        The SageMaker SDK stores each value as a JSON string, which is decoded here.
        """
        return {name: _decoded(value) for name, value in self._config("hyperparameters").items()}

    def arguments(self, given: Sequence[str]) -> list[str]:
        """Returns a command line: the job's hyperparameters as flags, and then the `given` flags.

        `given` is the process's own command line, whose flags override the hyperparameters. The
        hyperparameters are read from SageMaker's config file, leaving out SageMaker's own entries.
        The copy of them that SageMaker's training toolkit appends to `given` is removed.
        """
        stated = {
            name: value
            for name, value in self.hyperparameters.items()
            if not name.startswith(("sagemaker_", "_tuning_"))
            and name != PROGRAM
            and value not in (None, "")
        }
        if self._is_injected(str(stated.get("model_dir"))):
            del stated["model_dir"]
        if isinstance(stated.get("params"), dict):  # harness.train takes --params as JSON.
            stated["params"] = json.dumps(stated["params"])
        # A flagfile comes first, so that the other hyperparameters can change what it says.
        names = sorted(stated, key=lambda name: name != "flagfile")
        return [
            *(f"--{name}={_text(stated[name])}" for name in names),
            *_without_the_toolkits(given),
        ]

    def fill_flags(self, flag_set: FlagSet) -> None:
        flags, launch = flag_set.values, launchers.detect()
        if self.hosts > 1 and launch.size == 1:
            raise InputError(
                f"the SageMaker job has {self.hosts} hosts, and no launcher connects them, so "
                "each would train alone. Enable mpi or smdistributed in the estimator's "
                "`distribution`, or set instance_count=1."
            )
        _connect_channels(self.channels, flag_set, launch)
        if not any(name in flags and flags[name].present for name in ("output_dir", "model_dir")):
            flags["output_dir"].value = self._checkpoint_directory()
        set_if_unset(flags, synced_output_dir=True, save_checkpoints_secs=_SECONDS_BETWEEN_SAVES)
        if self.hyperparameters.get(_SMDISTRIBUTED) or os.environ.get("SDP_ENABLED"):
            set_if_unset(flags, herring=True)
        for name in ("model_output_dir", "export_dir"):
            if name in flags:
                set_if_unset(flags, **{name: str(self.model_dir)})

    def keep_results(self, output_dir: Path, log_path: Path) -> None:
        target = self.output_data_dir
        files.make_directory(target, "SM_OUTPUT_DATA_DIR")
        for path in {*output_dir.glob("*"), log_path}:
            is_result = path.suffix in (".txt", ".tsv", ".json") and step_of(path.name) is None
            if is_result and path.is_file() and path.parent.resolve() != target.resolve():
                shutil.copyfile(path, target / path.name)

    def _is_injected(self, model_dir: str) -> bool:
        """Returns whether the SageMaker SDK added this --model_dir, rather than the user.

        The SDK adds either an S3 URL that ends in JOB_NAME/model, or the local model directory,
        such as /opt/ml/model. Neither is passed on as a flag, and `_checkpoint_directory` chooses
        where checkpoints go: it prefers /opt/ml/checkpoints, and falls back on the S3 URL. It never
        chooses the local model directory, all of which SageMaker packs into model.tar.gz.
        """
        job = self.hyperparameters.get("sagemaker_job_name") or os.environ.get("TRAINING_JOB_NAME")
        local = ("/opt/ml/model", "/opt/ml/shared/model", str(self.model_dir))
        return model_dir in local or (
            remote.is_url(model_dir) and model_dir.endswith(f"/{job}/model")
        )

    def _checkpoint_directory(self) -> str:
        if (synced := self.base / "checkpoints").is_dir():
            return str(synced)
        model_dir = str(self.hyperparameters.get("model_dir"))
        if remote.is_url(model_dir) and remote.is_installed(model_dir):
            return model_dir
        log.warning(
            "the SageMaker job has no checkpoint_s3_uri, so an interruption would lose its "
            "checkpoints. Set checkpoint_s3_uri on the estimator to keep them."
        )
        return str(self.output_data_dir / "run")

    def record_failure(self, reason: str) -> None:
        """Writes the error message to SageMaker's failure file, unless that file already exists.

        The first error is kept, because later errors of other ranks and of the toolkit are only its
        consequences.
        """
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
    # Keep a float as text, so that a name such as 1.10 keeps its spelling. A numeric flag parses
    # the text anyway.
    return value if isinstance(decoded, float) and not decoded.is_integer() else decoded


def _text(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(_text, value))
    if isinstance(value, dict):
        return ",".join(f"{key}={_text(value[key])}" for key in sorted(value))
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _without_the_toolkits(given: Sequence[str]) -> Sequence[str]:
    """Returns the command line `given` without the hyperparameters that SageMaker appended to it.

    SageMaker's training toolkit lists those arguments in SM_USER_ARGS. It passes them through a
    shell, which splits some values and drops others, so they are compared without spaces and
    quotes. If `given` does not end with them, it is returned unchanged.
    """
    try:
        passed = " ".join(json.loads(os.environ.get("SM_USER_ARGS") or "[]"))
    except (ValueError, TypeError):
        return given

    def bare(text: str) -> str:
        return re.sub(r"""[\s'"]""", "", text)

    for start in range(len(given)):
        if bare("".join(given[start:])) == bare(passed):
            return given[:start]
    return given


def _connect_channels(
    channels: dict[str, Channel], flag_set: FlagSet, launch: launchers.Launch
) -> None:
    """Sets each data flag that has no value to the path of the SageMaker channel meant for it.

    A channel is a named input of the job, such as "train". It fills the flag that the program
    declared for it with `FlagSet.channel`, or else the flag of the same name. A channel that no
    flag uses causes a warning, or an `InputError` if its name looks misspelt.

    Args:
        channels: The job's channels, by name.
        flag_set: The program's parsed flags, which are changed in place.
        launch: Gives this process's local rank, which picks among train_0, train_1 and so on.
    """
    flags = flag_set.values
    for stem in sorted({channel.stem for channel in channels.values()} - {SSH_CHANNEL}):
        targets = flag_set.channels.get(stem, [stem] if stem in flags else [])
        if not targets:
            if not any(f"/{stem}" in str(flags[name].value) for name in flags):
                _refuse_misspelling(stem, channels, flag_set)
                log.warning(
                    "no flag reads the SageMaker channel %s. Unless your own code reads it, "
                    "rename it to a channel or flag that the program knows, such as %s.",
                    stem,
                    next(iter(flag_set.channels), "init_checkpoint"),
                )
        elif not any(flags[name].value for name in targets):
            flags[targets[0]].value = _path(_own(channels, stem, launch), flags, targets[0])


def _refuse_misspelling(stem: str, channels: dict[str, Channel], flag_set: FlagSet) -> None:
    """Raises an `InputError` if a SageMaker channel that no flag uses seems to be misspelt.

    That is so if its name is close to that of a channel or input flag which the program knows, and
    which has no data yet. Other unused channels are allowed, since the user's own code may read
    them.

    Args:
        stem: The unused channel's name, without any rank suffix such as _0.
        channels: All of the job's channels (named data inputs), by name.
        flag_set: The program's parsed flags.
    """
    flags, stems = flag_set.values, {channel.stem for channel in channels.values()}
    named = [name for name in flags if isinstance(flags[name].parser, InputFileParser)]
    known: dict[str, Sequence[str]] = {name: [name] for name in (*named, "init_checkpoint")}
    known |= flag_set.channels
    supplied = {target for name in stems for target in known.get(name, ())}
    unset = [
        name
        for name, targets in known.items()
        if not any(x in supplied or x not in flags or flags[x].value for x in targets)
    ]
    if nearest := difflib.get_close_matches(stem.lower(), unset, n=1, cutoff=0.8):
        raise InputError(
            f"no flag reads the SageMaker channel {stem}, which seems to mean {nearest[0]}. "
            f"Rename the channel to {nearest[0]}."
        )


def _own(channels: dict[str, Channel], stem: str, launch: launchers.Launch) -> Channel:
    """Returns the SageMaker channel that this rank reads: STEM_<local rank>, or else STEM.

    Args:
        channels: All of the job's channels (named data inputs), by name.
        stem: A channel's name without a rank suffix, such as "train".
        launch: Gives this process's local rank, and the number of ranks on its host.

    Raises:
        InputError: If there are numbered channels but not one for each rank of the host, or if
            several ranks would share one Pipe-mode channel.
    """
    channel = channels.get(f"{stem}_{launch.local_rank}") or channels.get(stem)
    count = sum(x.stem == stem != x.name for x in channels.values())
    is_shared_pipe = not count and channel and channel.pipe_state and launch.local_size > 1
    if channel is None or is_shared_pipe or count not in (0, launch.local_size):
        raise InputError(
            f"each host has {launch.local_size} rank(s), but the SageMaker job does not have one "
            f"{stem} channel for each rank. Declare {stem}_0 to {stem}_{launch.local_size - 1}, "
            f"or a single {stem} channel in File mode, which ranks can share."
        )
    return channel


def _path(channel: Channel, flags: Flags, name: str) -> str:
    """Returns the path that the flag `name`, one of `flags`, gets from a SageMaker data channel.

    That is the channel's directory. But if the flag takes a single file, and the channel holds
    exactly one and is not in Pipe mode, it is the path of that file.
    """
    if isinstance(flags[name].parser, InputFileParser) and not channel.pipe_state:
        found = list(files.visible_files(channel.directory))
        return str(found[0] if len(found) == 1 else channel.directory)
    return str(channel.directory)
