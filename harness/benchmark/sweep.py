"""Runs each benchmark trial in a separate process, and reads its speed from its log."""

import logging
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NoReturn

from harness.benchmark.grid import Choices, Settings
from harness.benchmark.trial import Trial
from harness.errors import HarnessError, InputError, Stopped
from harness.report import formatting, log_file
from harness.report.history import History
from harness.report.summary import Summary, summarise

log = logging.getLogger(__name__)

_LINES_OF_A_CRASH = 20


@dataclass(frozen=True)
class Outcome:
    """The result of one benchmark trial: the `summary` of its log, or its `failure` message."""

    settings: Settings
    summary: Summary | None = None
    failure: str | None = None


@dataclass(frozen=True)
class Sweep:
    """A training command that is timed under several combinations of settings.

    Attributes:
        program: The training program's name, such as "resnet".
        arguments: The flags that the program gets in every trial.
        untimed_steps: The number of warm-up steps in each trial.
        timed_steps: The number of steps that are timed after the warm-up.
    """

    program: str
    arguments: Sequence[str]
    untimed_steps: int
    timed_steps: int

    def outcomes(self, choices: Choices) -> Iterator[Outcome]:
        """Runs a trial for each combination in `choices`, and yields each result as it finishes.

        A trial is a short, timed training run in a subprocess. `choices` lists the batch sizes,
        precisions, XLA modes and numbers of ranks to try. If the first trial fails, its error is
        raised, since the command itself is probably wrong. A later failure is yielded as an
        outcome.

        It also installs a SIGTERM handler, which ends the benchmark by raising `Stopped`.
        """
        signal.signal(signal.SIGTERM, _stop)
        log.info("Trial 1: %s.", describe(choices.first))
        summary = self._time(choices.first)
        found = summary.parameters
        first, *others = choices.all(found["batch_flag_value"], found["device"] == "gpu")
        yield Outcome(first, summary)
        for number, settings in enumerate(others, 2):
            log.info("Trial %d of %d: %s.", number, len(others) + 1, describe(settings))
            try:
                yield Outcome(settings, self._time(settings))
            except Stopped:
                raise
            except HarnessError as error:
                log.warning("%s", error)
                yield Outcome(settings, failure=str(error))

    def _command(self, settings: Settings) -> list[str]:
        launcher = ["-m", "harness.launch", "-np", str(settings.ranks), sys.executable]
        trial = ["-m", "harness.benchmark.trial", self.program, *self.arguments, *settings.flags()]
        return [sys.executable, *(launcher if settings.ranks > 1 else ()), *trial]

    def _time(self, settings: Settings) -> Summary:
        with tempfile.TemporaryDirectory(prefix="harness-") as scratch:
            trial = Trial(scratch, self.untimed_steps, self.timed_steps, settings.batch_size)
            _run(self._command(settings), trial)
            if not trial.log.exists():
                raise InputError(
                    f"{self.program} did not train, so there is nothing to time. Remove any flag "
                    "that makes it only evaluate, predict or export."
                )
            summary = summarise(describe(settings), History(trial.log, log_file.records(trial.log)))
        if (used := summary.parameters["precision"]) != settings.precision:
            raise InputError(
                f"the trial was meant to use {settings.precision}, but the program's flags chose "
                f"{used}. Remove its precision flags, and use --precisions instead."
            )
        if summary.train.throughput is None:
            raise HarnessError("the trial ended before any step was timed. Rerun the benchmark.")
        log.info("  %s", formatting.rate(summary.train.throughput, summary.unit))
        return summary


def describe(settings: Settings) -> str:
    """Returns a trial's settings as text, such as "batch 8, float32, XLA off, 1 rank(s)"."""
    batch = f"batch {settings.batch_size}" if settings.batch_size else "the program's batch"
    xla = "on" if settings.xla else "off"
    return f"{batch}, {settings.precision}, XLA {xla}, {settings.ranks} rank(s)"


def _stop(number: int, frame: object) -> NoReturn:
    raise Stopped(f"{signal.Signals(number).name} stopped the benchmark.", number)


def _run(command: Sequence[str], trial: Trial) -> None:
    """Runs one benchmark trial as a subprocess, and waits for it. Its output is not shown.

    Args:
        command: The subprocess's command line.
        trial: The trial's parameters, which the subprocess gets in an environment variable.

    Raises:
        HarnessError: If the subprocess fails. The message is the error that it printed.
    """
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=trial.environment, **streams) as process:  # type: ignore[call-overload]
        try:
            messages = process.communicate()[1].decode(errors="replace")
        except BaseException:
            process.terminate()
            process.communicate()  # Wait for it to exit before its directory is removed.
            raise
    # Remove the rank prefix that horovodrun or mpirun adds to each line.
    lines = [re.sub(r"\[\d+,\d+\]<stderr>:|\[\d+\]<stderr>:", "", x) for x in messages.splitlines()]
    for line in dict.fromkeys(x for x in lines if x.startswith("warning: unknown flag")):
        log.warning("%s", line.removeprefix("warning: "))
    if process.returncode:
        errors = [line.removeprefix("error: ") for line in lines if line.startswith("error: ")]
        crash = [f"the trial ended with status {process.returncode}:", *lines[-_LINES_OF_A_CRASH:]]
        if process.returncode == -signal.SIGKILL:
            crash = ["the trial was killed, probably for lack of memory. Lower --batch_sizes."]
        kind = InputError if process.returncode == InputError.exit_code else HarnessError
        raise kind(errors[0] if errors else "\n".join(crash))
