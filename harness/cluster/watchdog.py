"""Exits a rank that has stopped making progress, and reports which rank died or froze."""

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
# The extra time, beyond the timeout, that a graph's first run gets for XLA to compile it.
_COMPILE_SECONDS = 3600
# Between two all-gathers, any rank may recompile for a new input shape in each micro-batch. Later
# steps therefore get this many times the longest compilation as extra time.
_RECOMPILES = 8


class _Activity(NamedTuple):
    """What a rank is doing now, as it last told the watchdog that exits stalled ranks.

    Attributes:
        description: A phrase for the timeout's message, such as "computing step 5".
        compiles: Whether XLA may be compiling meanwhile, in which case the timeout is longer.
    """

    description: str
    compiles: bool


def identity() -> list[Any]:
    """Returns [host name, process id] of this process.

    The ranks exchange these, so that after a stall each can tell whether another rank on its host
    has died or is suspended.
    """
    return [socket.gethostname(), os.getpid()]


class Watchdog:
    """A background thread that exits this process when it has made no progress for too long.

    A rank whose peer has died or frozen would otherwise wait in a collective op forever.

    Args:
        rank: This process's rank, for the error message.
        timeout: The seconds that may pass between two calls of `note`. XLA's compilation gets extra
            time.

    Attributes:
        peers: Each rank's `identity()`, in rank order. The caller sets it once the ranks have
            joined.
    """

    def __init__(self, rank: int, timeout: float) -> None:
        self._rank, self._timeout = rank, timeout
        self.peers: list[list[Any]] = []
        self.note("starting")

    def note(self, activity: str, compiles: bool = False) -> None:
        """Records that this rank has begun `activity`, which restarts the timeout.

        Args:
            activity: A phrase for the error message, such as "computing step 5".
            compiles: Whether XLA may compile during the activity, which then gets extra time.
        """
        # A new object each time, so that the watcher sees the change.
        self._last = _Activity(activity, compiles)

    def note_waiting(self) -> None:
        """Records that this rank is now waiting for the other ranks, which restarts the timeout.

        Any extra time for compilation is kept, because the other ranks may still be compiling.
        """
        self.note("waiting for the other ranks", self._last.compiles)

    @contextlib.contextmanager
    def watching(self, activity: str) -> Iterator[None]:
        """Runs the watchdog's thread during a `with` block, to exit the process if it stalls.

        `activity` says what the rank does first in the block, such as "starting". A timeout message
        quotes it.
        """
        self.note(activity)
        done = threading.Event()
        threading.Thread(target=self._watch, args=(done,), daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def lost_peers(self) -> str:
        """Returns text that names the job's ranks on this host that have died or are suspended.

        The text, such as "rank 1 (process 42) has died", goes into an error message. It is "" if
        there are no such ranks. Ranks on other hosts cannot be checked.
        """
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
        # Count ticks instead of reading a clock, so that the time for which a scheduler suspends
        # the whole job does not count as a stall.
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
                    self.lost_peers()
                    or "a rank is stuck or cut off from the network, or the timeout is too short",
                    REMEDY,
                )
                # The main thread is blocked in native code, where no exception can reach it.
                os._exit(1)
