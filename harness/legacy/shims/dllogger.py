"""Stands in for NVIDIA's `dllogger` package, using harness's own writer of that format."""

import atexit
from collections.abc import Callable, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from harness import masking
from harness.logs import dllogger as writer
from harness.logs.dllogger import Data, Step

__version__ = "1.0.0"
__all__ = [
    "GLOBAL_LOGGER",
    "Backend",
    "DLLLoggerAlreadyInitialized",
    "DLLoggerAlreadyInitialized",
    "DLLoggerNotInitialized",
    "JSONStreamBackend",
    "Logger",
    "StdOutBackend",
    "Verbosity",
    "default_metric_format",
    "default_prefix_format",
    "default_step_format",
    "flush",
    "init",
    "log",
    "metadata",
]


class Verbosity:
    """The verbosity levels of records and of backends."""

    OFF = -1
    DEFAULT = writer.DEFAULT
    VERBOSE = writer.VERBOSE


class DLLoggerNotInitialized(Exception):
    """Raised when something is logged before `dllogger.init` has been called."""


class DLLoggerAlreadyInitialized(Exception):
    """Raised when `dllogger.init` is called a second time."""


# The real package spells it so.
DLLLoggerAlreadyInitialized = DLLoggerAlreadyInitialized


class Backend:
    """The base class of a script's own DLLogger backends."""

    def __init__(self, verbosity: int) -> None:
        self._verbosity = verbosity

    @property
    def verbosity(self) -> int:
        return self._verbosity

    def flush(self) -> None:
        pass


class JSONStreamBackend(writer.JsonBackend):
    """A DLLogger backend that writes each record to a file, as a line of `DLLL` and then JSON.

    Creating it empties the file, unless `append` is true.
    """

    def __init__(self, verbosity: int, filename: str, append: bool = False) -> None:
        path = Path(filename)
        if not append and path.is_file():
            path.write_bytes(b"")
        super().__init__(path)
        self.verbosity = verbosity


def default_step_format(step: Step) -> str:
    return str(step)


def default_metric_format(metric: str, metadata: Data, value: Any) -> str:
    text = value if value is None else f"{{{metadata.get('format', '')}}}".format(value)
    return f"{metric} : {text} {metadata.get('unit', '')}"


def default_prefix_format(timestamp: datetime) -> str:
    return f"DLL {timestamp} - "


class StdOutBackend(writer.StdoutBackend):
    """A backend that prints records, in formats that the script may give."""

    def __init__(
        self,
        verbosity: int,
        step_format: Callable[[Step], str] = default_step_format,
        metric_format: Callable[[str, Data, Any], str] = default_metric_format,
        prefix_format: Callable[[datetime], str] = default_prefix_format,
    ) -> None:
        super().__init__(step_format)
        self.verbosity, self.step_format = verbosity, step_format
        self.metric_format, self.prefix_format = metric_format, prefix_format

    def metadata(
        self, timestamp: datetime, elapsedtime: float, metric: str, metadata: Data
    ) -> None:
        self._metadata[metric] = {**self._metadata.get(metric, {}), **metadata}

    def log(self, timestamp: datetime, elapsedtime: float, step: Step, data: Data) -> None:
        items = (self.metric_format(k, self._metadata.get(k, {}), v) for k, v in data.items())
        start = f"{self.prefix_format(timestamp)}{self.step_format(step)}"
        writer.print_line(f"{start} {' '.join(items)}")


class Logger(writer.Logger):
    """Stands in for `dllogger.Logger`, which passes each logged record to all of `backends`.

    It masks secrets in a record whose step is "PARAMETER", and flushes the backends at exit.
    """

    def __init__(self, backends: Sequence[writer.Backend]) -> None:
        super().__init__(backends)
        atexit.register(self.flush)

    def log(self, step: Step, data: Data, verbosity: int = Verbosity.VERBOSE) -> None:
        # NVIDIA's scripts record their flags under this step.
        super().log(step, masking.masked(data) if step == "PARAMETER" else data, verbosity)


class _NotInitialized:
    def __getattr__(self, name: str) -> NoReturn:
        raise DLLoggerNotInitialized("Call dllogger.init first.")


GLOBAL_LOGGER: Any = _NotInitialized()


def init(backends: Sequence[writer.Backend]) -> None:
    global GLOBAL_LOGGER
    if isinstance(GLOBAL_LOGGER, Logger):
        raise DLLoggerAlreadyInitialized("dllogger.init was called twice. Call it only once.")
    GLOBAL_LOGGER = Logger(backends)


def log(step: Step, data: Data, verbosity: int = Verbosity.DEFAULT) -> None:
    GLOBAL_LOGGER.log(step, data, verbosity)


def metadata(metric: str, metadata: Data) -> None:
    GLOBAL_LOGGER.metadata(metric, metadata)


def flush() -> None:
    GLOBAL_LOGGER.flush()
