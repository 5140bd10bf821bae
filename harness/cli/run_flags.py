"""The flags that every training program shares, and their checked values."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from harness.cli.flagset import Flags, FlagSet, require, spelling
from harness.data import pipes
from harness.errors import InputError
from harness.reporting import dllogger, trace
from harness.storage import remote


def define(flags: FlagSet) -> None:
    flags.group("Run")
    flags.output("output_dir", None, "Directory for checkpoints and logs. A run there is resumed.")
    flags.text(
        "init_checkpoint",
        None,
        "Where to take weights from: a checkpoint's prefix or directory, hf://OWNER/MODEL, or a "
        "folder of Hugging Face files.",
    )
    flags.switch("do_train", False, "Train.")
    flags.switch("do_eval", False, "Evaluate the last checkpoint, or else --init_checkpoint.")
    flags.integer("num_train_steps", 100000, "The update at which training ends.")
    flags.integer("run_steps", None, "Most updates to make in this start. The schedule stays.", 0)
    flags.switch(
        "benchmark", False, "Only time it: save and resume nothing, and allow random weights."
    )
    flags.integer("seed", None, "Seed of weights, dropout and data order. Drawn if absent.", low=0)
    flags.switch("deterministic", False, "Repeat bit for bit on more than 2 ranks, and on GPUs.")
    flags.integer("max_corrupt_records", 0, "Damaged records to skip before stopping.", low=0)

    flags.integer(
        "num_train_examples", None, "Examples in an epoch, on all hosts. Default: counted."
    )
    flags.number(
        "pipe_timeout_secs",
        pipes.USUAL_TIMEOUT_SECS,
        "Longest wait for a Pipe channel's data.",
        high=86400,
    )
    flags.switch(
        "synced_output_dir",
        False,
        "Another program fills --output_dir, and may have copied only a part of a checkpoint.",
    )
    flags.group("Gradients")
    flags.integer("num_accumulation_steps", 1, "Micro-batches in one update.")
    flags.switch(
        "allreduce_post_accumulation", False, "All-reduce once an update, not each micro-batch."
    )
    flags.switch(
        "clip_after_accumulation",
        False,
        "Clip the averaged gradient once, not each micro-batch. Results then do not depend on "
        "how a batch is split, but differ from the originals'.",
    )
    flags.switch("fp16_allreduce", False, "Send gradients between the ranks as float16.")
    for name, moment in (("pre", "before"), ("post", "after")):
        flags.text(
            f"{name}_allreduce_callbacks",
            None,
            f"Comma list of MODULE:NAME. Each maps the (gradient, variable) pairs {moment} "
            "the all-reduce to such pairs.",
        )

    flags.group("Speed")
    flags.switch("cpu", False, "Use no GPU.")
    flags.integer("gpu_id", 0, "The GPU of a one-process run. Ranks use their local rank's.", low=0)
    flags.switch("amp", False, "Mixed precision where it helps: GPUs, and CPUs with bfloat16.")
    flags.switch("manual_fp16", False, "Compute in float16 with loss scaling, on any device.")
    flags.choice(
        "amp_dtype", None, ("float16", "bfloat16"), "With --amp, use this type on any device."
    )
    flags.integer("init_loss_scale", 2**32, "First loss scale for float16.", high=2**64)
    flags.integer("loss_scale_window", 1000, "Good updates after which the loss scale doubles.")
    flags.number("static_loss_scale", -1, "A fixed loss scale for float16; -1 is dynamic.", low=-1)
    flags.switch("use_xla", True, "Compile with XLA where that makes the run faster.")
    flags.switch("force_xla", False, "Compile with XLA even if the run is too short to gain.")
    flags.integer("intra_op_threads", None, "Threads of each rank. Default: its share of cores.")

    flags.group("Checkpoints and evaluation")
    flags.integer("save_checkpoints_steps", 1000, "Save at multiples of this step.", low=0)
    flags.number("save_checkpoints_secs", 0, "Also save this long after the last save.")
    flags.integer("keep_checkpoint_max", 5, "Checkpoints to keep; 0 keeps all.", low=0)
    flags.integer("max_eval_steps", 100, "Most batches to evaluate; 0 means all.", low=0)
    flags.integer("eval_every_steps", 0, "Evaluate at multiples of this step.", low=0)
    flags.text(
        "keep_best",
        None,
        "Metric of --eval_every_steps whose best checkpoint is kept in OUTPUT_DIR/best. Lower is "
        "better if the name holds 'loss' or 'error', and higher otherwise.",
    )

    flags.group("Ranks")
    flags.switch("horovod", False, "The original's switch. Several ranks always train as one job.")
    flags.switch(
        "herring", False, "Join them with smdistributed if it is installed; else --horovod."
    )
    flags.switch(
        "use_adasum", False, "Combine gradients by Adasum, and not by their mean. Needs MPI."
    )
    flags.integer("rank_timeout_secs", 600, "End a job whose ranks make no progress this long.")

    flags.group("Logs")
    flags.output_file("dllog_path", None, "DLLogger JSON file. Default: OUTPUT_DIR/dllog.json.")
    flags.integer("display_loss_steps", 1, "Log the first update and multiples of this one.")
    flags.output("tensorboard_dir", None, "Directory for TensorBoard events. Default: OUTPUT_DIR.")
    flags.switch("verbose_logging", False, "List every trainable variable.")
    flags.switch("dump_graph", False, "Write graph.pbtxt and checkpoint_model.meta in OUTPUT_DIR.")
    flags.text(
        "profile_steps",
        None,
        "A:B. Trace updates A to B into OUTPUT_DIR, and print the costliest ops. Without training, "
        "trace those batches.",
    )
    flags.alias("modeling", "dump_graph")
    flags.text("wandb_project", None, "Also report to this Weights & Biases project.")


@dataclass(frozen=True)
class RunOptions:
    """Each field but the last three is the flag of that name."""

    output_dir: Path
    init_checkpoint: str | None
    do_train: bool
    do_eval: bool
    num_train_steps: int
    run_steps: int | None
    benchmark: bool
    seed: int | None
    deterministic: bool
    synced_output_dir: bool
    num_accumulation_steps: int
    allreduce_post_accumulation: bool
    clip_after_accumulation: bool
    fp16_allreduce: bool
    cpu: bool
    gpu_id: int
    amp: bool
    manual_fp16: bool
    amp_dtype: str | None
    init_loss_scale: int
    loss_scale_window: int
    static_loss_scale: float
    use_xla: bool
    force_xla: bool
    intra_op_threads: int | None
    save_checkpoints_steps: int
    save_checkpoints_secs: float
    keep_checkpoint_max: int
    max_eval_steps: int
    eval_every_steps: int
    keep_best: str | None
    herring: bool
    use_adasum: bool
    rank_timeout_secs: int
    dllog_path: Path
    display_loss_steps: int
    tensorboard_dir: Path
    verbose_logging: bool
    dump_graph: bool
    profile_steps: range | None
    wandb_project: str | None
    # Only the programs that can predict have this flag.
    do_predict: bool
    # How messages name two flags, since a model may have its own words for them.
    output_flag: str
    init_flag: str

    @property
    def infers(self) -> bool:
        """Whether the model is run on other data once training has ended."""
        return self.do_eval or self.do_predict


def read(flags: Flags) -> RunOptions:
    require(flags, "output_dir")
    do_predict = "do_predict" in flags and flags.do_predict
    if not (flags.do_train or flags.do_eval or do_predict):
        modes = " or --do_predict" if "do_predict" in flags else " or both"
        raise InputError(f"there is nothing to do. Add --do_train, --do_eval{modes}.")
    if flags.amp and flags.manual_fp16:
        raise InputError(
            "AMP and Manual Mixed Precision Training are both activated. "
            "Drop --amp or --manual_fp16."
        )
    if flags.amp_dtype and not flags.amp:
        raise InputError("--amp_dtype has no effect alone. Add --amp.")
    if flags.keep_best and not flags.eval_every_steps:
        raise InputError("--keep_best compares evaluations. Add --eval_every_steps.")
    if flags.benchmark and flags.do_train and (flags.do_eval or do_predict):
        raise InputError("--benchmark saves nothing to evaluate. Drop --do_train or --do_eval.")
    if flags.static_loss_scale <= 0 and flags.static_loss_scale != -1:
        raise InputError("--static_loss_scale must be positive, or -1 for dynamic scaling.")
    for name in ("output_dir", "init_checkpoint", "dllog_path", "tensorboard_dir"):
        value = flags[name].value or ""
        is_readable = name == "init_checkpoint" and (
            value.startswith("hf://") or remote.is_url(value)
        )
        if "://" in value and not is_readable:
            raise InputError(f"{spelling(flags, name)}={value} {remote.UNKNOWN_SCHEME}")
    values: dict[str, Any] = {
        field.name: flags[field.name].value for field in fields(RunOptions)[:-3]
    }
    output_dir = values["output_dir"] = Path(flags.output_dir).expanduser()
    values["dllog_path"] = Path(flags.dllog_path or output_dir / dllogger.USUAL_NAME).expanduser()
    values["tensorboard_dir"] = Path(flags.tensorboard_dir or output_dir).expanduser()
    values["profile_steps"] = trace.read_steps(flags.profile_steps)
    return RunOptions(
        **values,
        do_predict=do_predict,
        output_flag=spelling(flags, "output_dir"),
        init_flag=spelling(flags, "init_checkpoint"),
    )


def needs_eval_data(flags: Flags) -> bool:
    return bool(flags.do_eval or (flags.do_train and flags.eval_every_steps))
