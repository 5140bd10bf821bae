"""Runs a program's `main`: parses its flags, prints its errors and sets the exit code.

It also replaces object-store URLs among the flags with local paths.
"""

import contextlib
import functools
import io
import logging
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

from absl import flags as absl_flags

from harness import masking, platforms
from harness.cli import arguments as argument_parser
from harness.cli.arguments import OutputParser
from harness.cli.flagset import Flags, FlagSet
from harness.errors import HarnessError, InputError, Stopped, explain_os_error
from harness.host import launchers
from harness.platforms.base import Platform
from harness.storage import inputs, outputs, remote, url_map

log = logging.getLogger(__name__)

# `harness.launch` names a file here, which a rank creates when a restart cannot help.
GIVE_UP_VARIABLE = "HARNESS_GIVE_UP_FILE"

HELP_WORDS = {"-h", "-help", "--help", "--helpfull", "--helpshort"}


def run(
    main: Callable[[Flags], object],
    define_flags: Callable[[FlagSet], None],
    arguments: Sequence[str] | None = None,
    adjust_flags: Callable[[Flags], None] = lambda flags: None,
) -> NoReturn:
    """Like `absl.app.run`: parses the command line, calls `main` with the flags, and exits.

    A `HarnessError` or `OSError` is printed as one message, without a traceback.

    Args:
        main: The program. The docstring of its module is the top of --help.
        define_flags: Defines the program's flags in the `FlagSet` that it is given.
        arguments: The command line without the program's name. Default: that of this process.
        adjust_flags: May change the parsed flags, before any URL among them is opened.
    """
    arguments = sys.argv[1:] if arguments is None else arguments
    start_logging()
    platform = platforms.current()
    try:
        if HELP_WORDS.intersection(arguments):
            others = [argument for argument in arguments if argument not in HELP_WORDS]
            flag_set = _completed(_define(define_flags), others)
            print(sys.modules[main.__module__].__doc__, flag_set.help_text(), sep="")
        else:
            adjust_flags(flags := parse(define_flags, arguments, platform))
            with staged(flags):
                main(flags)
        sys.stdout.flush()
    except HarnessError as error:
        _exit(error, platform)
    except KeyboardInterrupt:
        _exit(Stopped("interrupted.", signal.SIGINT), platform)
    except BrokenPipeError:
        os._exit(128 + signal.SIGPIPE)
    except MemoryError:
        remedy = "Run it with more memory, or split its input into smaller files."
        _exit(HarnessError(f"the program ran out of memory. {remedy}"), platform)
    except OSError as error:
        _exit(explain_os_error(error), platform)
    except Exception as error:
        platform.record_failure(_presentable(f"{type(error).__name__}: {error}"))
        sys.exit(masking.masked_message(traceback.format_exc().rstrip()))
    sys.exit(0)


def run_with_operands(
    main: Callable[[Flags, list[str]], None], define_flags: Callable[[FlagSet], None]
) -> NoReturn:
    """Runs a program that takes positional arguments besides its flags, and exits.

    It is like `run`, but calls `main(flags, others)`. `others` are the command-line arguments that
    are not among the flags that `define_flags` defines, including any unknown flags.
    """
    own, others = split_arguments(sys.argv[1:], define_flags)
    run(functools.wraps(main)(lambda flags: main(flags, others)), define_flags, own)


def parse(
    define_flags: Callable[[FlagSet], None],
    arguments: Sequence[str],
    platform: Platform | None = None,
) -> Flags:
    """Parses a command line, and returns its values as an absl `FlagValues`.

    Args:
        define_flags: Defines the program's flags in the `FlagSet` that it is given.
        arguments: The command line without the program's name.
        platform: The managed service that runs the job, if any. For a training program it adds flag
            values of its own, such as SageMaker's hyperparameters and data paths.

    Raises:
        InputError: If a flag is misspelt or has an invalid value.
    """
    flag_set = _define(define_flags)
    if platform is None or not (flag_set.define_rest or "do_train" in flag_set.values):
        platform = Platform()
    arguments = platform.arguments(arguments)
    _completed(flag_set, arguments)
    argument_parser.apply(flag_set.values, arguments, flag_set.abbreviable)
    platform.fill_flags(flag_set)
    return flag_set.values


