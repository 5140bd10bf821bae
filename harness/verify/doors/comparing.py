"""Finds the reference for a command line of one of harness's programs, and compares the two."""

import dataclasses
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from harness import app, platforms, registry
from harness.cli import arguments
from harness.cli.flagset import Flags, FlagSet
from harness.errors import InputError
from harness.legacy import starting
from harness.training import run_flags
from harness.user_models import loader
from harness.verify.job import comparing
from harness.verify.job.comparing import Command
from harness.verify.outcome import Outcome, Verdict
from harness.verify.probe import doors, plain_estimator

_BERT_PROGRAMS = ("bert_pretrain", "bert_classify", "bert_squad")
_OUTPUTS = ("output_dir", "export_dir", "dllog_path", "tensorboard_dir")
_FLOAT32 = "Both sides computed in float32, because 16 bits round far more than the noise allows."
_DROPOUT = (
    "Dropout was off on both sides, because harness skips padding and so draws masks of other "
    "shapes. Each dropout multiplied its input by 1 - rate instead, so that the rates still count."
)
_DIALECT = (
    "harness inferred from the flags whose defaults and schedule to follow. If it chose the wrong "
    "original, pass --dialect=google or --dialect=nvidia."
)

# Returns the command that runs a script on the reference. Its second argument says whether that
# must be an old TensorFlow, if no flag names one.
OnReference = Callable[[Sequence[str], bool], Command]


def program_of(script: Sequence[str]) -> str | None:
    """Returns the name of harness's training program that a command runs, or else None."""
    package, _, name = script[1].partition(".") if script[0] == "-m" else ("", "", "")
    return name if package == "harness" and name in registry.TRAINING_PROGRAMS else None


def compare(
    script: Sequence[str],
    original: str | None,
    on_reference: OnReference,
    options: comparing.Options,
) -> Outcome:
    """Compares `-m harness.train` with its plain Estimator, or a BERT program with `original`.

    Raises:
        InputError: If the program has no reference, or its flags do not allow a comparison.
    """
    name, words = program_of(script), script[2:]
    given, flags = arguments.expanded(words), _flags(words)
    for flag in _OUTPUTS:
        if "://" in (flags[flag].value or ""):
            raise InputError(
                f"--{flag} is a URL, and harness.verify can only keep a local directory unchanged. "
                "Pass a local copy, or a new directory."
            )
    if name == "train" and not original:
        door, (theirs, notes) = doors.MODEL_FN, _plain_estimator(given, flags)
    elif name in _BERT_PROGRAMS and original:
        app.parse(loader.training_program(name)[0], words, platforms.current())
        door, (theirs, notes) = doors.BERT, _original(original, given, flags)
    elif name in _BERT_PROGRAMS:
        raise InputError(
            f"harness.{name} is compared with the script that it replaces. Name that before -m, as "
            "in --original=bert/run_pretraining.py."
        )
    else:
        raise InputError(
            f"--original is for -m harness.{', harness.'.join(_BERT_PROGRAMS)}, and "
            "-m harness.train needs none. No other program of harness can be verified. To verify "
            "a script of your own under harness.legacy, name only that script."
        )
    reference = on_reference(theirs, door == doors.BERT or flags.tf1)
    ours = Command([sys.executable], ["-m", "harness.verify.doors.program", name, *words])
    sides = (dataclasses.replace(x, door=door) for x in (reference, ours))
    outcome = comparing.compare(next(sides), next(sides), options, notes)
    if outcome.verdict is Verdict.DIFFERENT and door == doors.BERT and not flags.dialect:
        outcome = dataclasses.replace(outcome, notes=[_DIALECT, *outcome.notes])
    return dataclasses.replace(outcome, subject=script[1])


def _plain_estimator(given: list[str], flags: Flags) -> tuple[list[str], list[str]]:
    """Returns the script that is the reference of `harness.train`, and notes for the outcome."""
    if ":" not in (flags.model or "") or not flags.input_fn:
        raise InputError(
            "harness.train is compared with a plain Estimator, so it needs --model=MODULE:NAME of "
            "a model_fn or an Estimator, and --input_fn. A harness.modeling.Model has no reference."
        )
    notes = [_FLOAT32] * (flags.amp or flags.manual_fp16)
    if flags.num_accumulation_steps > 1:
        notes.append("--num_accumulation_steps was left out, because a plain Estimator has none.")
    if flags.scale_by_ranks:
        notes.append("--scale_by_ranks had no effect, because each side ran as one rank.")
    return [plain_estimator.__file__, *given], notes


def _original(path: str, given: list[str], flags: Flags) -> tuple[list[str], list[str]]:
    """Returns the command line of an original BERT script, and notes for the outcome."""
    starting.require_runnable([path], "harness.verify")
    for flag in ("manual_fp16", "use_fp16"):
        if flags[flag].value:
            raise InputError(
                f"--{flag} builds another model, which rounds too much to be compared. Remove it "
                "to verify the job in float32."
            )
    # NVIDIA's scripts turn --amp on by default.
    has_amp = bool(re.search(rb"""["']amp["']""", Path(path).read_bytes()))
    notes = [_DROPOUT] + [_FLOAT32] * (has_amp or flags.amp)
    return [path, *given, *["--noamp"] * has_amp], notes


def _flags(words: Sequence[str]) -> Flags:
    """Returns the flags that decide how to compare, without importing the user's model."""
    flags = FlagSet()
    run_flags.define(flags)
    flags.alias("model_dir", "output_dir")
    flags.output("export_dir", None, "")
    for name in ("model", "input_fn", "scale_by_ranks", "dialect"):
        flags.text(name, None, "")
    for name in ("tf1", "use_fp16"):
        flags.switch(name, False, "")
    arguments.apply_known(flags.values, words)
    return flags.values
