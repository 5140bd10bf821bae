"""Runs horovodrun, and starts the job again when it fails. It resumes from its last checkpoint.

    python -m harness.launch --max_restarts=3 -np 8 python -m harness.bert_pretrain ...

All other arguments go to horovodrun. Bad input, or a signal to this launcher, ends it for good.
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
    flags.integer("max_restarts", 0, "How many times to start the job again.", low=0)
    flags.number("restart_delay_secs", 1, "Pause before each restart.", high=86400)


def main(flags: Flags, arguments: list[str]) -> None:
    if not arguments:
        raise InputError("give horovodrun's arguments: -np 2 python -m harness.PROGRAM ...")
    if not launchers.has_horovod():
        raise InputError("Horovod is not installed. Run 'python -m harness.install_horovod'.")
    job = _Job([sys.executable, "-m", "horovod.runner.launch", *arguments])
    for restarts in range(flags.max_restarts + 1):
        if restarts:
            log.warning("the job failed; restart %d of %d.", restarts, flags.max_restarts)
            job.signalled.wait(flags.restart_delay_secs)
        if job.run():
            return
    raise HarnessError(f"the job failed after {flags.max_restarts} restart(s); see above for why.")


class _Job:
    def __init__(self, command: list[str]) -> None:
        self._command = command
        self._process: subprocess.Popen[bytes] | None = None
        self._signal = 0
        self.signalled = threading.Event()
        for number in process.stop_signals():
            signal.signal(number, self._forward)

    def run(self) -> bool:
        """Whether the job succeeded. Raises if it must not be started again."""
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
            # horovodrun exits like the first rank that failed, which need not have met the cause.
            if give_up.exists() or status == 2:
                raise InputError("a restart would meet the same error; see above for the remedy.")
        return status == 0

    def _forward(self, number: int, frame: object) -> None:
        self._signal = number
        self.signalled.set()
        self._stop()

    def _stop(self) -> None:
        """horovodrun gives the ranks the time to save. Ctrl-C has reached it directly too."""
        if self._process:
            self._process.terminate()

    def _raise_if_signalled(self) -> None:
        if self._signal:
            raise Stopped(f"{signal.Signals(self._signal).name} ended the job.", self._signal)


def _end_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


if __name__ == "__main__":
    app.run_with_operands(main, define_flags)
