"""Runs a TF1 script, unmodified, on today's TensorFlow.

    python -m harness.legacy [FLAGS] old_script.py [ARGS]
    python -m harness.legacy [FLAGS] -m module [ARGS]
    python -m harness.legacy --check SCRIPT_OR_DIRECTORY... | -m module

These flags come first. Everything after the script's name is the script's own.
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
from harness.logs import dllogger
from harness.storage import files

_LOG_START = dllogger.PREFIX.encode()


def define_flags(flags: FlagSet) -> None:
    flags.switch("tf2", False, "Keep TF2's API and behaviour, and only bring back tf.estimator.")
    flags.switch("tune", True, "Choose oneDNN, the allocator and each rank's threads for speed.")
    flags.text("throughput_log", None, "Log each Estimator's training speed to this DLLogger file.")
    flags.integer(
        "throughput_every_steps", Options.throughput_every_steps, "Steps between its records."
    )
    flags.switch(
        "checkpoint_on_sigterm",
        Options.checkpoint_on_sigterm,
        "When a signal that the script does not handle stops an Estimator, save first.",
    )
    flags.switch("cpu", False, "Show the script no GPU.")
    flags.switch("check", False, "Run nothing. List what would not work in these sources.")


def main(flags: Flags, command: Sequence[str]) -> None:
    if not command:
        wanted = "files or directories to --check" if flags.check else "a script, or -m MODULE"
        raise InputError(f"give {wanted}. See 'python -m harness.legacy --help'.")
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
    """The absolute path, because the script may change directory."""
    path = Path(name).absolute()
    if "://" in name or (os.path.exists(path) and not os.path.isfile(path)):
        raise InputError(
            f"--throughput_log={name} is not a local file. Give one, such as log.json."
        )
    files.make_directory(path.parent, "--throughput_log")
    try:
        with path.open("ab+") as file:
            file.seek(0)
            start = file.read(len(_LOG_START))
    except OSError as error:
        raise InputError(f"--throughput_log={name}: {error.strerror}. Give another.") from None
    # Where its value was forgotten, the flag has taken the script's name.
    if not _LOG_START.startswith(start):
        raise InputError(f"--throughput_log={name} is not a DLLogger file. Give a new file's name.")
    return str(path)


def _split(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Our flags, and the command. An unknown flag is an error, as it may be the script's."""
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
    try:
        own, command = _split(arguments)
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
    app.run(lambda flags: main(flags, command), define_flags, own)


if __name__ == "__main__":
    _run(sys.argv[1:])
