"""Runs a TF1 script, unmodified, on today's TensorFlow.

    python -m harness.legacy [FLAGS] old_script.py [ARGS]
    python -m harness.legacy [FLAGS] -m module [ARGS]
    python -m harness.legacy --check SCRIPT_OR_DIRECTORY... | -m module

The flags below go before the script's name. Everything after that name is passed to the script.
"""

import dataclasses
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from harness import app
from harness.cli import flagset
from harness.cli.flagset import Flags, FlagSet
from harness.errors import InputError
from harness.host import launchers, process
from harness.legacy import starting
from harness.legacy.check import report
from harness.legacy.options import Options
from harness.legacy.refusals import ending_script
from harness.logs import dllogger
from harness.storage import files

_LOG_START = dllogger.PREFIX.encode()


def define_flags(flags: FlagSet) -> None:
    """Defines the flags of `harness.legacy`."""
    flags.switch(
        "tf2",
        False,
        "For a TensorFlow 2 script: keep TF2's API and behavior, and only restore tf.estimator.",
    )
    flags.switch(
        "tune",
        True,
        "Speed up training on a CPU: turn on oneDNN, avoid its slow kernels, tune the memory "
        "allocator, and share the cores among the ranks.",
    )
    flags.text("throughput_log", None, "Log each Estimator's training speed to this DLLogger file.")
    flags.integer(
        "throughput_every_steps",
        Options.throughput_every_steps,
        "The number of steps between two records in --throughput_log.",
    )
    flags.switch(
        "checkpoint_on_sigterm",
        Options.checkpoint_on_sigterm,
        "Save a checkpoint before exiting if a stop signal, such as SIGTERM, arrives during "
        "Estimator.train and the script has no handler for it.",
    )
    flags.switch("cpu", False, "Hide all GPUs from the script.")
    flags.switch(
        "check",
        False,
        "Do not run anything. List the imports and names that would fail in the given scripts or "
        "directories.",
    )


def main(flags: Flags, command: Sequence[str]) -> None:
    """Runs an old script in place of this process, or with --check only inspects its source.

    Args:
        flags: The parsed flags of `harness.legacy`.
        command: A script or `-m MODULE`, and then its arguments. With --check, it is the files and
            directories to check, or `-m MODULE`.
    """
    if not command:
        wanted = "--check needs files or directories" if flags.check else "no script was named"
        raise InputError(
            f"{wanted}. After the flags, give a path such as train.py, or -m MODULE. See "
            "'python -m harness.legacy --help'."
        )
    if flags.check:
        return report.check(command, flags.tf2)
    options = flagset.fill(Options, flags)
    if options.throughput_log:
        log = _writable(options.throughput_log)
        options = dataclasses.replace(options, throughput_log=log)
    if flags.cpu:
        process.hide_gpus()
    if launchers.detect(reads_tf_config=False).size > 1:
        process.keep_ranks_alike()
    starting.start(command, options)


def _writable(name: str) -> str:
    """Returns the absolute path of `name`, the file of --throughput_log, creating it if missing.

    The path must be absolute, because the script may change directory. Raises `InputError` if the
    file is not local, cannot be appended to, or holds something other than a DLLogger log.
    """
    path = Path(name).absolute()
    if "://" in name or (os.path.exists(path) and not os.path.isfile(path)):
        raise InputError(
            f"--throughput_log={name} is not a local file. Pass a path such as log.json."
        )
    files.make_directory(path.parent, "--throughput_log")
    try:
        with path.open("ab+") as file:
            file.seek(0)
            start = file.read(len(_LOG_START))
    except OSError as error:
        raise InputError(
            f"--throughput_log={name} cannot be written: {error.strerror}. Pass another path."
        ) from None
    # If the user forgot the flag's value, it has taken the script's name, and must not write there.
    if not _LOG_START.startswith(start):
        raise InputError(
            f"--throughput_log={name} is not a DLLogger file, so no records can be added to it. "
            "Pass the name of a new file, as in --throughput_log=log.json."
        )
    return str(path)


def _split(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Splits the command line into the flags of `harness.legacy` and the script's command.

    An unknown flag before the script's name raises `InputError`, since it may be meant for the
    script.
    """
    known = FlagSet()
    define_flags(known)
    own: list[str] = []
    rest = list(arguments)
    while rest and rest[0].startswith("-") and rest[0] != "-m":
        if (word := rest.pop(0)) == "--":
            break
        name, has_value, _ = word.lstrip("-").replace("-", "_").partition("=")
        if word in app.HELP_WORDS:
            return ["--help"], []
        if name not in known.values and name.removeprefix("no") not in known.values:
            raise InputError(
                f"{word} is not a flag of harness.legacy. Put the script's flags after its name."
            )
        takes_next = not has_value and name in known.values and not known.values[name].boolean
        own += [word, rest.pop(0)] if takes_next and rest else [word]
    return own, rest


def _run(arguments: Sequence[str]) -> None:
    with ending_script():
        own, command = _split(arguments)
    app.run(lambda flags: main(flags, command), define_flags, own)


if __name__ == "__main__":
    _run(sys.argv[1:])
