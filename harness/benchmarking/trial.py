"""What turns a training program into one trial of a sweep, from inside that program."""

import dataclasses
import json
import os
from dataclasses import dataclass
from pathlib import Path

from harness.bundle import Job, Model
from harness.cli.arguments import OutputParser
from harness.cli.flagset import Flags
from harness.cluster.launchers import Launch
from harness.data.discovery import FilePatterns
from harness.errors import InputError
from harness.reporting import dllogger
from harness.reporting.style import LogStyle

_VARIABLE = "HARNESS_TRIAL"

_BATCH_FLAGS = ("train_batch_size", "batch_size")
# Longer than any trial, and unlike any warm-up, which some schedules must not equal.
_ENDLESS = 1_000_003


@dataclass(frozen=True)
class Trial:
    """It travels to the ranks in an environment variable."""

    # Everything that the program writes goes here.
    directory: str
    warm_up_steps: int
    timed_steps: int
    # None leaves the program's own.
    batch_size: int | None

    @property
    def environment(self) -> dict[str, str]:
        return {**os.environ, _VARIABLE: json.dumps(dataclasses.asdict(self))}

    @property
    def log(self) -> Path:
        return Path(self.directory, dllogger.USUAL_NAME)


def is_running() -> bool:
    return _VARIABLE in os.environ


def plan(model: Model, flags: Flags, launch: Launch) -> Job:
    """The model's own plan, unless a sweep started this process."""
    if not is_running():
        return model.plan(flags, launch.size)
    from harness.benchmarking import synthetic  # It loads NumPy, which many programs never need.

    trial = Trial(**json.loads(os.environ[_VARIABLE]))
    directory = Path(trial.directory, f"rank-{launch.rank}")
    directory.mkdir()
    batch_flag = next((name for name in _BATCH_FLAGS if name in flags), None)
    if batch_flag is None:
        raise InputError(
            f"{model.name} has no --{' or --'.join(_BATCH_FLAGS)} to sweep. Define one of them."
        )
    if trial.batch_size:
        flags[batch_flag].parse(str(trial.batch_size))
    _refuse_overrides(flags)
    _only_time(flags, trial, directory)
    model.stand_in(flags, directory)
    job = model.plan(flags, launch.size)
    assert job.train, "a model's plan must train when --do_train is set"

    train = job.train
    if synthetic.is_possible(train):
        synthetic.write(train, records := directory / "synthetic", train.batch_size * launch.size)
        train = dataclasses.replace(train, data=FilePatterns("synthetic data", str(records)))
    style = LogStyle()
    style.unit, style.warm_up_updates = job.log_style.unit, trial.warm_up_steps
    batch = flags[batch_flag].value or train.batch_size
    if not batch:
        raise InputError(f"the model has no --{batch_flag} of its own. Give --batch_sizes.")
    facts = {"batch_flag": batch_flag, "batch_flag_value": batch}

    def timed(job: Job) -> Job:
        adapt = job.adapt
        return dataclasses.replace(
            job,
            train=job.train and dataclasses.replace(job.train, data=train.data),
            facts={**job.facts, **facts},
            log_style=style,
            eval=None,
            validation=None,
            export=None,
            adapt=(lambda found: timed(adapt(found))) if adapt else None,
        )

    return timed(job)


def _refuse_overrides(flags: Flags) -> None:
    """These would undo a trial's own flags, and those that are recommended."""
    for name, is_set, remedy in (
        ("manual_fp16", flags.manual_fp16, "give --precisions=float16"),
        ("amp_dtype", flags.amp_dtype and not flags.amp, "give --precisions"),
        ("force_xla", flags.force_xla and not flags.use_xla, "give --xla_modes=on"),
        ("profile_steps", flags.profile_steps, "give it to the program alone"),
    ):
        if is_set:
            raise InputError(f"--{name} does not go with a sweep. Drop it, and {remedy}.")


def _only_time(flags: Flags, trial: Trial, directory: Path) -> None:
    for name in flags:
        flag = flags[name]
        if isinstance(flag.parser, OutputParser) and (flag.value or name == "output_dir"):
            flag.parse(str(directory / flag.name))
    settings = {
        "benchmark": True,
        "do_train": True,
        "do_eval": False,
        "do_predict": False,
        "eval_every_steps": 0,
        "keep_best": "",
        "wandb_project": "",
        "num_train_steps": _ENDLESS,
        "run_steps": trial.warm_up_steps + trial.timed_steps,
        "display_loss_steps": 1,
        "dllog_path": trial.log,
    }
    for name, value in settings.items():
        if name in flags:
            flags[name].parse(str(value))
