"""The flags that every training program shares. `options.py` checks their values."""

from harness.cli.flagset import Flags, FlagSet
from harness.data.pipes import fifos


def define(flags: FlagSet) -> None:
    """Defines the flags that every training program shares."""
    flags.group("Run")
    flags.output(
        "output_dir",
        None,
        "Directory for checkpoints and logs. If it holds a checkpoint, the run resumes from it.",
    )
    flags.text(
        "init_checkpoint",
        None,
        "Initial weights for a new run: a checkpoint's prefix or directory, "
        "hf://OWNER/MODEL[@REVISION], or a folder of Hugging Face files.",
    )
    flags.switch("do_train", False, "Train the model.")
    flags.switch("do_eval", False, "Evaluate the last checkpoint, or else --init_checkpoint.")
    flags.integer("num_train_steps", 100000, "The global step at which training ends.")
    flags.integer(
        "run_steps",
        None,
        "Stop this launch after this many steps, without changing the learning-rate schedule.",
        0,
    )
    flags.switch(
        "benchmark",
        False,
        "Only measure speed: save and restore no checkpoint, and allow random weights.",
    )
    flags.integer(
        "seed",
        None,
        "Seed for initial weights, dropout and data order. Default: the resumed run's, or a "
        "random one.",
        low=0,
    )
    flags.switch(
        "deterministic",
        False,
        "Make results repeatable bit for bit on GPUs, and on more than 2 ranks.",
    )
    flags.choice(
        "data_order",
        None,
        ("sharded", "shared"),
        "'sharded': each rank reads only its own part of the files. 'shared': all ranks follow "
        "one stream, so that N ranks get the same global batches as one rank. Default: the "
        "checkpoint's order, or 'sharded' for data of 8 MiB or more.",
    )
    flags.switch(
        "allow_missing_shards",
        False,
        "Read a set of numbered shards, such as part-00002-of-00008, though some are missing.",
    )
    flags.integer(
        "max_corrupt_records",
        0,
        "How many damaged records may be skipped before the job fails.",
        low=0,
    )

    flags.integer(
        "num_train_examples",
        None,
        "Examples in an epoch, over all hosts. Default: counted in the files.",
    )
    flags.number(
        "pipe_timeout_secs",
        fifos.USUAL_TIMEOUT_SECS,
        "Seconds to wait for data from a SageMaker Pipe channel before failing.",
        high=86400,
    )
    flags.switch(
        "synced_output_dir",
        False,
        "Set this if another program syncs files into --output_dir, so that a checkpoint there "
        "may be only partly copied.",
    )
    flags.group("Gradients")
    flags.integer(
        "num_accumulation_steps",
        1,
        "Micro-batches whose gradients are accumulated for each update.",
    )
    flags.switch(
        "allreduce_post_accumulation",
        False,
        "All-reduce once per update, and not after each micro-batch.",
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
            f"Comma-separated MODULE:NAME of functions to call {moment} the all-reduce. Each "
            "takes a list of (gradient, variable) pairs, and returns such a list.",
        )

    flags.group("Speed")
    flags.switch("cpu", False, "Use no GPU.")
    flags.integer(
        "gpu_id",
        0,
        "Index of the GPU for a one-process run. With several ranks, each uses that of its local "
        "rank.",
        low=0,
    )
    flags.switch(
        "amp", False, "Use mixed precision where it is faster: on GPUs, and on CPUs with bfloat16."
    )
    flags.switch("manual_fp16", False, "Compute in float16 with loss scaling, on any device.")
    flags.choice(
        "amp_dtype", None, ("float16", "bfloat16"), "With --amp, use this type on any device."
    )
    flags.switch(
        "tf32",
        None,
        "Let float32 matmuls and convolutions use TensorFloat-32 on GPUs that have it. Default: "
        "with --amp, or if the original program did.",
    )
    flags.integer(
        "init_loss_scale", 2**32, "Initial value of the dynamic loss scale for float16.", high=2**64
    )
    flags.integer(
        "loss_scale_window",
        1000,
        "The loss scale doubles after this many updates without an overflow.",
    )
    flags.number("static_loss_scale", -1, "A fixed loss scale for float16; -1 is dynamic.", low=-1)
    flags.switch("use_xla", True, "Compile with XLA where that makes the run faster.")
    flags.switch("force_xla", False, "Compile with XLA even if the run is too short to gain.")
    flags.integer(
        "intra_op_threads",
        None,
        "Compute threads for each rank. Default: an equal share of the host's cores.",
    )

    flags.group("Checkpoints and evaluation")
    flags.integer(
        "save_checkpoints_steps",
        1000,
        "Save a checkpoint at multiples of this step; 0 turns that off.",
        low=0,
    )
    flags.number(
        "save_checkpoints_secs",
        0,
        "Also save a checkpoint this many seconds after the last one; 0 turns that off.",
    )
    flags.integer("keep_checkpoint_max", 5, "Checkpoints to keep; 0 keeps all.", low=0)
    flags.integer("max_eval_steps", 100, "Evaluate at most this many batches; 0 means all.", low=0)
    flags.integer(
        "eval_every_steps",
        0,
        "Evaluate during training at multiples of this step; 0 turns that off.",
        low=0,
    )
    flags.text(
        "keep_best",
        None,
        "Keep the checkpoint with the best value of this metric in OUTPUT_DIR/best. Needs "
        "--eval_every_steps. Lower is better if the name contains 'loss' or 'error', and higher "
        "otherwise.",
    )

    flags.group("Ranks")
    flags.switch(
        "horovod",
        False,
        "Accepted for the original scripts. Several ranks always train as one job, with or "
        "without it.",
    )
    flags.switch(
        "herring", False, "Use SageMaker's smdistributed in place of Horovod, if it is installed."
    )
    flags.switch(
        "use_adasum", False, "Combine gradients by Adasum, and not by their mean. Needs MPI."
    )
    flags.integer(
        "rank_timeout_secs",
        600,
        "Fail the job if its ranks make no progress for this many seconds.",
    )

    flags.group("Logs")
    flags.output_file("dllog_path", None, "DLLogger JSON file. Default: OUTPUT_DIR/dllog.json.")
    flags.integer("display_loss_steps", 1, "Log the loss at step 1 and at multiples of this step.")
    flags.output("tensorboard_dir", None, "Directory for TensorBoard events. Default: OUTPUT_DIR.")
    flags.switch(
        "verbose_logging",
        False,
        "Print the full DLLogger line of every logged step, and list the trainable variables.",
    )
    flags.switch("dump_graph", False, "Write graph.pbtxt and checkpoint_model.meta in OUTPUT_DIR.")
    flags.text(
        "profile_steps",
        None,
        "A:B profiles steps A to B: it writes a trace in OUTPUT_DIR and prints the slowest ops. "
        "Without training, it profiles those evaluation batches.",
    )
    flags.alias("modeling", "dump_graph")
    flags.text("wandb_project", None, "Also report to this Weights & Biases project.")
    flags.text(
        "mlflow_experiment", None, "Also report to this MLflow experiment, at MLFLOW_TRACKING_URI."
    )


def needs_eval_data(flags: Flags) -> bool:
    """Returns whether the flags ask for an evaluation, during training or after it."""
    return bool(flags.do_eval or (flags.do_train and flags.eval_every_steps))
