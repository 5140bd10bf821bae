"""One trial of a sweep: a process that trains a program's model for a few timed steps."""

import dataclasses
import functools
import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path

from harness import app
from harness.benchmark import synthetic
from harness.cli.arguments import OutputParser
from harness.cli.flagset import Flags
from harness.data.discovery import FilePatterns
from harness.errors import InputError
from harness.host import launchers
from harness.logs import dllogger
from harness.logs.style import LogStyle
from harness.spec import Job, Model
from harness.training import runner
from harness.user_models import loader, user_errors

_VARIABLE = "HARNESS_TRIAL"

_BATCH_FLAGS = ("train_batch_size", "batch_size")
# Longer than any trial, and unlike any warm-up, which some schedules must not equal.
_ENDLESS = 1_000_003


@dataclass(frozen=True)
class Trial:
    """What a sweep asks of one trial. It travels to the ranks in an environment variable."""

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


def main() -> None:
    """Runs the training program that the first argument names, with the others as its flags."""
    trial, (name, *arguments) = Trial(**json.loads(os.environ[_VARIABLE])), sys.argv[1:]
    define_flags, model_of = loader.training_program(name)
    directory = Path(trial.directory, f"rank-{launchers.detect().rank}")
    directory.mkdir()

    def train(flags: Flags) -> None:
        with user_errors.explained(flags):
            model = model_of(flags)
            timed = functools.partial(plan, model, trial, directory)
            runner.run(dataclasses.replace(model, plan=timed), flags)

    app.run(train, define_flags, arguments, lambda flags: only_time(flags, trial, directory))


def plan(model: Model, trial: Trial, directory: Path, flags: Flags, ranks: int) -> Job:
    """The model's own plan, at the trial's batch size, on synthetic data and with no evaluation."""
    batch_flag = next((name for name in _BATCH_FLAGS if name in flags), None)
    if batch_flag is None:
        raise InputError(
            f"{model.name} has no --{' or --'.join(_BATCH_FLAGS)} to sweep. Define one of them."
        )
    if trial.batch_size:
        flags[batch_flag].parse(str(trial.batch_size))
    model.use_synthetic_data(flags, directory)
    job = model.plan(flags, ranks)
    assert job.train, "a model's plan must train when --do_train is set"

    train = job.train
    if synthetic.is_possible(train):
        synthetic.write(train, records := directory / "synthetic", train.batch_size * ranks)
        train = dataclasses.replace(train, data=FilePatterns("synthetic data", str(records)))
    style = LogStyle()
    style.unit, style.warm_up_updates = job.log_style.unit, trial.warm_up_steps
    batch = flags[batch_flag].value or train.batch_size
    if not batch:
        raise InputError(f"the model has no --{batch_flag} of its own. Give --batch_sizes.")
    logged = {"batch_flag": batch_flag, "batch_flag_value": batch}

    def timed(job: Job) -> Job:
        adapt = job.with_checkpoint
        return dataclasses.replace(
            job,
            train=job.train and dataclasses.replace(job.train, data=train.data),
            logged_settings={**job.logged_settings, **logged},
            log_style=style,
            eval=None,
            evaluation=dataclasses.replace(job.evaluation, validation=None),
            export=None,
            with_checkpoint=(lambda found: timed(adapt(found))) if adapt else None,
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


def only_time(flags: Flags, trial: Trial, directory: Path) -> None:
    _refuse_overrides(flags)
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


if __name__ == "__main__":
    main()
