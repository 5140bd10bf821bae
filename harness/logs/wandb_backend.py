"""A DLLogger backend that reports to Weights & Biases."""

import sys
from typing import Any

from harness.errors import InputError, first_line
from harness.logs.dllogger import Data
from harness.logs.options import LogOptions
from harness.logs.tracker import TrackerBackend

_AXIS = "global_step"


class WandbBackend(TrackerBackend):
    """Sends DLLogger records to a Weights & Biases run.

    Creating it starts that run, or reopens it for a resumed job.

    Args:
        options: Gives the project's name, and the output directory, which identifies the job.
        parameters: The job's flags and settings, which become the run's config.
    """

    title = "Weights & Biases"

    def __init__(self, options: LogOptions, parameters: Data) -> None:
        super().__init__(options, parameters)
        # The client would record the command line, with any secrets. The config has masked flags.
        arguments, sys.argv = sys.argv, sys.argv[:1]
        try:
            import wandb

            self._run: Any = wandb.init(
                project=options.wandb_project,
                id=self._identity,
                name=self._name,
                resume="allow",
                dir=options.output_dir.resolve(),
                config=dict(parameters),
                settings=wandb.Settings(console="off", silent=True),
            )
            # W&B's own step may only rise, but a resumed job repeats steps after its checkpoint.
            self._run.define_metric("*", step_metric=_AXIS)
        except Exception as error:  # The client raises many kinds.
            raise InputError(
                f"--wandb_project: Weights & Biases cannot start a run: {first_line(error)}. Run "
                "'wandb login', or set WANDB_MODE=offline."
            ) from None
        finally:
            sys.argv = arguments

    def _send(self, step: int | None, data: Data) -> None:
        if step is None:
            self._run.summary.update(dict(data))
        else:
            self._run.log({**data, _AXIS: step})

    def _finish(self, error: BaseException | None) -> None:
        self._run.finish()
