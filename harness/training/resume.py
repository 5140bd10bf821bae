"""Finds the checkpoint that a run starts from. The chief looks, and tells the other ranks."""

import dataclasses
import logging
import re
import secrets
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from harness import masking
from harness.checkpoints import hub_cache, loading, restoring
from harness.checkpoints.directory import CheckpointDir
from harness.checkpoints.info import CheckpointInfo
from harness.checkpoints.loading import Checkpoint
from harness.checkpoints.manifest import Manifest
from harness.cli.flagset import MAX_INTEGER
from harness.compat import tf
from harness.errors import InputError
from harness.spec import Job, Watch
from harness.storage.run_files import BEST_NAME, step_of
from harness.training.run_plan import RunPlan

log = logging.getLogger(__name__)

# The flags and settings that decide how large an update is. Changing one may correct a divergence.
_SHAPES_UPDATES = re.compile(
    r"(^|_)(lr|learning_rate|optimizer|momentum|decay|poly_power|clip|loss_scale|amp|fp16|adasum"
    r"|num_warmup_steps|warmup_proportion|global_batch)(_|$)"
)


@dataclass(frozen=True)
class ResumeState:
    """Where a new or resumed run starts. The chief works it out, and sends it to every rank.

    Attributes:
        step: The global step to start from.
        offset: Added to the step to give the position in the learning-rate schedule. It is 0 unless
            the number of steps in an epoch has changed. See `Job.epoch_steps`.
        seed: The run's random seed.
        attempt: How often the run has been started, including this time.
        positions: The saved position in the training data, by the data's fingerprint.
        health: The fields of the checkpoint's `Health`, by which divergence is detected, or None.
        best: The best value of the --keep_best metric so far, or None.
        evaluated: The step, data and settings of the last final evaluation, so that it is not
            repeated.
    """

    step: int
    offset: int
    seed: int
    attempt: int
    positions: dict[str, list[Any]]
    health: dict[str, Any] | None
    best: float | None
    evaluated: dict[str, Any]


