"""Checks a run's flags, installation and data, without itself importing TensorFlow."""

import logging

from harness import platforms
from harness.cli import flagset
from harness.cli.flagset import Flags
from harness.cluster.rendezvous import meeting
from harness.data import channels
from harness.data.corruption import CorruptRecordLimit
from harness.errors import InputError
from harness.host import launchers, process
from harness.logs import tracker
from harness.spec import Job, Model
from harness.storage import files, url_map
from harness.training import options as run_options
from harness.training.callbacks import Callbacks
from harness.training.run_plan import RunPlan

log = logging.getLogger(__name__)


def check(model: Model, flags: Flags, callbacks: Callbacks) -> RunPlan:
    """Validates the flags, the installation and a sample of the data, and returns the `RunPlan`.

    That holds the `Job` from `model.plan`, the checked flags, the opened inputs, and the user's
    gradient `callbacks`. This function does not import TensorFlow itself, so that mistakes raise
    `InputError` quickly.
    """
    launch, platform = launchers.detect(), platforms.current()
    launchers.require_whole_job(launch)
    if launch.size > 1:
        meeting.find(launch)  # This fails if the launcher's environment variables are incomplete.
    limit = CorruptRecordLimit(flags.max_corrupt_records)
    channels.configure(platform, flags.pipe_timeout_secs, limit)
    job = model.plan(flags, launch.size)
    process.prepare()
    options = run_options.read(flags)
    _require_libraries(options, launch)
    if run_options.is_read_only(flags) and not options.benchmark:
        log.warning("%s is read-only, so the results are only printed.", options.output_dir)
    else:
        _require_directories(job, options)
    if not job.graph.wants_rewrites:  # A user's model may have a new shape in every batch.
        process.compile_before_running()
    values, callbacks = flagset.resolved(flags), callbacks.after_those_of(flags)
    return RunPlan(model, job, options, values, launch, platform, limit, callbacks).with_job(job)


def _require_libraries(options: run_options.RunOptions, launch: launchers.Launch) -> None:
    if options.ranks.use_adasum and options.ranks.uses_smdistributed:
        raise InputError(
            "--use_adasum needs Horovod, but --herring selects smdistributed, which has no "
            "Adasum. Remove one of the two flags."
        )
    if launch.size > 1 and not (options.ranks.uses_smdistributed or launchers.has_horovod()):
        raise InputError(
            f"{launch.launcher} started {launch.size} ranks, but Horovod is not installed, so "
            "they cannot train as one job. Run 'python -m harness.install_horovod', or start "
            "one process."
        )
    if options.logs.wandb_project:
        tracker.require_installed("wandb", "--wandb_project")
    if options.logs.mlflow_experiment:
        tracker.require_installed("mlflow", "--mlflow_experiment")


def _require_directories(job: Job, options: run_options.RunOptions) -> None:
    if watch := job.evaluation.watch:
        if watch.interval_secs is not None and url_map.stands_for_url(watch.place):
            raise InputError(
                f"{watch.flag}: a URL cannot be watched for new checkpoints. Evaluate only its "
                "newest checkpoint, or mount it and pass the local path."
            )
        files.require_local_directory(options.output_dir, options.output_flag)
    if job.export:
        files.require_local_directory(job.export.directory, job.export.flag)
