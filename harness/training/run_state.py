"""`RunState`: a run's job and flags, with the checkpoint and step at which it starts or resumes."""

import logging
import platform
from dataclasses import dataclass
from typing import Any

from harness import masking
from harness.checkpoints.info import CheckpointInfo
from harness.checkpoints.manifest import Manifest
from harness.compat import tf
from harness.training import compute_options, shard_sets
from harness.training.resume import CheckpointFinder, ResumeState
from harness.training.run_plan import RunPlan
from harness.training.workers import Worker
from harness.version import __version__

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunState:
    """What training, evaluation and export need to know of a run, once its checkpoint is found.

    Attributes:
        plan: The job, the flags and the opened inputs.
        finder: Holds and loads the checkpoint that the run starts from.
        start: The step, seed and data position to start from.
        manifest: The description of the run that is stored with its checkpoints.
    """

    plan: RunPlan
    finder: CheckpointFinder
    start: ResumeState
    manifest: Manifest

    @property
    def job_end_step(self) -> int:
        """The global step at which training is complete."""
        return self.plan.options.num_train_steps - self.start.offset

    @property
    def stop_step(self) -> int:
        """The global step at which this process stops training.

        That is `job_end_step`, or an earlier step if --run_steps limits the steps of one launch.
        """
        cap = self.plan.options.run_steps
        return self.job_end_step if cap is None else min(self.job_end_step, self.start.step + cap)

    @property
    def log_parameters(self) -> dict[str, Any]:
        """The flags, settings and versions that are logged in DLLogger's PARAMETER record."""
        manifest = self.manifest
        run = {"attempt": manifest.attempt, "start_step": self.start.step, "seed": manifest.seed}
        return {**manifest.flags, **manifest.settings, **manifest.versions, **run}


def find_start(plan: RunPlan, worker: Worker, finder: CheckpointFinder) -> RunState:
    """Finds and verifies the checkpoint to start from, and returns the `RunState` with its step.

    Every rank must call it. The checkpoint's tensors are loaded later, once the graph is built.

    Args:
        plan: The run's job, flags and inputs.
        worker: This rank.
        finder: Looks for the checkpoint, on the chief only.
    """
    cluster, complete = worker.cluster, plan.job.with_checkpoint
    # The ranks exchange JSON, so a dataclass travels as its fields.
    found = cluster.from_chief(lambda: (info := finder.find()) and vars(info))
    if complete:
        plan = cluster.together(lambda: plan.with_job(complete(found and CheckpointInfo(**found))))
    settings = _settings(plan, worker)
    start = ResumeState(**cluster.from_chief(lambda: vars(finder.resume_state(plan.job))))
    settings |= shard_sets.require_whole(plan, cluster, finder.earlier, start.positions)
    manifest = Manifest(
        model=plan.model.name,
        config=dict(plan.job.config),
        serving=dict(plan.job.serving),
        seed=start.seed,
        attempt=start.attempt,
        settings={**settings, "step_offset": start.offset} if start.offset else settings,
        flags=plan.flags,
        versions={
            "harness": __version__,
            "tensorflow": tf.__version__,
            "python": platform.python_version(),
        },
    )
    return RunState(plan, finder, start, manifest.masked())


def _settings(plan: RunPlan, worker: Worker) -> dict[str, Any]:
    settings = {"ranks": worker.cluster.size, **plan.job.logged_settings}
    if plan.train and plan.train.batch_size:
        micro_batches = plan.options.gradients.num_accumulation_steps * worker.cluster.size
        settings["global_batch"] = plan.train.batch_size * micro_batches
    shown = masking.masked(settings)
    log.info("%s.", ", ".join(f"{key.replace('_', ' ')} {v}" for key, v in shown.items()))
    log.info("%s", compute_options.explain(worker.compute_options, plan.options.speed))
    return {**settings, **vars(worker.compute_options)}
