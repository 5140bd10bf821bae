"""What the DLLogger backends of experiment trackers share."""

import contextlib
import hashlib
import importlib.util
import logging
from collections.abc import Iterator
from datetime import datetime

from harness.errors import InputError, first_line
from harness.logs import dllogger
from harness.logs.dllogger import Data, Step
from harness.logs.options import LogOptions
from harness.storage import url_map

log = logging.getLogger(__name__)


def require_installed(package: str, flag: str) -> None:
    """Each tracker's extra has the name of its package."""
    spec = importlib.util.find_spec(package)
    # A client's own folder of runs may look like a package that has no files.
    if spec is None or spec.origin is None:
        raise InputError(f"{flag} needs the client. Run \"pip install 'harness[{package}]'\".")


class TrackerBackend:
    """Sends DLLogger records to one run of a tracker.

    A job that is resumed continues its run there. Once started, no fault of it ends the job.
    """

    verbosity = dllogger.DEFAULT
    title = ""

    def __init__(self, options: LogOptions, parameters: Data) -> None:
        directory = options.output_dir.resolve()
        digest = hashlib.sha256(ascii([directory, parameters["seed"]]).encode()).hexdigest()
        # It is the same at every start of a job. A benchmark is a new run each time.
        self._identity = digest[:16] if options.keeps_results else None
        self._name = url_map.with_urls(str(directory)).rpartition("/")[2]
        self._has_failed = False

    def metadata(
        self, timestamp: datetime, elapsedtime: float, metric: str, metadata: Data
    ) -> None:
        pass

    def log(self, timestamp: datetime, elapsedtime: float, step: Step, data: Data) -> None:
        place = step[-1] if isinstance(step, tuple) and len(step) > 1 else step
        if not (self._has_failed or isinstance(step, str)):
            with self._surviving():
                self._send(place if isinstance(place, int) else None, data)

    def flush(self) -> None:
        pass

    def close(self, error: BaseException | None) -> None:
        """`error` is what ended the job early, if anything did."""
        if not self._has_failed:
            with self._surviving():
                self._finish(error)

    def _send(self, step: int | None, data: Data) -> None:
        """A record without a step holds closing figures."""
        raise NotImplementedError

    def _finish(self, error: BaseException | None) -> None:
        raise NotImplementedError

    @contextlib.contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The clients raise many kinds.
            log.warning(
                "%s failed (%s), so it gets no more records.", self.title, first_line(error)
            )
            self._has_failed = True
