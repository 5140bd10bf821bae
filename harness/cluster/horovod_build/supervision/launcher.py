"""Starts horovodrun's processes under supervisors, and turns its signals into stop requests.

`patches.py` makes Horovod's launcher call these functions.
"""

import contextlib
import itertools
import json
import math
import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

from . import supervisor
from .supervisor import SECONDS_AFTER_FAILURE, STOP_SIGNALS, Task

_SUPERVISOR = [sys.executable, supervisor.__file__]
_POLL_SECONDS = 0.05
# `timeout` sends its signal twice at once, which must not pass for a second Ctrl-C.
_SECONDS_BETWEEN_CTRL_C = 1
# After a rank has failed, the others have this long to end by themselves and say what they saw.
_SECONDS_TO_EXPLAIN = 2


class _Stop:
    """The stop signal that horovodrun has received, if any, and the time that it leaves."""

    def __init__(self) -> None:
        self.event = threading.Event()
        self.signal = 0
        self.seconds = math.inf
        self.is_listening = False

    def listen(self) -> None:
        self.is_listening = True
        self._timeout = supervisor.stop_timeout()
        for number in STOP_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._note)

    def _note(self, number: int, frame: object) -> None:
        if not self.signal:
            self.signal, self.seconds, self._since = number, self._timeout, time.monotonic()
            self.event.set()
            message = (
                f"horovodrun got {signal.Signals(number).name}. The ranks have {self._timeout} s "
                f"({supervisor.TIMEOUT_VARIABLE}) to save and end. Ctrl-C now kills them.\n"
            )
            with contextlib.suppress(OSError):
                os.write(2, message.encode())
        elif number == signal.SIGINT and time.monotonic() > self._since + _SECONDS_BETWEEN_CTRL_C:
            self.seconds = 0


_STOP = _Stop()


def listen() -> threading.Event:
    """Handles the stop signals from now on, and returns the event that the first one sets."""
    _STOP.listen()
    return _STOP.event


def has_begun() -> bool:
    """Whether horovodrun is past its preparations, and is starting or running the ranks."""
    return _STOP.is_listening


def execute(
    line: str,
    remote: Callable[[str], str] | None,
    stdout: Any = None,
    stderr: Any = None,
    index: int | None = None,
    events: Sequence[threading.Event] = (),
    prefix_output_with_timestamp: bool = False,
) -> int:
    """Replaces Horovod's `safe_shell_exec.execute`, and returns the command's exit status.

    Args:
        line: `env NAME=VALUE ... COMMAND`, quoted for a shell. No shell ever sees the variables.
        remote: For another host, turns a quoted command into the ssh line that runs it there.
        stdout: The stream for the command's output, if not that of horovodrun.
        stderr: The same for its errors.
        index: The rank, with which each line of output is tagged.
        events: If one of these is set, the job has failed and the command is ended.
        prefix_output_with_timestamp: Whether lines are also tagged with the time.
    """
    from horovod.runner.common.util.safe_shell_exec import prefix_connection

    words = shlex.split(line)[1:]
    assignments = list(itertools.takewhile(lambda word: "=" in word, words))
    environment = dict(assignment.split("=", 1) for assignment in assignments)
    task = Task(words[len(assignments) :], environment, os.getcwd())
    # In a session of their own, the ranks do not get a terminal's Ctrl-C besides our request.
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "start_new_session": True}
    with _started(task, remote, **options) as (process, requests):
        streams = {"stdout": stdout or sys.stdout, "stderr": stderr or sys.stderr}
        copiers = [
            threading.Thread(
                target=prefix_connection,
                args=(getattr(process, name), _Unfailing(stream), name, index),
                kwargs={"prefix_output_with_timestamp": prefix_output_with_timestamp},
                daemon=True,
            )
            for name, stream in streams.items()
        ]
        for copier in copiers:
            copier.start()
        status = _wait(process, requests, events)
        for copier in copiers:
            copier.join()
    return status


