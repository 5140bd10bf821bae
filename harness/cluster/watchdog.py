"""Ends a rank that has stopped making progress, and says which rank is to blame."""

import contextlib
import logging
import os
import socket
import threading
from collections.abc import Iterator
from typing import Any

import psutil

log = logging.getLogger(__name__)

REMEDY = "Run the same command again to resume from the last checkpoint."


def identity() -> list[Any]:
    return [socket.gethostname(), os.getpid()]


class Watchdog:
    def __init__(self, rank: int, timeout: float) -> None:
        self._rank, self._timeout = rank, timeout
        self.peers: list[list[Any]] = []
        self.note("starting")

    def note(self, activity: str) -> None:
        self._last = [activity]  # A new list each time, so that the watcher sees the change.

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
        seen, idle = self._last, 0.0
        while not done.wait(tick):
            seen, idle = self._last, idle + tick if self._last is seen else 0.0
            if idle >= self._timeout:
                log.error(
                    "rank %d made no progress for %d s (--rank_timeout_secs) while %s: %s. %s",
                    self._rank,
                    self._timeout,
                    seen[0],
                    self.lost_peers() or "a rank is stuck or cut off, or the time-out is too short",
                    REMEDY,
                )
                # The main thread is blocked in native code, where no exception can reach it.
                os._exit(1)
