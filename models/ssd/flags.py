"""The flags of `harness.ssd`, which accepts those of `model_main.py` and `SSD320_inference.py`."""

import re

from harness.cli.flagset import (
    EVALUATION_CHANNELS,
    TRAINING_CHANNELS,
    Flags,
    FlagSet,
    copy_flag,
    require,
    set_if_unset,
)
from harness.errors import InputError
from harness.models.detection import records
from harness.training import run_flags

_BENCHMARK_FLAGS = ("warmup_iters", "benchmark_iters", "percentiles")


def define_pipeline_flags(flags: FlagSet) -> None:
    """Defines the flags that give the pipeline.config, for both training and `harness.freeze`."""
    flags.input_file("pipeline_config_path", "The Object Detection API's pipeline.config.")
    flags.text("config_override", None, "Protobuf text that overrides fields of pipeline.config.")


def define_flags(flags: FlagSet) -> None:
    """Defines all flags of `harness.ssd`, including the shared training flags."""
    flags.group("SSD")
    define_pipeline_flags(flags)
    flags.output(
        "model_dir", None, "Directory for checkpoints and events. Training resumes from it."
    )
    flags.output_file(
        "raport_file", None, "DLLogger JSON file. Default: summary.json in the working directory."
    )
    flags.integer("eval_count", 1, "Split training into this many rounds, and evaluate after each.")
    flags.switch("train_only", False, "Train without evaluating.")
    flags.text(
        "hparams_overrides", None, "Set to load_pretrained=false to ignore fine_tune_checkpoint."
    )
    flags.switch(
        "freeze_backbone_norms",
        False,
        "Freeze the backbone's batch norm variables and statistics. The config's freeze_batchnorm "
        "has no effect, as in the original.",
    )
    flags.group("Data, in place of the config's")
    flags.text("train_input_path", None, "Training records: files, patterns or directories.")
    flags.text("eval_input_path", None, "Evaluation records: files, patterns or directories.")
    flags.input_file("label_map_path", "The label map (.pbtxt) that names the classes.")
    flags.integer("batch_size", None, "Number of images per batch on each rank.")
    records.define_flags(flags)
    flags.group("Evaluation alone")
    flags.text(
        "checkpoint_dir", None, "Do not train; evaluate each new checkpoint in this directory."
    )
    flags.switch("run_once", False, "Evaluate the latest checkpoint in --checkpoint_dir, and exit.")
    flags.number(
        "min_eval_interval_secs", 180, "Minimum seconds between the starts of two evaluations."
    )
    flags.number(
        "eval_timeout_secs",
        0,
        "Exit after this many seconds with no new checkpoint; 0 waits forever.",
    )
    flags.switch("eval_training_data", False, "Evaluate on the training records.")
    flags.integer(
        "sample_1_of_n_eval_examples", None, "Evaluate every n-th record. Default: the config's."
    )
    flags.integer(
        "sample_1_of_n_eval_on_train_examples",
        5,
        "With --eval_training_data, evaluate every n-th record.",
    )
    flags.group("Inference benchmark")
    flags.switch(
        "inference_benchmark",
        None,
        "Time inference on random images. It is implied by --warmup_iters, --benchmark_iters or "
        "--percentiles, and by --batch_size without --model_dir.",
    )
    flags.integer("warmup_iters", 100, "Batches to run before timing begins.", low=0)
    flags.integer("benchmark_iters", 300, "Batches to time.", high=1 << 20)
    flags.text("percentiles", "90,95,99", "Comma-separated latency percentiles to report.")
    flags.channel(TRAINING_CHANNELS, "train_input_path")
    flags.channel(EVALUATION_CHANNELS, "eval_input_path")
    run_flags.define(flags)
    flags.default(num_train_steps=None, max_eval_steps=0, display_loss_steps=100, use_xla=False)
    flags.default(save_checkpoints_secs=600)
    flags.alias("allow_xla", "use_xla")
    flags.ignored(("alsologtostder",), "messages always go to standard error.")


def resolve_flags(flags: Flags) -> None:
    """Sets the shared training flags from SSD's own, in place.

    It decides whether the job trains, evaluates or times inference. Missing or conflicting flags
    raise `InputError`.
    """
    require(flags, "pipeline_config_path")
    is_bare = flags["batch_size"].present and not (flags.model_dir or flags.output_dir)
    is_timing = is_bare or any(flags[name].present for name in _BENCHMARK_FLAGS)
    set_if_unset(flags, inference_benchmark=bool(is_timing))
    copy_flag(flags, "model_dir", "output_dir")
    if flags.inference_benchmark:
        set_if_unset(flags, benchmark=True, do_train=False, do_eval=True)
        flags["output_dir"].value = flags.output_dir or "."
    elif not flags.output_dir:
        raise InputError(
            "--model_dir is required. Name a directory for checkpoints and events, or add "
            "--inference_benchmark."
        )
    trains = not flags.checkpoint_dir
    if not flags.inference_benchmark:
        set_if_unset(
            flags, do_train=trains, do_eval=not (trains and (flags.train_only or flags.benchmark))
        )
    if flags.do_train and (flags.checkpoint_dir or flags.inference_benchmark):
        raise InputError(
            "--do_train cannot be combined with --checkpoint_dir, which only evaluates existing "
            "checkpoints, or with --inference_benchmark, which only times inference. Remove "
            "--do_train. Or, to train, pass --model_dir, and remove whichever of these you passed: "
            "--checkpoint_dir, --inference_benchmark, --warmup_iters, --benchmark_iters and "
            "--percentiles (the last three imply --inference_benchmark)."
        )
    for name in ("run_once", "eval_training_data"):
        if flags[name].value and flags.do_train:
            raise InputError(
                f"--{name} only applies to evaluation without training. Add --checkpoint_dir to "
                f"evaluate, or remove --{name} to train."
            )
    # The original writes this log into the working directory too, and scripts read it there.
    set_if_unset(flags, dllog_path=flags.raport_file or "summary.json")


def loads_pretrained(flags: Flags) -> bool:
    """Returns False if --hparams_overrides says to ignore the pipeline's fine_tune_checkpoint."""
    setting = re.fullmatch(
        r"\s*load_pretrained\s*=\s*(true|false|1|0)\s*,?", (flags.hparams_overrides or "").lower()
    )
    if flags.hparams_overrides and not setting:
        raise InputError(
            f"--hparams_overrides={flags.hparams_overrides} is not supported. The only accepted "
            "values are load_pretrained=true and load_pretrained=false."
        )
    return not setting or setting[1] in ("true", "1")


def percentiles(flags: Flags) -> list[str]:
    """Returns the validated entries of --percentiles, as the user spelled them."""
    levels = [level.strip() for level in flags.percentiles.split(",") if level.strip()]
    if not all(re.fullmatch(r"\d+(\.\d+)?", level) and float(level) <= 100 for level in levels):
        raise InputError(
            f"--percentiles={flags.percentiles} is not valid. Pass comma-separated numbers from 0 "
            "to 100, such as 90,95,99."
        )
    return levels