def supervised(command: Sequence[str]) -> list[str]:
    """The command that mpirun is to run for each rank."""
    return [*_SUPERVISOR, "--", *command]


def run_mpirun(line: str, environment: Mapping[str, str]) -> NoReturn:
    """Runs the shell line that starts mpirun, and exits with its status."""
    listen()
    # Without this, the SIGUSR1 that is meant for a rank's supervisor would reach the rank too.
    setting = "MCA_odls_base_signal_direct_children_only"
    variables = {**environment, f"OMPI_{setting}": "1", f"PRTE_{setting}": "1"}
    task = Task(["/bin/sh", "-c", f"exec {line}"], variables, os.getcwd(), is_mpirun=True)
    with _started(task, None) as (process, requests):
        status = _wait(process, requests, ())
    _exit([status])


def exit_like_ranks(results: Mapping[int, tuple[int, float]]) -> NoReturn:
    """Ends horovodrun, given each rank's exit status and the time at which it ended."""
    _exit([status for status, _ in sorted(results.values(), key=lambda result: result[1])])


def _exit(statuses: Sequence[int]) -> NoReturn:
    """With the first failure. A job that was stopped is never reported as finished."""
    ordinary = {0, *(128 + number for number in STOP_SIGNALS)} if _STOP.signal else {0}
    otherwise = 128 + _STOP.signal if _STOP.signal else 0
    status = next((status for status in statuses if status not in ordinary), otherwise)
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    os._exit(status)  # Python would change the status if it could not flush its output.


@contextlib.contextmanager
def _started(
    task: Task, remote: Callable[[str], str] | None, **options: Any
) -> Iterator[tuple["subprocess.Popen[bytes]", int]]:
    """Yields a new supervisor, or its ssh client, and the descriptor for its stop requests."""
    theirs, ours = os.pipe()
    if remote:
        command = shlex.split(remote(shlex.quote(shlex.join([*_SUPERVISOR, "0"]))))
        options["stdin"] = theirs
    else:
        command, options["pass_fds"] = [*_SUPERVISOR, str(theirs)], [theirs]
    # The new process inherits this mask. So a scheduler that signals every process of the job
    # ends neither ssh nor a supervisor that is still starting.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        process = subprocess.Popen(command, **options)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        os.close(theirs)
    try:
        _send(ours, task._asdict())
        yield process, ours
    finally:
        os.close(ours)


def _wait(
    process: "subprocess.Popen[bytes]", requests: int, events: Sequence[threading.Event]
) -> int:
    requested = deadline = failed_at = math.inf
    while process.poll() is None:
        if any(event.is_set() for event in events):
            failed_at = min(failed_at, time.monotonic())
        # After a stop signal, a rank that has ended must not hurry those that are still saving.
        has_failed = time.monotonic() > failed_at + _SECONDS_TO_EXPLAIN and not _STOP.signal
        seconds = SECONDS_AFTER_FAILURE if has_failed else _STOP.seconds
        if seconds < requested:
            _send(requests, requested := seconds)
            deadline = min(deadline, time.monotonic() + seconds + SECONDS_AFTER_FAILURE)
        if time.monotonic() > deadline:  # This is an ssh client whose host does not answer.
            process.kill()
        time.sleep(_POLL_SECONDS)
    return 128 - process.returncode if process.returncode < 0 else process.returncode


def _send(descriptor: int, value: object) -> None:
    # If the supervisor has already ended, its exit status says why.
    with contextlib.suppress(BrokenPipeError), open(descriptor, "w", closefd=False) as pipe:
        print(json.dumps(value), file=pipe)


class _Unfailing:
    """A stream that drops what it cannot write, so that ranks can save once a terminal is gone."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def write(self, text: str) -> None:
        with contextlib.suppress(OSError):
            self._stream.write(text)

    def flush(self) -> None:
        with contextlib.suppress(OSError):
            self._stream.flush()
