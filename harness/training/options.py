"""`RunOptions`: the checked values of the flags that every training program shares."""

import importlib.util
import os
from dataclasses import dataclass
from pathlib import Path

from harness.cli.flagset import Flags, fill, require, spelling
from harness.errors import InputError
from harness.logs import dllogger, trace
from harness.logs.options import LogOptions
from harness.storage import remote


@dataclass(frozen=True)
class GradientOptions:
    """The flags that control an update: accumulation, the all-reduce, clipping and loss scaling."""

    num_accumulation_steps: int
    allreduce_post_accumulation: bool
    clip_after_accumulation: bool
    fp16_allreduce: bool
    init_loss_scale: int
    loss_scale_window: int
    static_loss_scale: float


@dataclass(frozen=True)
class SpeedOptions:
    """The flags that ask for a device, a precision, XLA and threads."""

    cpu: bool
    gpu_id: int
    amp: bool
    manual_fp16: bool
    amp_dtype: str | None
    tf32: bool | None
    use_xla: bool
    force_xla: bool
    intra_op_threads: int | None


@dataclass(frozen=True)
class CheckpointOptions:
    """The flags that say when to save, and which checkpoints to keep."""

    save_checkpoints_steps: int
    save_checkpoints_secs: float
    keep_checkpoint_max: int
    keep_best: str | None
    synced_output_dir: bool


@dataclass(frozen=True)
class RankOptions:
    """The flags for multi-process training: the library, Adasum, and the timeout for a stuck rank.

    `herring` asks for SageMaker's smdistributed in place of Horovod.
    """

    herring: bool
    use_adasum: bool
    rank_timeout_secs: int

    @property
    def uses_smdistributed(self) -> bool:
        """Whether smdistributed replaces Horovod: --herring is set, and it is installed."""
        return self.herring and importlib.util.find_spec("smdistributed") is not None


@dataclass(frozen=True)
class DebugOptions:
    """The flags for debugging a run: how often it logs, the graph dump and the profiler."""

    display_loss_steps: int
    dump_graph: bool
    profile_steps: range | None


@dataclass(frozen=True)
class RunOptions:
    """The validated values of the flags that all training programs share.

    `run_flags.py` says what each flag means.
    """

    output_dir: Path
    init_checkpoint: str | None
    do_train: bool
    do_eval: bool
    do_predict: bool
    num_train_steps: int
    run_steps: int | None
    max_eval_steps: int
    eval_every_steps: int
    benchmark: bool
    seed: int | None
    deterministic: bool
    data_order: str | None
    allow_missing_shards: bool

    gradients: GradientOptions
    speed: SpeedOptions
    checkpoints: CheckpointOptions
    ranks: RankOptions
    logs: LogOptions
    debug: DebugOptions

    # The names of --output_dir and --init_checkpoint for messages, since a model may rename them.
    output_flag: str
    init_flag: str

    @property
    def infers(self) -> bool:
        """Whether the job evaluates or predicts, after any training."""
        return self.do_eval or self.do_predict


def is_read_only(flags: Flags) -> bool:
    """Returns whether the job does not train, and its --output_dir exists but is not writable."""
    directory = Path(flags.output_dir).expanduser()
    return not flags.do_train and directory.is_dir() and not os.access(directory, os.W_OK)


def read(flags: Flags) -> RunOptions:
    """Validates the flags that all training programs share, and returns them as `RunOptions`.

    It raises `InputError` for a wrong value or combination.
    """
    require(flags, "output_dir")
    do_predict = "do_predict" in flags and flags.do_predict
    if not (flags.do_train or flags.do_eval or do_predict):
        modes = " or --do_predict" if "do_predict" in flags else " or both"
        raise InputError(f"there is nothing to do. Add --do_train, --do_eval{modes}.")
    if flags.amp and flags.manual_fp16:
        raise InputError(
            "AMP and Manual Mixed Precision Training are both activated. Remove either --amp or "
            "--manual_fp16."
        )
    if flags.amp_dtype and not flags.amp:
        raise InputError("--amp_dtype has no effect without --amp. Add --amp.")
    if flags.keep_best and not flags.eval_every_steps:
        raise InputError(
            "--keep_best needs evaluations during training to compare. Add --eval_every_steps."
        )
    if flags.benchmark and flags.do_train and (flags.do_eval or do_predict):
        raise InputError(
            "--benchmark saves no checkpoint, so it cannot train and then evaluate. Remove "
            "either --do_train, or --do_eval and --do_predict."
        )
    if flags.static_loss_scale <= 0 and flags.static_loss_scale != -1:
        raise InputError("--static_loss_scale must be positive, or -1 for dynamic scaling.")
    for name in ("output_dir", "init_checkpoint", "dllog_path", "tensorboard_dir"):
        value = flags[name].value or ""
        is_readable = name == "init_checkpoint" and (
            value.startswith("hf://") or remote.is_url(value)
        )
        if "://" in value and not is_readable:
            raise InputError(f"{spelling(flags, name)}={value} {remote.UNKNOWN_SCHEME}")
    output_dir = Path(flags.output_dir).expanduser()
    log_path = Path(flags.dllog_path or output_dir / dllogger.USUAL_NAME).expanduser()
    events = Path(flags.tensorboard_dir or output_dir).expanduser()
    keeps_results = not flags.benchmark
    if is_read_only(flags):
        if do_predict:
            raise InputError(
                f"--do_predict cannot write its results, because {output_dir} is read-only. Pass "
                "that directory as --init_checkpoint, with a writable --output_dir."
            )
        keeps_results = False
        log_path = Path(os.devnull) if log_path.is_relative_to(output_dir) else log_path
    return fill(
        RunOptions,
        flags,
        output_dir=output_dir,
        do_predict=do_predict,
        logs=fill(
            LogOptions,
            flags,
            output_dir=output_dir,
            dllog_path=log_path,
            tensorboard_dir=events,
            keeps_results=keeps_results,
        ),
        debug=fill(DebugOptions, flags, profile_steps=trace.read_steps(flags.profile_steps)),
        output_flag=spelling(flags, "output_dir"),
        init_flag=spelling(flags, "init_checkpoint"),
    )
