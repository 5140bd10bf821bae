"""Runs one command, passes a stop request on to it, and leaves no process behind after a stop.

    python supervisor.py DESCRIPTOR
    python supervisor.py -- COMMAND [ARGUMENTS]

In the first form, horovodrun writes to that file descriptor, directly or through ssh. The first
line is a `Task` as JSON, so that the environment appears in no command line. Each later line is a
stop request: the number of seconds that the command has left to end. In the second form, mpirun
starts the supervisor in a rank's place. In both, a stop signal is a stop request too.
"""

import contextlib
import ctypes
import json
import math
import os
import queue
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterable
from typing import NamedTuple

import psutil

STOP_SIGNALS = frozenset(
    {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU}
)
TIMEOUT_VARIABLE = "HOROVOD_STOP_TIMEOUT_SECONDS"
# What a command gets when there is nothing to wait for: a rank has failed, or horovodrun is gone.
SECONDS_AFTER_FAILURE = 5

_DEFAULT_TIMEOUT_SECONDS = 600
_POLL_SECONDS = 0.05
# mpirun drops a signal that comes before it has started the ranks, so it is sent again.
_REPEAT_SECONDS = 10
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_COMMAND_NOT_RUN = 127


class Task(NamedTuple):
    """A command to supervise."""

    command: list[str]
    # These are added to the supervisor's own variables.
    environment: dict[str, str]
    directory: str
    is_mpirun: bool = False

    @property
    def stop_signal(self) -> signal.Signals:
        """mpirun passes SIGUSR1 on to the ranks. On any other, it kills them a second later."""
        return signal.SIGUSR1 if self.is_mpirun else signal.SIGTERM


def stop_timeout() -> int:
    """The seconds that ranks have, after a stop signal, to finish their step and save."""
    given = os.environ.get(TIMEOUT_VARIABLE) or str(_DEFAULT_TIMEOUT_SECONDS)
    if not given.isdecimal():
        print(f"error: {TIMEOUT_VARIABLE}={given} is not a number of seconds.", file=sys.stderr)
        sys.exit(2)
    return int(given)


def main(arguments: list[str]) -> int:
    """Returns the command's exit status, as a shell would report it."""
    signal.pthread_sigmask(signal.SIG_BLOCK, {*STOP_SIGNALS, signal.SIGCHLD})
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    if arguments[0] == "--":
        # mpirun also looks for a program in the working directory.
        program = shutil.which(arguments[1]) or shutil.which(f"./{arguments[1]}") or arguments[1]
        task, lines, stdin = Task([program, *arguments[2:]], {}, os.curdir), None, None
    else:
        lines = os.fdopen(int(arguments[0]), "rb")
        task = Task(**json.loads(lines.readline()))
        stdin = subprocess.DEVNULL if lines.fileno() == 0 else None
    os.environ.update(task.environment)
    with contextlib.suppress(OSError):  # Another host need not have the launcher's directory.
        os.chdir(task.directory)
    try:
        # MPICH gives each rank a descriptor through which it reaches the others.
        child = subprocess.Popen(
            task.command, stdin=stdin, close_fds=bool(lines), preexec_fn=lambda: _prepare(task)
        )
    except OSError as error:
        print(f"error: cannot run {task.command[0]}: {error.strerror}.", file=sys.stderr)
        return _COMMAND_NOT_RUN
    requests: queue.SimpleQueue[float] = queue.SimpleQueue()
    threading.Thread(target=_relay_signals, args=(requests,), daemon=True).start()
    if lines:
        threading.Thread(target=_relay_lines, args=(lines, requests), daemon=True).start()
    return _supervise(task, child, requests)


def _supervise(
    task: Task, child: "subprocess.Popen[bytes]", requests: "queue.SimpleQueue[float]"
) -> int:
    deadline = math.inf
    signalled_at: dict[int, float] = {}
    while True:
        with contextlib.suppress(queue.Empty):
            seconds = requests.get(timeout=None if deadline == math.inf else _POLL_SECONDS)
            deadline = min(deadline, time.monotonic() + seconds)
        has_children, now = _reap(child), time.monotonic()
        if child.returncode is not None:
            status = 128 - child.returncode if child.returncode < 0 else child.returncode
            # What a successful command leaves in the background, such as an upload, goes on.
            if not has_children or (status == 0 and deadline == math.inf):
                return status
            if deadline == math.inf:
                deadline = now + SECONDS_AFTER_FAILURE
        if deadline == math.inf:
            continue
        # An orphan becomes a child of this process. So when SIGTERM ends a wrapping shell script,
        # the program that it had started is asked to stop next.
        for process in psutil.Process().children(recursive=now >= deadline):
            is_command = process.pid == child.pid
            since = now - signalled_at.get(process.pid, -math.inf)
            with contextlib.suppress(psutil.Error):
                if now >= deadline:
                    process.kill()
                elif since == math.inf or (
                    is_command and task.is_mpirun and since > _REPEAT_SECONDS
                ):
                    process.send_signal(task.stop_signal if is_command else signal.SIGTERM)
                    signalled_at[process.pid] = now


def _reap(child: "subprocess.Popen[bytes]") -> bool:
    """Collects the children that have ended, and returns whether any are left."""
    try:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == child.pid:
                child.returncode = os.waitstatus_to_exitcode(ended[1])
    except ChildProcessError:
        return False
    return True


def _relay_signals(requests: "queue.SimpleQueue[float]") -> None:
    # Under nohup, SIGHUP stays ignored.
    ignored = {signal.SIGHUP} if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else set()
    while True:
        number = signal.sigwait({*STOP_SIGNALS, signal.SIGCHLD} - ignored)
        # A request with no deadline only makes the main thread look at its children.
        requests.put(math.inf if number == signal.SIGCHLD else stop_timeout())


def _relay_lines(lines: Iterable[bytes], requests: "queue.SimpleQueue[float]") -> None:
    for line in lines:
        requests.put(float(line))
    requests.put(SECONDS_AFTER_FAILURE)


def _prepare(task: Task) -> None:
    """Runs in the new process, before its command."""
    _prctl(_PR_SET_PDEATHSIG, task.stop_signal)
    # mpirun would kill the ranks if a signal to the whole job reached it, or if the reader of its
    # output were gone, as `tee` is after Ctrl-C.
    blocked = {*STOP_SIGNALS, signal.SIGPIPE} - {task.stop_signal} if task.is_mpirun else set()
    signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


if __name__ == "__main__":
    # Python's own shutdown would wait for the thread that is reading from horovodrun.
    os._exit(main(sys.argv[1:]))
