"""Times several training programs in turns: all stay alive, and only one runs at a time.

Each program, or contestant, starts and warms up once. Its turns and those of the others are then
seconds apart, so a drift in the machine's speed cancels out of their ratio.
"""

import contextlib
import functools
import io
import json
import os
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import psutil

from benchmarks import processes
from benchmarks.contestants import matmul_peak
from benchmarks.figures import Figure, ratios, single
from benchmarks.peers import turns
from benchmarks.processes import Command, Failure

# The names of contestants.
HARNESS, PEAK = "harness", "matmul peak"
OLD, ORIGINAL = "TensorFlow 1.15", "Google's original"
TORCH, COMPILED, FASTER_TORCH = "PyTorch", "torch.compile", "the faster PyTorch"
PEAK_COMMAND: Command = [sys.executable, "-m", "benchmarks.contestants.matmul_peak"]

Result = TypeVar("Result")
# What `race` returns: each contestant's rate in each round.
Rates = Mapping[str, Sequence[float]]


class Contestant(contextlib.ExitStack):
    """A running program that takes steps when told to, and is suspended in between.

    The program calls `Turns.next_order` before each step, on each of its `ranks`. Entering the
    `with` block starts it and waits until it is ready for its first step. Leaving kills it.
    """

    def __init__(
        self,
        command: Sequence[str | Path],
        ranks: int = 1,
        cwd: Path | None = None,
        env: Mapping[str, str] = os.environ,
    ) -> None:
        super().__init__()
        self._command, self._ranks, self._cwd, self._env = command, ranks, cwd, env
        self._channels: list[io.RawIOBase] = []
        self._processes: list[int] = []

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
            self.push(stack.pop_all())
        return self

    def steps(self, count: int = 1, order: str = turns.STEP) -> list[float]:
        """Takes `count` steps, and returns the seconds of each on the slowest rank."""
        self._send(order, count)
        return self._collect()

    def finish(self) -> None:
        """Asks the program to stop training, and waits until it has written its last logs."""
        self._send(turns.STOP, 1)
        if self._job.wait():
            raise self._failure()

    def peak_gigabytes(self) -> float:
        """Returns the peak resident memory of one of its ranks, in GB."""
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
            self._job.wait(10)  # It may not have printed its error yet.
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
    """Starts a one-rank `Contestant` for each command, and yields them by name."""
    with contextlib.ExitStack() as stack:
        yield {name: stack.enter_context(Contestant(words)) for name, words in commands.items()}


def alternate(measures: Mapping[str, Callable[[], Result]], rounds: int) -> dict[str, list[Result]]:
    """Calls each function once a round, and returns the results by name.

    Every other round calls them in reverse order, so that none always comes first.
    """
    results: dict[str, list[Result]] = {name: [] for name in measures}
    for number in range(rounds):
        for name in list(measures)[:: -1 if number % 2 else 1]:
            results[name].append(measures[name]())
    return results


def ours(*arguments: str) -> Command:
    """Returns the command that runs one of our programs, given with its flags, as a contestant."""
    return [sys.executable, "-m", "benchmarks.contestants.paced_harness", *arguments]


def step_seconds(jobs: Mapping[str, Contestant], steps: int, rounds: int) -> dict[str, list[float]]:
    """Returns the mean seconds of a step, by contestant and round, over `steps` steps a round."""

    def measure(job: Contestant) -> float:
        return statistics.mean(job.steps(steps))

    return alternate({name: functools.partial(measure, job) for name, job in jobs.items()}, rounds)


def race(
    contestants: Mapping[str, Contestant],
    examples: int,
    rounds: int,
    steps: Mapping[str, tuple[int, int]] | None = None,
) -> dict[str, list[float]]:
    """Returns each contestant's examples a second in each round, from the round's median step.

    A turn opens with an untimed step, because a program that was suspended has cold caches. The
    result for `PEAK` is in GFLOP/s. `TORCH` is timed twice, as it is and as `COMPILED`, and the
    better of the two is also returned as `FASTER_TORCH`.

    Args:
        contestants: The running programs, by name.
        examples: The number of examples in a step.
        rounds: The number of turns that each contestant gets.
        steps: By name, the number of warm-up steps and that of timed steps in a turn. The default
            is 2 and 1.
    """

    def measure(name: str) -> Callable[[], float]:
        contestant = contestants[TORCH if name == COMPILED else name]
        if name == PEAK:
            return lambda: matmul_peak.best_rate(contestant.steps(len(matmul_peak.FLOPS)))
        warm_up, timed = (steps or {}).get(name, (2, 1))
        order = turns.COMPILED_STEP if name == COMPILED else turns.STEP
        contestant.steps(warm_up, order)
        return lambda: examples / statistics.median(contestant.steps(1 + timed, order)[1:])

    names = [*contestants, COMPILED] if TORCH in contestants else list(contestants)
    rates = alternate({name: measure(name) for name in names}, rounds)
    if TORCH in rates:
        rates[FASTER_TORCH] = max(rates[TORCH], rates[COMPILED], key=statistics.median)
    return rates


def rate_figures(rates: Rates, unit: str, targets: Mapping[str, float | None]) -> list[Figure]:
    """Returns figures for each contestant's rate, and for ours over that of each in `targets`."""
    figures = [Figure(f"{x}, {unit}/s", rates[x]) for x in rates if x not in (PEAK, FASTER_TORCH)]
    for peer, target in targets.items():
        figures.append(Figure(f"Speed against {peer}", ratios(rates[HARNESS], rates[peer]), target))
    return figures


def peak_figures(rates: Rates, run: Path, target: float) -> list[Figure]:
    """Returns figures for our share of the matmul peak, from the FLOPs that `run` logged."""
    timings = [record["data"] for record in processes.logged(run) if record.get("step") == "TIMING"]
    if not timings:
        raise Failure(f"the run in {run} ended within its warm-up, and logged no TIMING record.")
    gigaflops = timings[-1]["flops"] / timings[-1]["examples"] / 1e9
    shares = ratios(rates[HARNESS], rates[PEAK], 100 * gigaflops)
    return [
        single("GFLOP done for an example", gigaflops),
        Figure("Matmul peak, GFLOP/s", rates[PEAK], form=".0f"),
        Figure("Share of the peak, %", shares, target, form=".0f"),
    ]
