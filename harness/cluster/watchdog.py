"""Ends a rank that has stopped making progress, and says which rank is to blame."""

import contextlib
import logging
import os
import socket
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import psutil

log = logging.getLogger(__name__)

REMEDY = "Run the same command again to resume from the last checkpoint."
# What a graph's first run, in which XLA compiles, may take beyond the time-out.
_COMPILE_SECONDS = 3600
# Any rank may compile again, for a new shape, in each micro-batch between two exchanges.
_RECOMPILES = 8


class _Activity(NamedTuple):
    description: str
    compiles: bool


def identity() -> list[Any]:
    return [socket.gethostname(), os.getpid()]


class Watchdog:
    """A thread that ends this rank when it has made no progress for the time-out."""

    def __init__(self, rank: int, timeout: float) -> None:
        self._rank, self._timeout = rank, timeout
        self.peers: list[list[Any]] = []
        self.note("starting")

    def note(self, activity: str, compiles: bool = False) -> None:
        # A new object each time, so that the watcher sees the change.
        self._last = _Activity(activity, compiles)

    def note_waiting(self) -> None:
        """If this rank may have been compiling, the others may still be."""
        self.note("waiting for the other ranks", self._last.compiles)

    @contextlib.contextmanager
    def watching(self, activity: str) -> Iterator[None]:
        self.note(activity)
        done = threading.Event()
        threading.Thread(target=self._watch, args=(done,), daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def lost_peers(self) -> str:
        """Describes the ranks on this host that are gone or suspended."""
        findings = []
        for rank, (host, pid) in enumerate(self.peers):
            if host != socket.gethostname():
                continue
            try:
                status = psutil.Process(pid).status()
            except psutil.Error:
                status = psutil.STATUS_ZOMBIE
            if status == psutil.STATUS_ZOMBIE:
                findings.append(f"rank {rank} (process {pid}) has died")
            elif status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
                findings.append(f"rank {rank} (process {pid}) is frozen")
        return " and ".join(findings)

    def _watch(self, done: threading.Event) -> None:
        # Counting ticks, not seconds, lets a scheduler suspend and continue the whole job.
        tick = min(1.0, self._timeout / 10)
        seen, idle, longest_compile = self._last, 0.0, 0.0
        while not done.wait(tick):
            seen, idle = self._last, idle + tick if self._last is seen else 0.0
            if seen.compiles:
                longest_compile = max(longest_compile, idle + tick)
            allowance = _COMPILE_SECONDS if seen.compiles else _RECOMPILES * longest_compile
            if idle >= self._timeout and (idle >= self._timeout + allowance or self.lost_peers()):
                log.error(
                    "rank %d made no progress for %d s (--rank_timeout_secs) while %s: %s. %s",
                    self._rank,
                    idle,
                    seen.description,
                    self.lost_peers() or "a rank is stuck or cut off, or the time-out is too short",
                    REMEDY,
                )
                # The main thread is blocked in native code, where no exception can reach it.
                os._exit(1)
