"""Starts a script in a process of its own, once for each run that a comparison needs."""

import contextlib
import errno
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from typing import Dict, Iterator, List, Optional

from . import isolation, one_rank
from .notes import Notes, Settings

CHILD_FLAG, OUTPUT_FILE = "--watch", "output.txt"
REFERENCE, NOISE = "reference", "noise"
# These two runs move each weight by 16 units in its last place, in opposite directions. So one of
# them crosses any kink, such as a ReLU's, that a rounding error can cross.
COARSE = {"coarse-up": 16, "coarse-down": -16}
_QUOTED_LINES, _FULL_DISK_BYTES = 12, 1 << 20
_OWN_FRAME = re.compile(r'^  File "(.*\.pyz/.*|.*/runpy\.py|<frozen runpy>)".*\n(    .*\n)*', re.M)


class ScriptFailed(Exception):
    """Raised if a run of the script does not end well. Its text is the script's own error."""


@contextlib.contextmanager
def exiting_on_signals() -> Iterator[None]:
    """A context manager in which SIGTERM and SIGHUP raise `SystemExit`, so that cleanup runs.

    They would otherwise end this process alone, and leave the script running in its own session.
    """
    numbers = [x for x in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(x) == signal.SIG_DFL]
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    for number in numbers:
        signal.signal(number, lambda received, frame: sys.exit(128 + received))
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def inherited_environment() -> Dict[str, str]:
    """Returns the environment variables of this process that another TensorFlow may be given."""
    # Importing TensorFlow 2 sets this one, which would turn on eager execution in TensorFlow 1.
    return one_rank.environment({k: x for k, x in os.environ.items() if k != "TF2_BEHAVIOR"})


class Side:
    """One side of the comparison, on which the script can be run.

    Args:
        python: The command that starts this package's zip file on that side.
        settings: What all of its runs have in common. Each run gets a folder in their `directory`.
        timeout: The seconds after which a run is given up.
        environment: Variables to set, besides those of this process.
    """

    def __init__(
        self,
        python: List[str],
        settings: Settings,
        timeout: float,
        environment: Optional[Dict[str, str]] = None,
    ) -> None:
        self._python, self._settings, self._timeout = python, settings, timeout
        self._environment = {
            # The order of a set of words often decides their ids.
            "PYTHONHASHSEED": "0",
            "MPLBACKEND": "Agg",
            **inherited_environment(),
            "PYTHONUNBUFFERED": "1",
            **(environment or {}),
        }

    def run(self, name: str, nudge: int = 0, traced_update: int = 0, offset: int = 0) -> Notes:
        """Runs the script, and returns its notes. Any run but `REFERENCE` replays that one.

        Raises:
            ScriptFailed: If the script fails, or takes too long.
            OSError: If it fails because the disk of the runs is full.
        """
        root = self._settings.directory
        settings = self._settings._replace(
            directory=os.path.join(root, name),
            replayed="" if name == REFERENCE else os.path.join(root, REFERENCE),
            nudge=nudge,
            offset=offset,
            traced_update=traced_update,
        )
        os.mkdir(settings.directory)
        log, scratch = os.path.join(settings.directory, OUTPUT_FILE), tempfile.mkdtemp(dir=root)
        try:
            status = self._wait_for(settings, scratch, log)
            if status != 0 and shutil.disk_usage(root).free < _FULL_DISK_BYTES:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), os.path.dirname(root))
        finally:
            isolation.remove(scratch)
        if status != 0:
            raise ScriptFailed(_failure(status, log, self._timeout))
        return Notes.read(settings.directory)

    def _wait_for(self, settings: Settings, scratch: str, log: str) -> Optional[int]:
        with open(log, "wb") as output:
            process = subprocess.Popen(
                [*self._python, CHILD_FLAG, json.dumps(settings._asdict()), scratch],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=self._environment,
                start_new_session=True,
                preexec_fn=isolation.preexec_fn(scratch, settings.directory, settings.command),
            )
        try:
            return process.wait(self._timeout)
        except subprocess.TimeoutExpired:
            return None
        finally:
            # A script that is ended in the middle leaves its data loaders behind.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _failure(status: Optional[int], log: str, timeout: float) -> str:
    """Returns how a run ended, followed by the last lines that the script printed."""
    with open(log, "rb") as file:
        file.seek(max(0, os.path.getsize(log) - (1 << 16)))
        output = _OWN_FRAME.sub("", file.read().decode(errors="replace"))
    # TensorFlow follows an op's error with the long stack of the op's creation.
    output = output.rpartition("\nOriginal stack trace for")[0] or output
    if status is None:
        ending = f"it had not made its updates after --timeout={timeout:g} seconds"
    elif status < 0:
        ending = f"it was killed by {signal.Signals(-status).name}"
    else:
        ending = f"it exited with status {status}"
    lines = [x[:300] for x in output.splitlines() if x.strip()][-_QUOTED_LINES:]
    return "\n    ".join([ending + (", and its output ends:" if lines else "."), *lines])
