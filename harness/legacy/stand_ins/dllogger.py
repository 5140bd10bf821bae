"""NVIDIA's `dllogger`, over our writer."""

import atexit
from collections.abc import Callable, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from harness.reporting import dllogger as writer
from harness.reporting.dllogger import Data, Step

__all__ = [
    "Backend",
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
    OFF = -1
    DEFAULT = writer.DEFAULT
    VERBOSE = writer.VERBOSE


class DLLoggerNotInitialized(Exception):
    pass


class DLLoggerAlreadyInitialized(Exception):
    pass


class Backend:
    """The base of a script's own backends."""

    def __init__(self, verbosity: int) -> None:
        self._verbosity = verbosity

    @property
    def verbosity(self) -> int:
        return self._verbosity

    def flush(self) -> None:
        pass


class JSONStreamBackend(writer.JsonBackend):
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

    def log(self, timestamp: datetime, elapsedtime: float, step: Step, data: Data) -> None:
        items = (self.metric_format(k, self._metadata.get(k, {}), v) for k, v in data.items())
        start = f"{self.prefix_format(timestamp)}{self.step_format(step)}"
        writer.print_line(f"{start} {' '.join(items)}")


class Logger(writer.Logger):
    def __init__(self, backends: Sequence[writer.Backend]) -> None:
        super().__init__(backends)
        self.backends = backends
        atexit.register(self.flush)

    def log(self, step: Step, data: Data, verbosity: int = Verbosity.VERBOSE) -> None:
        super().log(step, data, verbosity)


_logger: Logger | None = None


def init(backends: Sequence[writer.Backend]) -> None:
    global _logger
    if _logger:
        raise DLLoggerAlreadyInitialized("dllogger.init was called before.")
    _logger = Logger(backends)


def _initialized() -> Logger:
    if _logger is None:
        raise DLLoggerNotInitialized("Call dllogger.init first.")
    return _logger


def log(step: Step, data: Data, verbosity: int = Verbosity.DEFAULT) -> None:
    _initialized().log(step, data, verbosity)


def metadata(metric: str, metadata: Data) -> None:
    _initialized().metadata(metric, metadata)


def flush() -> None:
    _initialized().flush()
