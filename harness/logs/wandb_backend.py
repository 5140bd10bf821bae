"""A DLLogger backend that reports to Weights & Biases."""

import contextlib
import hashlib
import importlib.util
import logging
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from harness.errors import InputError, first_line
from harness.logs import dllogger
from harness.logs.dllogger import Data, Step
from harness.logs.options import LogOptions

log = logging.getLogger(__name__)

_AXIS = "global_step"


def require_installed() -> None:
    spec = importlib.util.find_spec("wandb")
    # The client's own wandb/ folder of runs looks like a package that has no files.
    if spec is None or spec.origin is None:
        raise InputError("--wandb_project needs the client. Run \"pip install 'harness[wandb]'\".")


class WandbBackend:
    """Sends DLLogger records to a Weights & Biases run.

    A job that is resumed continues its run there. Once started, no fault of it ends the job.
    """

    verbosity = dllogger.DEFAULT

    def __init__(self, options: LogOptions, parameters: Data) -> None:
        import wandb

        directory = options.output_dir.resolve()
        identity = hashlib.sha256(ascii([directory, parameters["seed"]]).encode()).hexdigest()
        try:
            self._run: Any = wandb.init(
                project=options.wandb_project,
                id=identity[:16] if options.keeps_results else None,
                name=directory.name,
                resume="allow",
                dir=directory,
                config=dict(parameters),
                settings=wandb.Settings(console="off", silent=True),
            )
            # Its own step may only rise, and a resumed job repeats those after the checkpoint.
            self._run.define_metric("*", step_metric=_AXIS)
        except Exception as error:  # The client raises many kinds.
            raise InputError(
                f"--wandb_project: the run cannot start: {first_line(error)}. Run 'wandb login', "
                "or set WANDB_MODE=offline."
            ) from None

    def metadata(
        self, timestamp: datetime, elapsedtime: float, metric: str, metadata: Data
    ) -> None:
        pass

    def log(self, timestamp: datetime, elapsedtime: float, step: Step, data: Data) -> None:
        place = step[-1] if isinstance(step, tuple) and len(step) > 1 else step
        with self._surviving():
            if self._run and isinstance(place, int):
                self._run.log({**data, _AXIS: place})
            elif self._run and not isinstance(step, str):
                self._run.summary.update(dict(data))

    def flush(self) -> None:
        pass

    def close(self) -> None:
        with self._surviving():
            if self._run:
                self._run.finish()

    @contextlib.contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            log.warning("Weights & Biases failed (%s), so it gets no more records.", error)
            self._run = None
