"""The process of one benchmark trial, which trains a program's model for a few timed steps."""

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
# The value for --num_train_steps. It is longer than any trial, and an unusual number because some
# learning rate schedules reject a total that equals their warm-up steps.
_ENDLESS = 1_000_003


@dataclass(frozen=True)
class Trial:
    """The parameters of one benchmark trial, passed to its ranks in an environment variable."""

    # Everything that the program writes goes here.
    directory: str
    warm_up_steps: int
    timed_steps: int
    # None keeps the training program's own batch size.
    batch_size: int | None

    @property
    def environment(self) -> dict[str, str]:
        """The environment for the trial's process: this one's, plus the trial's parameters."""
        return {**os.environ, _VARIABLE: json.dumps(dataclasses.asdict(self))}

    @property
    def log(self) -> Path:
        """The path of the DLLogger file that the trial writes."""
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
    """Returns the model's `Job`, changed to train on synthetic data with no evaluation or export.

    A `Job` is a `model_fn` with its inputs. This function replaces `Model.plan` during a benchmark
    trial, which is a short, timed training run.

    Args:
        model: The model to time.
        trial: Gives the batch size and the number of warm-up steps.
        directory: This rank's scratch directory, in which the synthetic data is written.
        flags: The training program's flags. The batch size and data flags are changed in place.
        ranks: The number of ranks in the trial.
    """
    batch_flag = next((name for name in _BATCH_FLAGS if name in flags), None)
    if batch_flag is None:
        raise InputError(
            f"{model.name} has no --{' or --'.join(_BATCH_FLAGS)} flag, so the benchmark cannot "
            "set its batch size. Define one of these flags in the model's define_flags."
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
        raise InputError(f"--{batch_flag} has no value. Pass the sizes to try as --batch_sizes.")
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
    """Raises an `InputError` for training flags that would spoil the benchmark's timings.

    These are --manual_fp16, --profile_steps, and an --amp_dtype or --force_xla that contradicts the
    precision or XLA setting being timed.
    """
    for name, is_set, remedy in (
        ("manual_fp16", flags.manual_fp16, "pass --precisions=float16 instead"),
        ("amp_dtype", flags.amp_dtype and not flags.amp, "pass --precisions instead"),
        ("force_xla", flags.force_xla and not flags.use_xla, "pass --xla_modes=on instead"),
        ("profile_steps", flags.profile_steps, "profile the training program in a separate run"),
    ):
        if is_set:
            raise InputError(
                f"harness.benchmark does not accept --{name}. Remove it, and {remedy}."
            )


def only_time(flags: Flags, trial: Trial, directory: Path) -> None:
    """Changes a training program's `flags` in place, so that it only trains for a few timed steps.

    `trial` gives the numbers of warm-up and timed steps of this benchmark run, and its log file.
    Evaluation, prediction and experiment tracking are turned off, and output paths are moved into
    the scratch `directory`.

    Raises:
        InputError: If a flag, such as --manual_fp16, would override the settings being timed.
    """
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
        "mlflow_experiment": "",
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
