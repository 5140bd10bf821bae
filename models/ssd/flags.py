"""The flags of `model_main.py`, and of the inference benchmark."""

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
    flags.input_file("pipeline_config_path", "The Object Detection API's pipeline.config.")
    flags.text("config_override", None, "Fields in the same syntax, merged over that file.")


def define_flags(flags: FlagSet) -> None:
    flags.group("SSD")
    define_pipeline_flags(flags)
    flags.output("model_dir", None, "Directory for checkpoints and events. A run there is resumed.")
    flags.output_file("raport_file", None, "DLLogger JSON file. Default: summary.json.")
    flags.integer("eval_count", 1, "Rounds of training, each followed by an evaluation.")
    flags.switch("train_only", False, "Evaluate nothing.")
    flags.text("hparams_overrides", None, "load_pretrained=false leaves out fine_tune_checkpoint.")
    flags.switch(
        "freeze_backbone_norms", False, "Really keep the backbone's batch norms as they are."
    )
    flags.group("Data, in place of the config's")
    flags.text("train_input_path", None, "Training records: files, patterns or directories.")
    flags.text("eval_input_path", None, "Evaluation records.")
    flags.input_file("label_map_path", "The label map.")
    flags.integer("batch_size", None, "Images in one rank's batch.")
    records.define_flags(flags)
    flags.group("Evaluation alone")
    flags.text("checkpoint_dir", None, "Only evaluate: each new checkpoint in this directory.")
    flags.switch("run_once", False, "Evaluate only its newest.")
    flags.number(
        "min_eval_interval_secs", 180, "Least time from one evaluation's start to the next."
    )
    flags.number(
        "eval_timeout_secs", 0, "End after this long without a new checkpoint; 0 never does."
    )
    flags.switch("eval_training_data", False, "Score the training records.")
    flags.integer(
        "sample_1_of_n_eval_examples", None, "Score every n-th record. Default: the config's."
    )
    flags.integer("sample_1_of_n_eval_on_train_examples", 5, "The same for --eval_training_data.")
    flags.group("Inference benchmark")
    flags.switch("inference_benchmark", None, "Time made-up images. Default: on with a flag below.")
    flags.integer("warmup_iters", 100, "Batches before timing.", low=0)
    flags.integer("benchmark_iters", 300, "Batches to time.", high=1 << 20)
    flags.text("percentiles", "90,95,99", "Latencies to report.")
    flags.channel(TRAINING_CHANNELS, "train_input_path")
    flags.channel(EVALUATION_CHANNELS, "eval_input_path")
    run_flags.define(flags)
    flags.default(num_train_steps=None, max_eval_steps=0, display_loss_steps=100, use_xla=False)
    flags.default(save_checkpoints_secs=600)
    flags.alias("allow_xla", "use_xla")
    flags.ignored(("alsologtostder",), "messages always go to standard error.")


def resolve_flags(flags: Flags) -> None:
    """Gives the shared flags the values that these stand for."""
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
            "--checkpoint_dir and the inference benchmark never train. Drop --do_train."
        )
    for name in ("run_once", "eval_training_data"):
        if flags[name].value and flags.do_train:
            raise InputError(f"--{name} is for evaluation alone. Add --checkpoint_dir, or drop it.")
    set_if_unset(flags, dllog_path=flags.raport_file or "summary.json")


def loads_pretrained(flags: Flags) -> bool:
    setting = re.fullmatch(
        r"\s*load_pretrained\s*=\s*(true|false|1|0)\s*,?", (flags.hparams_overrides or "").lower()
    )
    if flags.hparams_overrides and not setting:
        raise InputError("--hparams_overrides has one setting. Write load_pretrained=false.")
    return not setting or setting[1] in ("true", "1")


def percentiles(flags: Flags) -> list[str]:
    levels = [level.strip() for level in flags.percentiles.split(",") if level.strip()]
    if not all(re.fullmatch(r"\d+(\.\d+)?", level) and float(level) <= 100 for level in levels):
        raise InputError(f"--percentiles={flags.percentiles} is not valid. Write 90,95,99.")
    return levels
