"""Runs horovodrun, and restarts the job when it fails. The job resumes from its last checkpoint.

    python -m harness.launch --max_restarts=3 -np 8 python -m harness.bert_pretrain ...

All arguments other than the flags below are passed to horovodrun. The job is not restarted after an
error in its flags or input files (exit status 2), or after this launcher gets a stop signal.
"""

import ctypes
import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from harness import app
from harness.cli.flagset import Flags, FlagSet
from harness.errors import HarnessError, InputError, Stopped
from harness.host import launchers, process

log = logging.getLogger("harness")

_PR_SET_PDEATHSIG = 1


def define_flags(flags: FlagSet) -> None:
    """Defines the flags that control restarts."""
    flags.integer("max_restarts", 0, "How many times to restart the job after it fails.", low=0)
    flags.number("restart_delay_secs", 1, "Seconds to wait before each restart.", high=86400)


def main(flags: Flags, arguments: list[str]) -> None:
    """Runs horovodrun with `arguments` until it succeeds, at most 1 + --max_restarts times.

    Raises:
        InputError: If the job failed on a bad flag or input, after which it is not restarted.
        Stopped: If this process received a stop signal.
        HarnessError: If the last restart failed too.
    """
    if not arguments:
        raise InputError(
            "there is no command to launch. Add horovodrun's arguments, such as: -np 2 python -m "
            "harness.bert_pretrain --flagfile=job.flags"
        )
    if not launchers.has_horovod():
        raise InputError("Horovod is not installed. Run 'python -m harness.install_horovod'.")
    job = _Job([sys.executable, "-m", "horovod.runner.launch", *arguments])
    for restarts in range(flags.max_restarts + 1):
        if restarts:
            log.warning("the job failed; restart %d of %d.", restarts, flags.max_restarts)
            job.signalled.wait(flags.restart_delay_secs)
        if job.run():
            return
    raise HarnessError(
        f"the job failed after {flags.max_restarts} restart(s), the limit set by --max_restarts. "
        "The cause is in the job's output above."
    )


class _Job:
    """A horovodrun command that can be run several times. Stop signals are forwarded to it."""

    def __init__(self, command: list[str]) -> None:
        self._command = command
        self._process: subprocess.Popen[bytes] | None = None
        self._signal = 0
        self.signalled = threading.Event()
        for number in process.stop_signals():
            signal.signal(number, self._forward)

    def run(self) -> bool:
        """Runs the horovodrun command once, waits for it, and returns whether it succeeded.

        Raises:
            Stopped: If this process has received a stop signal.
            InputError: If the job failed on bad input, so that a restart cannot help.
        """
        self._raise_if_signalled()
        with tempfile.TemporaryDirectory(prefix="harness-") as scratch:
            give_up = Path(scratch) / "give-up"
            environ = {**os.environ, app.GIVE_UP_VARIABLE: str(give_up)}
            self._process = subprocess.Popen(
                self._command, env=environ, preexec_fn=_end_with_parent
            )
            if self._signal:
                self._stop()
            status = self._process.wait()
            self._raise_if_signalled()
            # horovodrun's status is that of the first rank to fail, which may not be the rank that
            # found the bad input. That rank creates the give-up file.
            if give_up.exists() or status == 2:
                raise InputError(
                    "the job failed on a bad flag or input, so a restart would meet the same "
                    "error. Fix the error that is printed above, and run the command again."
                )
        return status == 0

    def _forward(self, number: int, frame: object) -> None:
        self._signal = number
        self.signalled.set()
        self._stop()

    def _stop(self) -> None:
        """Sends SIGTERM to horovodrun, which then gives the ranks time to save a checkpoint.

        This is harmless after Ctrl-C, which horovodrun also receives directly.
        """
        if self._process:
            self._process.terminate()

    def _raise_if_signalled(self) -> None:
        if self._signal:
            raise Stopped(f"{signal.Signals(self._signal).name} ended the job.", self._signal)


def _end_with_parent() -> None:
    """Asks Linux to send SIGTERM to this child process when its parent dies.

    It is the `preexec_fn` of horovodrun, so that the job does not outlive a launcher that is
    killed. On other systems it does nothing.
    """
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


if __name__ == "__main__":
    app.run_with_operands(main, define_flags)
