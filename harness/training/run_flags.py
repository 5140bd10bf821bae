"""The flags that every training program shares. `options.py` checks their values."""

from harness.cli.flagset import Flags, FlagSet
from harness.data.pipes import fifos


def define(flags: FlagSet) -> None:
    flags.group("Run")
    flags.output("output_dir", None, "Directory for checkpoints and logs. A run there is resumed.")
    flags.text(
        "init_checkpoint",
        None,
        "Where to take weights from: a checkpoint's prefix or directory, "
        "hf://OWNER/MODEL[@REVISION], or a folder of Hugging Face files.",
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
    flags.choice(
        "data_order",
        None,
        ("sharded", "shared"),
        "Whether each rank reads only its own share of the files, or all follow one stream, so "
        "that N ranks get the batches of one. Default: the checkpoint's, or sharded from 8 MiB.",
    )
    flags.switch(
        "allow_missing_shards",
        False,
        "Read a set of numbered shards, such as part-00002-of-00008, though some are missing.",
    )
    flags.integer("max_corrupt_records", 0, "Damaged records to skip before stopping.", low=0)

    flags.integer(
        "num_train_examples", None, "Examples in an epoch, on all hosts. Default: counted."
    )
    flags.number(
        "pipe_timeout_secs",
        fifos.USUAL_TIMEOUT_SECS,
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
    flags.switch(
        "tf32",
        None,
        "Let float32 matmuls and convolutions use TensorFloat-32 on GPUs that have it. Default: "
        "with --amp, or if the original program did.",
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
    flags.text("mlflow_experiment", None, "Also report to this experiment of MLFLOW_TRACKING_URI.")


def needs_eval_data(flags: Flags) -> bool:
    return bool(flags.do_eval or (flags.do_train and flags.eval_every_steps))
