"""Writes log records in the JSON file format and the stdout format of NVIDIA's DLLogger."""

import contextlib
import functools
import json
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, Protocol

from harness.storage import files

log = logging.getLogger(__name__)

LOG_VERSION = 1
DEFAULT = 0
VERBOSE = 1

Step = int | str | tuple[int, ...]
Data = Mapping[str, Any]

PREFIX = "DLLL "
USUAL_NAME = "dllog.json"
_TAIL_BYTES = 1 << 20


class Backend(Protocol):
    """The interface of a destination for log records, as NVIDIA's DLLogger defines it.

    `log` receives a step's values, and `metadata` a metric's unit and format. A backend gets only
    the records whose verbosity level is at most its own `verbosity`.
    """

    @property
    def verbosity(self) -> int: ...

    def metadata(
        self, timestamp: datetime, elapsedtime: float, metric: str, metadata: Data
    ) -> None: ...

    def log(self, timestamp: datetime, elapsedtime: float, step: Step, data: Data) -> None: ...

    def flush(self) -> None: ...


@functools.cache
def warn_of_lost_records(place: str, cause: str) -> None:
    """Logs a warning that log records cannot be written, once for each `place` and `cause`.

    `place` names the destination, such as a file. `cause` is the text of the error.
    """
    log.warning(
        "cannot write to %s: %s. The job continues, but log records are lost there until you fix "
        "that, for example by freeing disk space.",
        place,
        cause,
    )


class Logger:
    """Passes each log record to the DLLogger backends whose verbosity is high enough for it."""

    def __init__(self, backends: Sequence[Backend]) -> None:
        self.backends = backends
        self._started = datetime.now()

    def metadata(self, metric: str, metadata: Data) -> None:
        for backend in self.backends:
            with self._surviving(backend):
                backend.metadata(*self._time(), metric, metadata)

    def log(self, step: Step, data: Data, verbosity: int = DEFAULT) -> None:
        time = self._time()
        for backend in self.backends:
            if backend.verbosity >= verbosity:
                with self._surviving(backend):
                    backend.log(*time, step, data)

    def flush(self) -> None:
        for backend in self.backends:
            with self._surviving(backend):
                backend.flush()

    @contextlib.contextmanager
    def _surviving(self, backend: Backend) -> Iterator[None]:
        """A context manager that turns an `OSError` from the log `backend` into a warning.

        A log that cannot be written, such as on a full disk, must not end the run.
        """
        try:
            yield
        except OSError as error:
            warn_of_lost_records(
                str(error.filename or type(backend).__name__), error.strerror or str(error)
            )

    def _time(self) -> tuple[datetime, float]:
        now = datetime.now()
        return now, (now - self._started).total_seconds()


class JsonBackend:
    """A DLLogger backend that appends each record to the file `path`, without buffering.

    Each record is one line: the prefix `DLLL`, and then a JSON object, as in NVIDIA's DLLogger.
    """

    verbosity = VERBOSE

    def __init__(self, path: Path) -> None:
        files.make_directory(path.parent, "the log")
        _mend_last_line(path)
        self._file = path.open("ab", buffering=0)
        self._is_cut = False

    def metadata(
        self, timestamp: datetime, elapsedtime: float, metric: str, metadata: Data
    ) -> None:
        times = {"elapsedtime": str(elapsedtime), "datetime": str(timestamp.astimezone())}
        self._write(timestamp, **times, type="METADATA", metric=metric, metadata=metadata)

    def log(self, timestamp: datetime, elapsedtime: float, step: Step, data: Data) -> None:
        times = {"datetime": str(timestamp.astimezone()), "elapsedtime": str(elapsedtime)}
        self._write(timestamp, **times, type="LOG", step=step, data=data)

    def flush(self) -> None:
        pass

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()

    def _write(self, timestamp: datetime, **fields: Any) -> None:
        record = json.dumps({"timestamp": str(timestamp.timestamp()), **fields})
        try:
            if self._is_cut:
                _mend_last_line(Path(self._file.name))
            line, self._is_cut = f"{PREFIX}{record}\n".encode(), True
            while line:
                line = line[self._file.write(line) :]
            self._is_cut = False
        except OSError as error:
            error.filename = self._file.name
            raise


def _mend_last_line(path: Path) -> None:
    """Repairs the end of the DLLogger file `path` in place, so that records can be appended.

    A last record that a crash cut short is removed. Any other last line that lacks its newline gets
    one. A missing file is ignored.
    """
    if not path.is_file():
        return
    with path.open("rb+") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size - _TAIL_BYTES))
        last = file.read().rpartition(b"\n")[2]
        if not last:
            return
        try:
            json.loads(last[len(PREFIX) :])
        except ValueError:
            if PREFIX.encode().startswith(last[: len(PREFIX)]):
                file.truncate(size - len(last))
                return
        file.write(b"\n")


def print_line(text: str) -> None:
    """Prints a line to stdout. A closed stdout is ignored, so that it does not end the run."""
    with contextlib.suppress(OSError):
        # The line and its end go in one write, so that nothing comes between them.
        print(f"{text}\n", end="", flush=True)


class StdoutBackend:
    """A DLLogger backend that prints each record in full to stdout, on a line that begins `DLL`.

    Args:
        step_label: Formats a record's step for its line, such as "Iteration: 5 ".
    """

    verbosity = DEFAULT

    def __init__(self, step_label: Callable[[Step], str]) -> None:
        self._step_label = step_label
        self._metadata: dict[str, Data] = {}

    def metadata(
        self, timestamp: datetime, elapsedtime: float, metric: str, metadata: Data
    ) -> None:
        self._metadata[metric] = metadata

    def log(self, timestamp: datetime, elapsedtime: float, step: Step, data: Data) -> None:
        items = " ".join(self._item(key, value) for key, value in data.items())
        print_line(f"DLL {timestamp} - {self._step_label(step)} {items}")

    def flush(self) -> None:
        pass

    def _item(self, key: str, value: Any) -> str:
        metadata = self._metadata.get(key, {})
        text = format(value, metadata.get("format", "").lstrip(":"))
        return f"{key} : {text} {metadata.get('unit', '')}"
