"""Runs child processes for the sections, and reads the logs that training runs leave."""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

Command = list[str | Path]
Result = TypeVar("Result")


class Failure(Exception):
    """A section could not be measured, usually because a program that it started failed."""

    @classmethod
    def of(cls, command: Sequence[str | Path], output: str) -> "Failure":
        """Returns a failure that shows the command and the end of its output."""
        return cls(f"{' '.join(map(str, command))} failed:\n{output[-3000:]}")


class Finished(NamedTuple):
    """What a command printed, how long it ran, and its peak resident memory."""

    output: str
    seconds: float
    megabytes: float


def run(
    command: Sequence[str | Path], env: Mapping[str, str] | None = None, status: int = 0
) -> Finished:
    """Runs a command to its end, and returns its output, time and peak memory.

    Args:
        command: The program and its arguments.
        env: Variables to add to this process's environment.
        status: The exit status that is expected. Any other raises `Failure`.
    """
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        began, env = time.perf_counter(), {**os.environ, **(env or {})}
        process = subprocess.Popen(command, stdout=output, stderr=output, env=env)
        _, found, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - began
        process.returncode = os.waitstatus_to_exitcode(found)
        output.seek(0)
        text = output.read()
    if process.returncode != status:
        raise Failure.of(command, text)
    return Finished(text, seconds, usage.ru_maxrss * 1024 / 1e6)


def program(name: str, *arguments: str | Path, **flags: object) -> Command:
    """Returns the command `python -m harness.NAME`, with each keyword as `--keyword=value`."""
    return [sys.executable, "-m", f"harness.{name}", *arguments, *as_flags(**flags)]


def run_program(name: str, *arguments: str | Path, **flags: object) -> Finished:
    """Runs `python -m harness.NAME` to its end, with each keyword as `--keyword=value`."""
    return run(program(name, *arguments, **flags))


def as_flags(**flags: object) -> list[str]:
    """Returns each keyword as `--keyword=value`."""
    return [f"--{name}={value}" for name, value in flags.items()]


def in_child(function: Callable[..., Result], *arguments: object) -> Result:
    """Calls a module-level function in a new interpreter, and returns its result."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def logged(directory: Path) -> list[dict[str, Any]]:
    """Returns the records so far in a run's DLLogger file, without any half-written last line."""
    path = directory / "dllog.json"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line.removeprefix("DLLL ")) for line in lines]


def logged_steps(directory: Path) -> list[dict[str, Any]]:
    """Returns the records of training steps in a run's DLLogger file."""
    return [r for r in logged(directory) if r.get("step") and "total_loss" in r["data"]]
