"""A training program's flags, as far as the container gives them. Explicit flags win."""

import json
import logging
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from harness import files
from harness.checkpoints.store import step_of
from harness.cli.arguments import InputFileParser
from harness.cli.flagset import Flags, FlagSet, suggest
from harness.cluster import launchers
from harness.errors import InputError
from harness.sagemaker.container import Channel, Container
from harness.storage import remote

log = logging.getLogger(__name__)

PROGRAM = "program"
# The toolkit forwards no signal, so only what is saved periodically survives an interruption.
_SECONDS_BETWEEN_SAVES = 300
_SMDISTRIBUTED = "sagemaker_distributed_dataparallel_enabled"


def arguments(container: Container, given: Sequence[str]) -> list[str]:
    """The hyperparameters with their exact values, and then whatever else was given."""
    stated = {
        name: value
        for name, value in container.hyperparameters.items()
        if not name.startswith(("sagemaker_", "_tuning_"))
        and name != PROGRAM
        and value not in (None, "")
    }
    if _is_injected(container, str(stated.get("model_dir"))):
        del stated["model_dir"]
    if isinstance(stated.get("params"), dict):  # That of harness.train is JSON.
        stated["params"] = json.dumps(stated["params"])
    # A flagfile comes first, so that the other hyperparameters can change what it says.
    names = sorted(stated, key=lambda name: name != "flagfile")
    return [*(f"--{name}={_text(stated[name])}" for name in names), *_without_the_toolkits(given)]


def apply(container: Container, flag_set: FlagSet) -> None:
    flags, launch = flag_set.values, launchers.detect()
    if container.hosts > 1 and launch.size == 1:
        raise InputError(
            f"the job has {container.hosts} hosts, and no launcher joins them, so each would train "
            "alone. Enable the estimator's mpi or smdistributed distribution, or use one host."
        )
    _connect_channels(container, flag_set, launch)
    if not any(name in flags and flags[name].present for name in ("output_dir", "model_dir")):
        flags["output_dir"].value = _checkpoint_directory(container)
    suggest(flags, synced_output_dir=True, save_checkpoints_secs=_SECONDS_BETWEEN_SAVES)
    if container.hyperparameters.get(_SMDISTRIBUTED) or os.environ.get("SDP_ENABLED"):
        suggest(flags, herring=True)
    for name in ("model_output_dir", "export_dir"):
        if name in flags:
            suggest(flags, **{name: str(container.model_dir)})


def keep_results(container: Container, output_dir: Path, log_path: Path) -> None:
    """Copies the scores, answers and log to where the platform collects them."""
    target = container.output_data_dir
    files.make_directory(target, "SM_OUTPUT_DATA_DIR")
    for path in {*output_dir.glob("*"), log_path}:
        is_result = path.suffix in (".txt", ".tsv", ".json") and step_of(path.name) is None
        if is_result and path.is_file() and path.parent.resolve() != target.resolve():
            shutil.copyfile(path, target / path.name)


def _is_injected(container: Container, model_dir: str) -> bool:
    """The SDK adds a --model_dir of its own. Checkpoints in the model's archive would bloat it."""
    job = container.hyperparameters.get("sagemaker_job_name") or os.environ.get("TRAINING_JOB_NAME")
    local = ("/opt/ml/model", "/opt/ml/shared/model", str(container.model_dir))
    return model_dir in local or (remote.is_url(model_dir) and model_dir.endswith(f"/{job}/model"))


def _checkpoint_directory(container: Container) -> str:
    if (synced := container.base / "checkpoints").is_dir():
        return str(synced)
    model_dir = str(container.hyperparameters.get("model_dir"))
    if remote.is_url(model_dir) and remote.is_installed(model_dir):
        return model_dir
    log.warning("the job has no checkpoint_s3_uri, so an interruption would lose its checkpoints.")
    return str(container.output_data_dir / "run")


def _text(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(_text, value))
    if isinstance(value, dict):
        return ",".join(f"{key}={_text(value[key])}" for key in sorted(value))
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _without_the_toolkits(given: Sequence[str]) -> Sequence[str]:
    """It passes the hyperparameters too, through a shell that splits some and drops others."""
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


def _connect_channels(container: Container, flag_set: FlagSet, launch: launchers.Launch) -> None:
    flags, channels = flag_set.values, container.channels
    for stem in sorted({channel.stem for channel in channels.values()}):
        targets = flag_set.channels.get(stem, [stem] if stem in flags else [])
        if not targets:
            if not any(f"/{stem}" in str(flags[name].value) for name in flags):
                log.warning(
                    "the channel %s is not read. Name it after a flag, such as %s.",
                    stem,
                    next(iter(flag_set.channels), "init_checkpoint"),
                )
        elif not any(flags[name].value for name in targets):
            flags[targets[0]].value = _path(_own(channels, stem, launch), flags, targets[0])


def _own(channels: dict[str, Channel], stem: str, launch: launchers.Launch) -> Channel:
    channel = channels.get(f"{stem}_{launch.local_rank}") or channels.get(stem)
    count = sum(x.stem == stem != x.name for x in channels.values())
    is_shared_pipe = not count and channel and channel.is_pipe and launch.local_size > 1
    if channel is None or is_shared_pipe or count not in (0, launch.local_size):
        raise InputError(
            f"a host has {launch.local_size} rank(s), and each needs one pipe or channel of its "
            f"own. Declare {stem}_0 to {stem}_{launch.local_size - 1}, or one {stem} in File mode."
        )
    return channel


def _path(channel: Channel, flags: Flags, name: str) -> str:
    """A flag that names one file gets the channel's, if it has only one."""
    if isinstance(flags[name].parser, InputFileParser) and not channel.is_pipe:
        found = list(files.visible_files(channel.directory))
        return str(found[0] if len(found) == 1 else channel.directory)
    return str(channel.directory)
