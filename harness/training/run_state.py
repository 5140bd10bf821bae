"""`RunState`: a run once the ranks have agreed on where it starts."""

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
    """The plan, the checkpoint that it starts from, and the manifest that describes this start."""

    plan: RunPlan
    finder: CheckpointFinder
    start: ResumeState
    manifest: Manifest

    @property
    def job_end_step(self) -> int:
        """Where the whole job ends."""
        return self.plan.options.num_train_steps - self.start.offset

    @property
    def stop_step(self) -> int:
        """Where this start ends."""
        cap = self.plan.options.run_steps
        return self.job_end_step if cap is None else min(self.job_end_step, self.start.step + cap)

    @property
    def log_parameters(self) -> dict[str, Any]:
        """DLLogger's PARAMETER record."""
        manifest = self.manifest
        run = {"attempt": manifest.attempt, "start_step": self.start.step, "seed": manifest.seed}
        return {**manifest.flags, **manifest.settings, **manifest.versions, **run}


def find_start(plan: RunPlan, worker: Worker, finder: CheckpointFinder) -> RunState:
    """Finds and verifies the checkpoint. Its tensors are loaded once there is a graph for them."""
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
