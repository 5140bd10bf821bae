"""`RunPlan`: a checked command line, with the model's job and its opened inputs."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from harness.data.corruption import CorruptRecordLimit
from harness.data.input import Input
from harness.data.sources import open_source
from harness.data.streams import Source
from harness.host.launchers import Launch
from harness.platforms.base import Platform
from harness.spec import Job, Model
from harness.training.callbacks import Callbacks
from harness.training.options import RunOptions


@dataclass(frozen=True)
class OpenInput:
    """One of a job's data inputs, after it has been opened and checked.

    Attributes:
        source: Reads the data.
        wanted: The model's description of the input: its files, features and batch size.
    """

    source: Source
    wanted: Input

    @property
    def batch_size(self) -> int:
        """The number of examples in one rank's micro-batch."""
        return self.wanted.batch_size


@dataclass(frozen=True)
class RunPlan:
    """What is known about a run before its ranks connect: its job, flags and opened inputs.

    `preflight.check` makes it, without importing TensorFlow.
    """

    model: Model
    job: Job
    options: RunOptions
    # Every flag's value, for the manifest and the log.
    flags: dict[str, Any]
    launch: Launch
    platform: Platform
    corrupt_records: CorruptRecordLimit
    callbacks: Callbacks
    train: OpenInput | None = None
    validation: OpenInput | None = None
    eval: OpenInput | None = None
    predict: OpenInput | None = None

    @property
    def owns_output_dir(self) -> bool:
        """Whether this job locks --output_dir, and writes checkpoints and the manifest there.

        It is false for a benchmark, for an evaluation of a read-only run, and for a job that
        watches another job's checkpoints.
        """
        return self.options.logs.keeps_results and not self.job.evaluation.watch

    def with_job(self, job: Job) -> "RunPlan":
        """Returns a copy of this plan for `job`, with that job's inputs opened.

        It checks each input by reading a sample, and reuses those that this plan has already
        opened.
        """

        def opened(wanted: Input | None) -> OpenInput | None:
            if wanted is None:
                return None
            for known in filter(None, (self.train, self.validation, self.eval, self.predict)):
                if known.wanted.data is wanted.data and known.wanted.schema == wanted.schema:
                    return OpenInput(known.source, wanted)
            return OpenInput(open_source(wanted, self.corrupt_records), wanted)

        train, final = opened(job.train), opened(job.eval)
        validation, predict = opened(job.evaluation.validation), opened(job.evaluation.predict)
        return dataclasses.replace(
            self, job=job, train=train, validation=validation or final, eval=final, predict=predict
        )
