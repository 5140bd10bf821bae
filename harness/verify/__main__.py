"""Shows whether a migrated job, or a new export, gives the numbers of the old one.

    python -m harness.verify [FLAGS] train.py [ITS_FLAGS]
    python -m harness.verify [FLAGS] -m module [ITS_FLAGS]
    python -m harness.verify [FLAGS] -m harness.train [ITS_FLAGS]
    python -m harness.verify [FLAGS] --original=run_pretraining.py -m harness.bert_pretrain [...]
    python -m harness.verify old_model new_model [FLAGS]

A script runs for a few updates on the old TensorFlow and under harness.legacy, from the same
weights and on the same batches. Its files are left as they are. A model is a checkpoint, a frozen
graph, a SavedModel, or an ONNX or TFLite file.

The exit code is 0 for a match, 1 for a difference or an inconclusive result, and 2 for bad input.
"""

import functools
import sys
from collections.abc import Sequence
from pathlib import Path

from harness import app, masking
from harness.cli import flagset
from harness.cli.flagset import Flags, FlagSet
from harness.errors import InputError
from harness.host import process
from harness.legacy import starting
from harness.storage import atomic
from harness.verify import environment, output
from harness.verify.doors import comparing as doors
from harness.verify.exports import flags as export_flags
from harness.verify.job import comparing, recording
from harness.verify.outcome import Outcome, Verdict
from harness.verify.probe import recorder


def define_flags(flags: FlagSet) -> None:
    """Defines the flags of `harness.verify`."""
    flags.text(
        "reference_python",
        None,
        "The Python that has the old TensorFlow. For a job, the default is one that harness "
        "installs. Of two models, it runs the first.",
    )
    flags.text(
        "tensorflow",
        None,
        "In place of --reference_python, the release to install as the reference, such as 2.4. "
        "For a job, the default is 1.15.",
    )
    flags.text("output_dir", "verified", "The directory for verify.json and verify.html.")
    flags.integer("seed", 0, "The seed of the random values that both sides share.", low=0)
    flags.switch("cpu", False, "Hide all GPUs from both sides.")
    flags.group("A job")
    flags.integer("updates", recorder.UPDATES, "How many updates to compare.", high=1000)
    flags.number("timeout", recorder.TIMEOUT_SECONDS, "The seconds that one run may take.", low=1)
    flags.text("reference_pythonpath", None, "The reference's PYTHONPATH, if it needs its own.")
    flags.text("original", None, "The script to compare one of harness's BERT programs with.")
    flags.switch("keep_runs", False, "Keep each run's notes and output, under --output_dir.")
    flags.text("recording", None, "Compare with this recording, and run no reference here.")
    flags.text(
        "write_recorder",
        None,
        "Only write this file, such as recorder.pyz, which records a job on another machine.",
    )
    export_flags.define_flags(flags)


def main(flags: Flags, operands: Sequence[str]) -> None:
    """Verifies a job or two models, and exits with 1 unless they match.

    Args:
        flags: The parsed flags of `harness.verify`.
        operands: A script or `-m MODULE` with its arguments, or else two models.
    """
    if flags.write_recorder:
        return _write_recorder(Path(flags.write_recorder), operands)
    given = [f"--{x}" for x in ("reference_python", "tensorflow", "recording") if flags[x].value]
    if len(given) > 1:
        raise InputError(f"{' and '.join(given)} each name the reference. Pass only one of them.")
    if flags.cpu:
        process.hide_gpus()
    outcome = _job(flags, operands) if _is_job(operands) else _models(flags, operands)
    output.write(outcome, Path(flags.output_dir))
    if outcome.verdict is not Verdict.MATCH:
        sys.exit(1)


def _is_job(operands: Sequence[str]) -> bool:
    """Returns whether the operands begin with a script, or with what was meant to be one."""
    first = operands[0] if operands else ""
    is_python = starting.is_interpreter(Path(first))
    return first == "-m" or is_python or first.endswith((".py", ".pyz", ".sh", ".ipynb"))


def _job(flags: Flags, script: Sequence[str]) -> Outcome:
    starting.require_runnable(script, "harness.verify")
    masking.remember(" ".join(script))
    if late := [
        x for x in script if x.startswith(("--reference_python", "--recording=", "--original="))
    ]:
        raise InputError(f"{late[0]} would go to the script. Put it before the script's name.")
    output.prepare(Path(flags.output_dir))
    options = flagset.fill(comparing.Options, flags)
    if flags.original or doors.program_of(script):
        if flags.recording:
            raise InputError(
                "--recording replays only a script under harness.legacy. For one of harness's "
                "programs, pass --reference_python or no reference."
            )
        on_reference = functools.partial(_on_reference, flags)
        return doors.compare(script, flags.original, on_reference, options)
    if flags.recording:
        return comparing.replay(Path(flags.recording), script, options)
    reference = _reference(flags) or environment.check(environment.provide())
    theirs = comparing.Command([str(reference.python)], script, _reference_path(flags))
    ours = comparing.under_legacy(script, reference.tensorflow_version)
    return comparing.compare(theirs, ours, options)


def _on_reference(flags: Flags, script: Sequence[str], is_old: bool) -> comparing.Command:
    """Returns the command that runs a script on the reference that the flags name.

    If they name none, that is TensorFlow 1.15 for a script that `is_old`, and else today's.
    """
    if not (reference := _reference(flags)) and not is_old:
        return comparing.under_legacy(script, "2")
    python = reference.python if reference else environment.provide()
    return comparing.Command([str(python)], script, _reference_path(flags))


def _reference_path(flags: Flags) -> dict[str, str]:
    return {} if flags.reference_pythonpath is None else {"PYTHONPATH": flags.reference_pythonpath}


def _models(flags: Flags, operands: Sequence[str]) -> Outcome:
    if unknown := [x for x in operands if x.startswith("-")]:
        raise InputError(
            f"{unknown[0]} is not a flag of harness.verify. Put a script's flags after its name, "
            "and see --help for the others."
        )
    if len(operands) != 2:
        raise InputError(
            f"expected a .py script with its flags, -m MODULE, or two models, but got "
            f"{' '.join(operands) or 'nothing'}. See 'python -m harness.verify --help'."
        )
    from harness.verify.exports import comparing as exports

    output.prepare(Path(flags.output_dir))
    reference = _reference(flags)
    first, second = map(Path, operands)
    return exports.compare(first, second, flags, reference.python if reference else None)


def _reference(flags: Flags) -> environment.Reference | None:
    """Returns the reference that the flags name, if they name one."""
    if flags.tensorflow:
        return environment.check(environment.provide(flags.tensorflow))
    return environment.check(Path(flags.reference_python)) if flags.reference_python else None


def _write_recorder(path: Path, operands: Sequence[str]) -> None:
    if operands or path.suffix != ".pyz":
        raise InputError(
            "--write_recorder takes the name of a .pyz file and nothing else, as in "
            "--write_recorder=recorder.pyz. Give the script to that file, on the old machine."
        )
    with atomic.replacing(path) as scratch:
        recording.write_recorder(scratch)
    print(f"Wrote {path}. On the old machine, run: python {path.name} train.py --its_flags")


def _split(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Splits the command line into our flags and the operands. All after a script's name is its."""
    for end in range(len(arguments)):
        own, others = app.split_arguments(arguments[: end + 1], define_flags)
        if others and _is_job(others):
            return own, list(arguments[end:])
    return app.split_arguments(arguments, define_flags)


if __name__ == "__main__":
    _own, _operands = _split(sys.argv[1:])
    app.run(lambda flags: main(flags, _operands), define_flags, _own)
