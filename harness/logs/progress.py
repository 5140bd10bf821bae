"""Shows progress as a bar on a terminal, and as an occasional line anywhere else."""

import contextlib
import datetime
import logging
import os
import sys
import time
from typing import Any, ClassVar

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 30.0


class Progress:
    """A context manager that shows a task's progress on stderr, with the time that remains.

    Args:
        title: The task, such as "Training".
        unit: What is counted, such as "steps".
        total: The count at which the task ends, if that is known.
        done: The count at which it begins.
    """

    _on_screen: ClassVar[list["Progress"]] = []

    def __init__(self, title: str, unit: str, total: int | None = None, done: int = 0) -> None:
        self._title, self._unit, self._total, self._initial = title, unit, total, done
        self._bar: Any = None
        self._first: tuple[float, int] | None = None
        self._last_line = time.monotonic()

    def __enter__(self) -> "Progress":
        if sys.stderr.isatty() and os.environ.get("TERM") not in ("dumb", "unknown"):
            from rich import console, progress

            self._bar = progress.Progress(
                progress.TextColumn("{task.description}", markup=False),
                progress.BarColumn(),
                progress.MofNCompleteColumn(),
                progress.TextColumn(f"{self._unit}  ETA"),
                progress.TimeRemainingColumn(),
                progress.TextColumn("{task.fields[status]}", markup=False),
                console=console.Console(stderr=True, soft_wrap=True, highlight=False),
                transient=True,
                redirect_stdout=sys.stdout.isatty(),
                refresh_per_second=2,
                speed_estimate_period=300,
            )
            self._task = self._bar.add_task(
                self._title, total=self._total, completed=self._initial, status=""
            )
            self._bar.start()
            self._on_screen.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar:
            self._on_screen.remove(self)
            with contextlib.suppress(OSError):  # The terminal may have hung up.
                self._bar.stop()

    @classmethod
    def show_status(cls, status: str) -> bool:
        """Shows the text `status`, such as the loss, beside every progress bar on the terminal.

        It returns whether there is such a bar. If there is none, it prints nothing.
        """
        for shown in cls._on_screen:
            shown._bar.update(shown._task, status=status)
        return bool(cls._on_screen)

    def update(self, done: int, total: int | None = None) -> None:
        """Sets the count that is `done` so far, and the `total` if given, and shows the progress.

        On a terminal it moves the bar. Elsewhere it logs a line with the time that remains, at most
        once every 30 seconds.
        """
        self._total = total or self._total
        if self._bar:
            self._bar.update(self._task, completed=done, total=self._total)
            return
        now = time.monotonic()
        self._first = self._first or (now, done)
        start, done_at_start = self._first
        if self._total and done > done_at_start and now - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = now
            seconds = round((self._total - done) * (now - start) / (done - done_at_start))
            eta = datetime.timedelta(seconds=seconds)
            log.info("%s: %d of %d %s, ETA %s", self._title, done, self._total, self._unit, eta)
