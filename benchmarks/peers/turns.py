"""Lets a timed program take steps when the benchmark tells it to, and report their seconds.

This is the other half of `benchmarks.contest.Contestant`. It must run on Python 3.7.
"""

from __future__ import annotations

import json
import os
import socket
import time
from collections.abc import Callable

SOCKET_VARIABLE = "BENCHMARK_SOCKET"
STEP, BARE_STEP, COMPILED_STEP, STOP = "step", "bare step", "compiled step", "stop"


class Turns:
    """A timed program's connection to the benchmark that started it."""

    def __init__(self) -> None:
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(os.environ[SOCKET_VARIABLE])
        self._channel = connection.makefile("rw", encoding="ascii")
        self._order, self._count = STEP, 0
        self._seconds: list[float] = []
        self._began = 0.0

    def next_order(self) -> str:
        """Waits until the program may take a step, and returns the kind of step, or `STOP`.

        Call it before every step. All that happens between two calls is timed as one step.
        """
        if self._count:
            self._seconds.append(time.perf_counter() - self._began)
        if len(self._seconds) == self._count:
            reply = {"process": os.getpid(), "seconds": self._seconds}
            print(json.dumps(reply), file=self._channel, flush=True)
            self._order, self._count = json.loads(self._channel.readline())
            self._seconds = []
        self._began = time.perf_counter()
        return self._order


def repeat(step: Callable[[], object], compiled: Callable[[], object] | None = None) -> None:
    """Calls `step` when the benchmark asks for a step, or `compiled` for a compiled one."""
    turns = Turns()
    for order in iter(turns.next_order, STOP):
        (compiled if compiled and order == COMPILED_STEP else step)()
