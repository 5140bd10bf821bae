"""Where a job starts from. The chief looks at the disk, and tells the other ranks."""

import dataclasses
import logging
import secrets
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from harness.bundle import Found, Job, Watch
from harness.checkpoints import hub_cache, loading, restoring
from harness.checkpoints.loading import Checkpoint
from harness.checkpoints.manifest import Manifest
from harness.checkpoints.store import BEST_NAME, Store, step_of
from harness.cli.flagset import MAX_INTEGER
from harness.cli.run_flags import RunOptions
from harness.compat import tf
from harness.errors import InputError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Start:
    """What every rank needs to know."""

    step: int
    # Added to the step, it gives the place in the schedule. See `Job.epoch_steps`.
    offset: int
    seed: int
    attempt: int
    positions: dict[str, list[int]]
    best: float | None
    evaluated: dict[str, Any]


class Origin:
    """The chief's view: the checkpoint to load, if any. On other ranks it stays empty."""

    def __init__(self, options: RunOptions, watched: Watch | None = None) -> None:
        """The checkpoint of `watched` stands in for that of the output directory."""
        self._options, self._watched = options, watched
        self._flag = watched.flag if watched else options.output_flag
        self.store = Store(options.output_dir, options.keep_checkpoint_max)
        self.checkpoint: Checkpoint | None = None
        self.resuming = False
        self.earlier: Manifest | None = None
        self._damaged: list[int] = []
        self._replaceable: Collection[str] = ()
        self._ignores_directory = options.benchmark and options.do_train

    def find(self) -> Found | None:
        """Picks the checkpoint to start from, and verifies it."""
        options = self._options
        if not (options.benchmark or self._watched):
            self.store.recover()
        if self._watched:
            self.checkpoint = loading.locate(self._watched.place, self._flag)
        elif not self._ignores_directory:
            self.checkpoint, self._damaged = loading.newest_intact(
                self.store, options.output_flag, options.synced_output_dir and options.do_train
            )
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

    def survey(self, model: str, job: Job) -> Start:
        options = self._options
        checkpoint = self.checkpoint if self.resuming else None
        latest = None if self._ignores_directory else loading.read_manifest(options.output_dir)
        # Evaluation alone must not score a layer of random weights.
        self._replaceable = job.replaceable if options.do_train else ()
        self._init_name = job.init_name
        if checkpoint:
            self._resume(checkpoint, model, job.config)
        else:
            self._begin(latest, job.config)
        for step in self._damaged if options.do_train else ():
            log.warning("moved the damaged step %d to %s.", step, self.store.set_aside(step))

        known, step = self.earlier or latest, (checkpoint.step or 0) if checkpoint else 0
        drawn = known.seed if known else secrets.randbelow(MAX_INTEGER)
        return Start(
            step=step,
            offset=self._offset(step, job.epoch_steps),
            seed=drawn if options.seed is None else options.seed,
            attempt=1 + max((m.attempt for m in (self.earlier, latest) if m), default=0),
            positions=checkpoint.state.positions if checkpoint and checkpoint.state else {},
            best=self._best_so_far(),
            evaluated=latest.evaluated if latest else {},
        )

    def follow_training(self) -> None:
        """Moves on to the checkpoint that training has just saved."""
        if checkpoint := loading.newest_intact(self.store, self._options.output_flag)[0]:
            self.checkpoint, self.resuming = checkpoint, True

    def scaffold(self, own: tf.train.Scaffold) -> tf.train.Scaffold:
        """Loads the variables of the default graph. `own` is that of the model's spec."""
        loaded: restoring.Loaded = []
        if self.checkpoint and self.resuming:
            loaded = restoring.for_resume(self.checkpoint, self._flag)
        elif self.checkpoint:
            flag = self._options.init_flag
            loaded = restoring.for_warm_start(
                self.checkpoint, flag, self._replaceable, self._init_name
            )
        if self._options.verbose_logging:
            names = {variable.op.name for variable, _ in loaded}
            for variable in tf.trainable_variables():
                suffix = ", *INIT_FROM_CKPT*" if variable.op.name in names else ""
                log.info("  name = %s, shape = %s%s", variable.name, variable.shape, suffix)
        return restoring.scaffold(self.checkpoint, loaded, own, self.resuming)

    def _otherwise_named(self) -> Checkpoint | None:
        """A checkpoint in the output directory that is not `model.ckpt-N`, such as `new.ckpt`."""
        options, directory = self._options, self.store.directory
        index = min((x for x in directory.glob("*.index") if step_of(x.name) is None), default=None)
        if index is None or not (directory / "checkpoint").exists():
            return None
        if options.do_train:
            raise InputError(
                f"{options.output_flag}: {index.with_suffix('')} is not named model.ckpt-STEP, "
                f"so it cannot be resumed. Rename it, or give it as {options.init_flag}."
            )
        return loading.locate(str(directory), options.output_flag)

    def _resume(self, checkpoint: Checkpoint, model: str, config: Mapping[str, Any]) -> None:
        self.earlier = checkpoint.manifest()
        flag, init_flag = self._flag, self._options.init_flag
        remedy = f"or give it as {init_flag} with a new {flag}."
        if checkpoint.step is None and not self._watched:
            raise InputError(f"{flag}: {checkpoint.prefix} has no step. Remove it, {remedy}")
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
        if not options.benchmark and (latest or (options.output_dir / "checkpoint").exists()):
            log.warning(
                "%s holds an earlier run but no checkpoint, so this one starts at step 0.",
                options.output_dir,
            )
        if self.checkpoint:
            source = self.checkpoint.manifest()
            if source and (changed := describe_changes(source.config, config)):
                log.warning("the config differs from that of %s: %s.", options.init_flag, changed)
        elif options.do_train:
            log.info("Training from random weights.")
        elif options.benchmark:
            log.warning("there is no checkpoint: the weights are random, and so are the scores.")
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
            counts = (epoch_steps, before, place / before)
            log.warning("an epoch now has %d steps, not %d. The run is at epoch %.2f.", *counts)
        return int(place * epoch_steps // before) - step

    def _best_so_far(self) -> float | None:
        name = self._options.keep_best
        if not name:
            return None
        try:
            best, _ = loading.newest_intact(Store(self.store.directory / BEST_NAME), "--keep_best")
        except InputError:
            log.warning("the best checkpoint is damaged; the next evaluation will replace it.")
            return None
        return best.state.best.get(name) if best and best.state else None


def describe_changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> str:
    """Keys that only one side has are passed over, since releases add them."""
    changed = [key for key in after if key in before and before[key] != after[key]]
    return ", ".join(f"{key} {before[key]} -> {after[key]}" for key in changed)
