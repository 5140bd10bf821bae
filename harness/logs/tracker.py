"""The base class of the DLLogger backends for MLflow and Weights & Biases."""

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
    """Raises an `InputError` if an experiment tracker's Python `package` is not installed.

    `package` is "wandb" or "mlflow". `flag` is the flag that needs it, for the message.
    """
    spec = importlib.util.find_spec(package)
    # A client's own folder of runs may look like a package that has no files.
    if spec is None or spec.origin is None:
        raise InputError(
            f"{flag} needs the package {package}, which is not installed. Run "
            f"\"pip install 'harness[{package}]'\"."
        )


class TrackerBackend:
    """The base class of DLLogger backends for an experiment tracker, such as MLflow or W&B.

    A resumed job continues the same run in the tracker. If the tracker fails after it has started,
    the backend warns and sends no more, and the job continues.

    Args:
        options: Gives the job's output directory, which names the tracker's run.
        parameters: The job's flags and settings. Its seed and that directory identify the run.
    """

    verbosity = dllogger.DEFAULT
    title = ""

    def __init__(self, options: LogOptions, parameters: Data) -> None:
        directory = options.output_dir.resolve()
        digest = hashlib.sha256(ascii([directory, parameters["seed"]]).encode()).hexdigest()
        # The run's id is the same at every launch of a job. A benchmark is a new run each time.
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
        """Ends the tracker's run. `error` is the exception that ended the job early, if any."""
        if not self._has_failed:
            with self._surviving():
                self._finish(error)

    def _send(self, step: int | None, data: Data) -> None:
        """Sends a log record's values, `data`, to the experiment tracker. Subclasses implement it.

        `step` is the training step, or None for the final results.
        """
        raise NotImplementedError

    def _finish(self, error: BaseException | None) -> None:
        raise NotImplementedError

    @contextlib.contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The clients raise many kinds.
            log.warning(
                "%s failed (%s), so it gets no more records. The job continues, and its DLLogger "
                "file still gets them all.",
                self.title,
                first_line(error),
            )
            self._has_failed = True