@contextlib.contextmanager
def staged(flags: Flags) -> Iterator[None]:
    """A context manager that lets a program treat the s3:// and gs:// URLs in its flags as paths.

    On entry it changes `flags` in place. An input's URL becomes a local path from which the data
    can be read. An output's URL becomes a local path whose contents are uploaded, at the latest on
    exit. --init_checkpoint and the absl flags of the user's own code keep their URLs.
    """
    texts: list[Any] = [
        flags[name]
        for name in flags
        if flags[name].name == name
        and isinstance(flags[name].value, str)
        # The user's code opens the paths in its own absl flags, and cannot read our placeholders.
        and not (name in absl_flags.FLAGS and absl_flags.FLAGS[name] is flags[name])
    ]
    remotes = [flag for flag in texts if any(map(remote.is_url, _entries(flag.value)))]
    # Directories go first, because another output may lie inside one.
    remotes.sort(
        key=lambda flag: (not getattr(flag.parser, "is_directory", False), len(flag.value))
    )
    # In a training job only rank 0 uploads. In other programs every process does.
    rank = launchers.detect().rank if "do_train" in flags else 0
    with outputs.UploadDirs(rank) as uploads:
        for flag in remotes:
            what, parser = f"--{flag.name}", flag.parser
            if isinstance(parser, OutputParser):
                names = [
                    uploads.local(x, what, parser.is_directory) if remote.is_url(x) else x
                    for x in _entries(flag.value)
                ]
            elif flag.name == "init_checkpoint":  # It is fetched only if, and where, it is needed.
                continue
            else:
                names = [inputs.local(name, what) for name in _entries(flag.value)]
            flag.value = ",".join(names)
        yield


def _entries(value: str) -> list[str]:
    return [entry.strip() for entry in value.split(",")]


def split_arguments(
    arguments: Sequence[str], define_flags: Callable[[FlagSet], None]
) -> tuple[list[str], list[str]]:
    """Splits a command line into two lists: the program's own flags, and all other arguments.

    A flag that is not boolean takes the next argument as its value, unless it has an `=`.

    Args:
        arguments: The command line without the program's name.
        define_flags: Defines the program's own flags in the `FlagSet` that it is given.
    """
    names = _define(define_flags).values
    own: list[str] = []
    others: list[str] = []
    remaining = iter(arguments)
    for argument in remaining:
        name, has_value, _ = argument.partition("=")
        flag = name[2:].replace("-", "_")
        flag = flag if flag in names else flag.removeprefix("no")
        if name.startswith("--") and flag in names:
            whole = has_value or names[flag].boolean
            own += [argument] if whole else [argument, next(remaining, "")]
        else:
            (own if argument in HELP_WORDS and len(others) < 2 else others).append(argument)
    return own, others


def _define(define_flags: Callable[[FlagSet], None]) -> FlagSet:
    flag_set = FlagSet()
    define_flags(flag_set)
    return flag_set


def _completed(flag_set: FlagSet, arguments: Sequence[str]) -> FlagSet:
    if flag_set.define_rest:
        argument_parser.apply_known(flag_set.values, arguments)
        flag_set.define_rest(flag_set)
    return flag_set


def _exit(error: HarnessError, platform: Platform) -> NoReturn:
    if isinstance(error, InputError) and (marker := os.environ.get(GIVE_UP_VARIABLE)):
        with contextlib.suppress(OSError):
            open(marker, "w").close()
    log.log(logging.WARNING if isinstance(error, Stopped) else logging.ERROR, "%s", error)
    platform.record_failure(_presentable(str(error)))
    sys.exit(error.exit_code)


def _presentable(message: str) -> str:
    return masking.masked_message(url_map.with_urls(message))


class _Handler(logging.Handler):
    """Prints log messages to the current `sys.stderr`, which a progress bar may have replaced."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: "
        # A launcher that died has closed the pipe, and the last checkpoint is still to be saved.
        with contextlib.suppress(OSError):
            # The line and its end go in one write, so that no other thread comes between them.
            text = f"{prefix}{_presentable(record.getMessage())}\n"
            print(text, end="", file=sys.stderr, flush=True)


def start_logging() -> None:
    """Sends harness's log messages to stderr, with secrets masked.

    Ranks other than 0 print only errors. Under a launcher such as mpirun, it also makes stdout and
    stderr line-buffered. Calling it again is harmless.
    """
    # Unbuffered, `print` writes the newline separately, and mpirun tags that as another line.
    for stream in (sys.stdout, sys.stderr):
        if launchers.detect().launcher and isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(line_buffering=True, write_through=False)
    # A flag with a harmless name may have been given a secret variable's value.
    masking.remember(os.environ)
    logger = logging.getLogger("harness")
    if not logger.handlers:
        logger.addHandler(_Handler())
        logger.propagate = False
        logger.setLevel(logging.INFO if launchers.detect().rank == 0 else logging.ERROR)
