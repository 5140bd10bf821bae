"""What every program does around its `main`: flags, --help, messages and the exit code."""

import contextlib
import logging
import os
import signal
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from harness.cli import arguments as argument_parser
from harness.cli.flagset import Flags, FlagSet
from harness.cluster import launchers
from harness.errors import HarnessError, InputError, Stopped, explain_os_error
from harness.sagemaker import settings as sagemaker
from harness.sagemaker.container import Container
from harness.storage import aliases, staging

log = logging.getLogger(__name__)

# `harness.launch` names a file here, which a rank creates when a restart cannot help.
GIVE_UP_VARIABLE = "HARNESS_GIVE_UP_FILE"

HELP_WORDS = {"-h", "-help", "--help", "--helpfull", "--helpshort"}


def run(
    main: Callable[[Flags], None],
    define_flags: Callable[[FlagSet], None],
    arguments: Sequence[str] | None = None,
) -> NoReturn:
    arguments = sys.argv[1:] if arguments is None else arguments
    start_logging()
    try:
        if HELP_WORDS.intersection(arguments):
            others = [argument for argument in arguments if argument not in HELP_WORDS]
            flag_set = _completed(_define(define_flags), others)
            print(sys.modules[main.__module__].__doc__, flag_set.help_text(), sep="")
        else:
            with staging.staged(flags := parse(define_flags, arguments)):
                main(flags)
        sys.stdout.flush()
    except HarnessError as error:
        _exit(error)
    except KeyboardInterrupt:
        _exit(Stopped("interrupted.", signal.SIGINT))
    except BrokenPipeError:
        os._exit(128 + signal.SIGPIPE)
    except OSError as error:
        _exit(explain_os_error(error))
    except Exception as error:
        _record_failure(f"{type(error).__name__}: {error}")
        raise
    sys.exit(0)


def parse(define_flags: Callable[[FlagSet], None], arguments: Sequence[str]) -> Flags:
    flag_set = _define(define_flags)
    trains = flag_set.define_rest or "do_train" in flag_set.values
    container = Container.find() if trains else None
    arguments = sagemaker.arguments(container, arguments) if container else arguments
    _completed(flag_set, arguments)
    argument_parser.apply(flag_set.values, arguments, flag_set.abbreviable)
    if container:
        sagemaker.apply(container, flag_set)
    return flag_set.values


def split_arguments(
    arguments: Sequence[str], define_flags: Callable[[FlagSet], None]
) -> tuple[list[str], list[str]]:
    """Parts a program's own flags from the other words. A switch takes no separate value."""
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


def _exit(error: HarnessError) -> NoReturn:
    if isinstance(error, InputError) and (marker := os.environ.get(GIVE_UP_VARIABLE)):
        with contextlib.suppress(OSError):
            open(marker, "w").close()
    log.log(logging.WARNING if isinstance(error, Stopped) else logging.ERROR, "%s", error)
    _record_failure(str(error))
    sys.exit(error.exit_code)


def _record_failure(reason: str) -> None:
    if container := Container.find():
        container.record_failure(aliases.spoken(reason))


class _Handler(logging.Handler):
    """Looks up stderr each time, because a progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: "
        # A launcher that died has closed the pipe, and the last checkpoint is still to be saved.
        with contextlib.suppress(OSError):
            print(prefix + aliases.spoken(record.getMessage()), file=sys.stderr, flush=True)


def start_logging() -> None:
    """Rank 0 speaks for the job. The others report only errors."""
    logger = logging.getLogger("harness")
    if not logger.handlers:
        logger.addHandler(_Handler())
        logger.propagate = False
        logger.setLevel(logging.INFO if launchers.detect().rank == 0 else logging.ERROR)
