"""Everything that can be checked before TensorFlow is imported, and then the runner."""

import contextlib
import dataclasses
import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from harness import files
from harness.benchmarking import trial
from harness.bundle import Export, Found, Input, Job, Model
from harness.checkpoints import lock
from harness.cli import flagset, run_flags
from harness.cli.flagset import Flags
from harness.cli.run_flags import RunOptions
from harness.cluster import launchers
from harness.cluster.launchers import Launch
from harness.data import channels
from harness.data.damage import DamageBudget
from harness.data.sources import open_source
from harness.data.streams import Source
from harness.errors import InputError
from harness.reporting import wandb_backend
from harness.sagemaker import settings
from harness.sagemaker.container import Container
from harness.storage import aliases
from harness.training import host
from harness.training.callbacks import Callbacks


@dataclass(frozen=True)
class Records:
    source: Source
    wanted: Input

    @property
    def batch_size(self) -> int:
        return self.wanted.batch_size


@dataclass(frozen=True)
class Request:
    """A checked command line."""

    model: Model
    job: Job
    options: RunOptions
    flags: dict[str, Any]
    launch: Launch
    damage: DamageBudget
    callbacks: Callbacks
    train: Records | None = None
    validation: Records | None = None
    eval: Records | None = None
    predict: Records | None = None

    @property
    def exports(self) -> list[Export]:
        """The job's own SavedModel, and the one that SageMaker serves."""
        job, container = self.job, Container.find()
        own = [job.export] if job.export else []
        if container is None or self.options.benchmark or job.watch:
            return own
        if job.export and job.export.directory == container.model_dir:
            return [dataclasses.replace(job.export, version=1)]
        serving = (
            job.export.serving
            if job.export
            else lambda: self.model.serving(job.config, job.serving)
        )
        return [*own, Export("SM_MODEL_DIR", container.model_dir, serving, version=1)]

    def adapted(self, found: Found | None) -> "Request":
        return self.sampled(self.job.adapt(found)) if self.job.adapt else self

    def sampled(self, job: Job) -> "Request":
        """The request for `job`, with a sample of its records checked."""

        def sample(wanted: Input | None) -> Records | None:
            if wanted is None:
                return None
            for known in (self.train, self.validation, self.eval, self.predict):
                if (
                    known
                    and known.wanted.data is wanted.data
                    and known.wanted.schema == wanted.schema
                ):
                    return Records(known.source, wanted)
            return Records(open_source(wanted, self.damage), wanted)

        train, evaluation = sample(job.train), sample(job.eval)
        validation, predict = sample(job.validation) or evaluation, sample(job.predict)
        return dataclasses.replace(
            self, job=job, train=train, validation=validation, eval=evaluation, predict=predict
        )


def run(
    model: Model,
    flags: Flags,
    hooks: Sequence[Any] = (),
    log_backends: Sequence[Any] = (),
    callbacks: Callbacks | None = None,
) -> dict[str, float]:
    """Trains and evaluates as the flags say, and returns the final evaluation's results."""
    host.prepare_process()
    request = _check(model, flags, callbacks or Callbacks())
    options = request.options
    with contextlib.ExitStack() as stack:
        if request.launch.rank == 0 and not (options.benchmark or request.job.watch):
            stack.enter_context(lock.exclusive(options.output_dir, options.output_flag))
        from harness.training import runner

        results = runner.run(request, hooks, log_backends)
    if (container := Container.find()) and request.launch.rank == 0:
        settings.keep_results(container, options.output_dir, options.dllog_path)
    return results


def uses_smdistributed(options: RunOptions) -> bool:
    """Where that library is absent, --herring means --horovod."""
    return options.herring and importlib.util.find_spec("smdistributed") is not None


def _check(model: Model, flags: Flags, callbacks: Callbacks) -> Request:
    launch = launchers.detect()
    launchers.refuse_tf_config_cluster(launch)
    damage = DamageBudget(flags.max_corrupt_records)
    channels.configure(flags.pipe_timeout_secs, damage)
    job = trial.plan(model, flags, launch)
    options = run_flags.read(flags)
    if options.use_adasum and uses_smdistributed(options):
        raise InputError("--use_adasum is Horovod's, and smdistributed has none. Drop it.")
    if launch.size > 1 and not (uses_smdistributed(options) or launchers.has_horovod()):
        raise InputError(
            f"{launch.launcher} started {launch.size} ranks, but Horovod is not installed, so "
            "they cannot train as one job. Run 'python -m harness.install_horovod', or start "
            "one process."
        )
    if options.wandb_project:
        wandb_backend.require_installed()
    watch = job.watch
    if watch and watch.interval_secs is not None and aliases.stands_for_url(watch.place):
        raise InputError(f"{watch.flag}: a URL cannot be watched. Evaluate it once, or mount it.")
    if job.watch:
        files.require_local_directory(options.output_dir, options.output_flag)
    if job.export:
        files.require_local_directory(job.export.directory, job.export.flag)
    resolved = flagset.resolved(flags)
    callbacks = callbacks.after_those_of(flags)
    return Request(model, job, options, resolved, launch, damage, callbacks).sampled(job)