class CheckpointFinder:
    """Picks, verifies and loads the checkpoint that a run resumes, warm-starts or evaluates from.

    The chief calls `find` and then `resume_state`, so `checkpoint` stays None on the other ranks.
    Every rank calls `scaffold` once the model is built.

    Args:
        plan: The run's job and flags.
        watched: Another job's checkpoint, to be used in place of those in the output directory.
    """

    def __init__(self, plan: RunPlan, watched: Watch | None = None) -> None:
        options = self._options = plan.options
        self._plan, self._watched = plan, watched
        self._flag = watched.flag if watched else options.output_flag
        self.directory = CheckpointDir(options.output_dir, options.checkpoints.keep_checkpoint_max)
        self.checkpoint: Checkpoint | None = None
        self.resuming = False
        self.earlier: Manifest | None = None
        self._damaged: list[int] = []
        self._diverged: list[int] = []
        self._replaceable: Collection[str] = ()
        self._otherwise: Callable[[], None] | None = None
        self._ignores_directory = options.benchmark and options.do_train

    def find(self) -> CheckpointInfo | None:
        """Picks and verifies the checkpoint to start from, and returns its description, or None.

        That is another job's checkpoint if one is being watched, or else the newest intact one in
        --output_dir, or else --init_checkpoint. It sets `checkpoint` and `resuming`, and loads no
        variables.
        """
        options = self._options
        if self._plan.owns_output_dir:
            self.directory.recover()
        if self._watched:
            self.checkpoint = loading.locate(self._watched.place, self._flag)
        elif not self._ignores_directory:
            self.checkpoint, self._damaged = loading.newest_intact(
                self.directory,
                options.output_flag,
                options.checkpoints.synced_output_dir and options.do_train,
            )
            self._pass_over_diverged()
        self.resuming = self.checkpoint is not None
        if options.init_checkpoint and not self.resuming:
            name = hub_cache.resolve(options.init_checkpoint, options.init_flag)
            self.checkpoint = loading.locate(name, options.init_flag)
        elif not (self.resuming or self._ignores_directory):
            self.checkpoint = self._otherwise_named()
        if self.checkpoint is None:
            return None
        step = self.checkpoint.step if self.resuming else None
        return dataclasses.replace(self.checkpoint.describe(), resumed_step=step)

    def resume_state(self, job: Job) -> ResumeState:
        """Returns the step, seed and data position to start from.

        Call it after `find`. It checks that the checkpoint fits the job, and moves damaged and
        diverged checkpoints aside.
        """
        options = self._options
        checkpoint = self.checkpoint if self.resuming else None
        latest = None if self._ignores_directory else loading.read_manifest(options.output_dir)
        # Without training, an output layer of another shape is an error, and is not initialized
        # anew.
        self._replaceable = job.warm_start.replaceable if options.do_train else ()
        self._init_name = job.warm_start.init_name
        self._otherwise = None if self.checkpoint else job.warm_start.otherwise
        if checkpoint:
            self._resume(checkpoint, self._plan.model.name, job.config)
        else:
            self._begin(latest, job.config)
        for step in self._damaged if options.do_train else ():
            log.warning(
                "moved the damaged checkpoint of step %d to %s.",
                step,
                self.directory.set_aside(step),
            )
        for step in self._diverged:
            folder = self.directory.set_aside(step, "diverged")
            log.info(
                "Moved the checkpoint of step %d, at which training had diverged, to %s.",
                step,
                folder,
            )

        known, step = self.earlier or latest, (checkpoint.step or 0) if checkpoint else 0
        state = checkpoint.state if checkpoint else None
        default_seed = known.seed if known else secrets.randbelow(MAX_INTEGER)
        if job.seed is not None and not self.earlier:
            default_seed = job.seed
        return ResumeState(
            step=step,
            offset=self._offset(step, job.epoch_steps),
            seed=default_seed if options.seed is None else options.seed,
            attempt=1 + max((m.attempt for m in (self.earlier, latest) if m), default=0),
            positions=state.positions if state else {},
            health=vars(state.health) if state and state.health else None,
            best=self._best_so_far(),
            evaluated=latest.evaluated if latest else {},
        )

    def follow_training(self) -> None:
        """Points `checkpoint` at the newest intact one in --output_dir, if there is any.

        The chief calls it after training, so that evaluation and export use the trained weights.
        """
        if checkpoint := loading.newest_intact(self.directory, self._options.output_flag)[0]:
            self.checkpoint, self.resuming = checkpoint, True

    def scaffold(self, own: tf.train.Scaffold, is_strict: bool = False) -> tf.train.Scaffold:
        """Returns a Scaffold that loads the default graph's variables from the chosen checkpoint.

        Args:
            own: The Scaffold of the model's `EstimatorSpec`.
            is_strict: Whether the checkpoint must hold every variable, as in `Estimator.evaluate`.
        """
        loaded: restoring.Loaded = []
        is_initial = self._options.init_checkpoint and not self.resuming
        flag = self._options.init_flag if is_initial else self._flag
        if self.checkpoint and is_strict and (self.resuming or not self._options.do_train):
            loaded = restoring.for_evaluation(self.checkpoint, flag)
        elif self.checkpoint and self.resuming:
            loaded = restoring.for_resume(self.checkpoint, flag)
        elif self.checkpoint:
            loaded = restoring.for_warm_start(
                self.checkpoint, flag, self._replaceable, self._init_name
            )
            if not (self._options.do_train or self._options.benchmark):
                restoring.require_all_loaded(self.checkpoint, flag, loaded)
        elif self._otherwise:
            self._otherwise()
        if self._options.logs.verbose_logging:
            names = {variable.op.name for variable, _ in loaded}
            for variable in tf.trainable_variables():
                suffix = ", *INIT_FROM_CKPT*" if variable.op.name in names else ""
                log.info("  name = %s, shape = %s%s", variable.name, variable.shape, suffix)
        return restoring.scaffold(self.checkpoint, loaded, own, self.resuming)

    def _pass_over_diverged(self) -> None:
        """Points `checkpoint` at the last one before the loss diverged, if a flag has changed.

        It does so only in training, if the newest checkpoint is marked as diverged, and if a flag
        that affects updates, such as the learning rate, has changed. Otherwise it keeps the
        diverged checkpoint and warns, since a loss spike may pass.
        """
        newest = self.checkpoint
        if not (newest and newest.state and newest.state.diverged):
            return
        manifest, plan = newest.state.manifest, self._plan
        now = {**plan.flags, **plan.job.logged_settings}
        decisive = {key: value for key, value in now.items() if _SHAPES_UPDATES.search(key)}
        changed = describe_changes({**manifest.flags, **manifest.settings}, decisive)
        if not (changed and self._options.do_train):
            loading.warn_if_diverged(newest)
            return
        while (found := self.checkpoint) and found.state and found.state.diverged:
            self._diverged.append(found.step or 0)
            self.checkpoint, damaged = loading.newest_intact(
                self.directory, self._flag, before=found.step
            )
            self._damaged += damaged
        place = self.checkpoint.prefix if self.checkpoint else "the start"
        log.warning(
            "the run had diverged by step %d, and flags have changed (%s), so it goes back to %s.",
            *(newest.step, changed, place),
        )

    def _otherwise_named(self) -> Checkpoint | None:
        """Returns a checkpoint in --output_dir that is not named `model.ckpt-STEP`, or None.

        It is the fallback if there is no usual one. Such a checkpoint can be evaluated but not
        resumed, so with --do_train finding one raises `InputError`.
        """
        options, directory = self._options, self.directory.path
        index = min((x for x in directory.glob("*.index") if step_of(x.name) is None), default=None)
        if index is None or not (directory / "checkpoint").exists():
            return None
        if options.do_train:
            raise InputError(
                f"{options.output_flag}: {index.with_suffix('')} is not named model.ckpt-STEP, so "
                f"it cannot be resumed. Rename its files, or pass it as {options.init_flag}."
            )
        return loading.locate(str(directory), options.output_flag)

    def _resume(self, checkpoint: Checkpoint, model: str, config: Mapping[str, Any]) -> None:
        self.earlier = checkpoint.manifest()
        flag, init_flag = self._flag, self._options.init_flag
        remedy = f"or pass the checkpoint as {init_flag} with a new {flag}."
        if checkpoint.step is None and not self._watched:
            raise InputError(
                f"{flag}: the checkpoint {checkpoint.prefix} has no step number, so it cannot be "
                f"resumed. Remove its files, {remedy}"
            )
        if self.earlier:
            before = {"model": self.earlier.model, **self.earlier.config}
            if changed := describe_changes(before, {"model": model, **config}):
                raise InputError(
                    f"{flag}: the model config has changed since {checkpoint.prefix} was "
                    f"saved: {changed}. Restore the config, {remedy}"
                )
        verb = "Resuming from" if self._options.do_train else "Evaluating"
        log.info("%s %s (step %d).", verb, checkpoint.prefix, checkpoint.step or 0)
        if name := self._options.init_checkpoint:
            log.warning(
                "%s's checkpoint (step %d) overrides %s=%s (%s).",
                flag,
                checkpoint.step,
                init_flag,
                name,
                loading.describe_step(name),
            )

    def _begin(self, latest: Manifest | None, config: Mapping[str, Any]) -> None:
        options = self._options
        was_used = latest or (options.output_dir / "checkpoint").exists()
        is_found_there = self.checkpoint and not options.init_checkpoint
        if was_used and not (options.benchmark or is_found_there or self._diverged):
            log.warning(
                "%s holds an earlier run but no checkpoint, so the new run starts at step 0.",
                options.output_dir,
            )
        if self.checkpoint:
            source = self.checkpoint.manifest()
            if source and (changed := describe_changes(source.config, config)):
                log.warning(
                    "the model config differs from the one that the checkpoint of %s was trained "
                    "with: %s.",
                    options.init_flag,
                    changed,
                )
        elif options.do_train:
            if not self._otherwise:
                log.info("Training from random weights.")
        elif options.benchmark:
            log.warning(
                "there is no checkpoint, so the benchmark evaluates random weights. Its speed is "
                "valid, but its metrics mean nothing."
            )
        else:
            raise InputError(
                f"{options.output_dir} holds no checkpoint, so evaluation would score random "
                f"weights. Train first, add {options.init_flag}, or correct {options.output_flag}."
            )

    def _offset(self, step: int, epoch_steps: int | None) -> int:
        settings = self.earlier.settings if self.earlier else {}
        before = settings.get("steps_per_epoch")
        if not (epoch_steps and before):
            return 0
        place: int = step + settings.get("step_offset", 0)
        if before != epoch_steps:
            log.warning(
                "an epoch now has %d steps, and had %d when the checkpoint was saved. The run "
                "continues at epoch %.2f.",
                epoch_steps,
                before,
                place / before,
            )
        return int(place * epoch_steps // before) - step

    def _best_so_far(self) -> float | None:
        name = self._options.checkpoints.keep_best
        if not name:
            return None
        try:
            best, _ = loading.newest_intact(
                CheckpointDir(self.directory.path / BEST_NAME), "--keep_best"
            )
        except InputError:
            log.warning("the best checkpoint is damaged; the next evaluation will replace it.")
            return None
        return best.state.best.get(name) if best and best.state else None


def describe_changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> str:
    """Returns "key old -> new" for each value that differs, with secrets masked, or "" if none.

    Keys that only one of the mappings has are ignored, since new releases add keys.
    """
    before, after = masking.masked(before), masking.masked(after)
    changed = [key for key in after if key in before and before[key] != after[key]]
    return ", ".join(f"{key} {before[key]} -> {after[key]}" for key in changed)
