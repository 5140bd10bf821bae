"""Keeps several training programs alive, and lets one of them run at a time.

Each starts and warms up once. Rounds are then seconds apart, so the machine's drift cancels.
"""

import contextlib
import io
import json
import os
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import psutil

from benchmarks import turns
from benchmarks.common import Failure

Result = TypeVar("Result")


class Contestant:
    """A program that calls `Turns.next_order`, on each of its ranks."""

    def __init__(
        self,
        command: Sequence[str | Path],
        ranks: int = 1,
        cwd: Path | None = None,
        env: Mapping[str, str] = os.environ,
    ) -> None:
        self._command, self._ranks, self._cwd, self._env = command, ranks, cwd, env
        self._channels: list[io.RawIOBase] = []
        self._processes: list[int] = []
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> "Contestant":
        with contextlib.ExitStack() as stack:
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            self._output, address = directory / "output", str(directory / "socket")
            server = stack.enter_context(socket.socket(socket.AF_UNIX))
            server.bind(address)
            server.listen()
            server.settimeout(1)
            self.started = time.perf_counter()
            self._job = subprocess.Popen(
                self._command,
                stdin=subprocess.DEVNULL,
                stdout=stack.enter_context(self._output.open("w")),
                stderr=subprocess.STDOUT,
                cwd=self._cwd,
                env={**self._env, turns.SOCKET_VARIABLE: address},
            )
            stack.callback(self._kill)
            while len(self._channels) < self._ranks:
                if self._job.poll() is not None:
                    raise self._failure()
                with contextlib.suppress(TimeoutError), server.accept()[0] as connection:
                    self._channels.append(stack.enter_context(connection.makefile("rwb", 0)))
            self._collect()
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *details: object) -> None:
        self._cleanup.close()

    def steps(self, count: int = 1, order: str = turns.STEP) -> list[float]:
        """The seconds of each step, on the rank that took longest over them all."""
        self._send(order, count)
        return self._collect()

    def finish(self) -> None:
        """Lets the program end as it would by itself, with its closing log records."""
        self._send(turns.STOP, 1)
        if self._job.wait():
            raise self._failure()

    def peak_gigabytes(self) -> float:
        status = Path(f"/proc/{self._processes[0]}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e9

    def _send(self, order: str, count: int) -> None:
        try:
            for process, channel in zip(self._processes, self._channels, strict=True):
                os.kill(process, signal.SIGCONT)
                channel.write(f"{json.dumps([order, count])}\n".encode())
        except OSError:
            raise self._failure() from None

    def _collect(self) -> list[float]:
        lines = [channel.readline() for channel in self._channels]
        if not all(lines):
            raise self._failure()
        replies = list(map(json.loads, lines))
        self._processes = [reply["process"] for reply in replies]
        for process in self._processes:
            os.kill(process, signal.SIGSTOP)  # Horovod's and OpenMP's threads spin while they wait.
        slowest: list[float] = max((reply["seconds"] for reply in replies), key=sum)
        return slowest

    def _failure(self) -> Failure:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._job.wait(10)  # Its last words may still be to come.
        return Failure.of(self._command, self._output.read_text(errors="replace"))

    def _kill(self) -> None:
        if self._job.poll() is None:
            job = psutil.Process(self._job.pid)
            for process in [*job.children(recursive=True), job]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            self._job.wait()


@contextlib.contextmanager
def entered(commands: Mapping[str, Sequence[str | Path]]) -> Iterator[dict[str, Contestant]]:
    with contextlib.ExitStack() as stack:
        yield {name: stack.enter_context(Contestant(words)) for name, words in commands.items()}


def alternate(measures: Mapping[str, Callable[[], Result]], rounds: int) -> dict[str, list[Result]]:
    """Each one's result in each round. Every other round takes them in reverse."""
    results: dict[str, list[Result]] = {name: [] for name in measures}
    for number in range(rounds):
        for name in list(measures)[:: -1 if number % 2 else 1]:
            results[name].append(measures[name]())
    return results
