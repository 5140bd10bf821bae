"""The flags of NVIDIA's `main.py` in all three generations, and their shared equivalents."""

import logging
from pathlib import Path

from harness.cli.flagset import (
    EVALUATION_CHANNELS,
    TRAINING_CHANNELS,
    Flags,
    FlagSet,
    copy_flag,
    set_if_unset,
)
from harness.models.resnet.config import ARCHITECTURES, MAX_CLASSES, MAX_IMAGE_SIZE
from harness.storage.files import require_local_directory
from harness.training import run_flags

log = logging.getLogger(__name__)

# mode: (trains, evaluates)
MODES = {
    "train": (True, False),
    "train_and_evaluate": (True, True),
    "evaluate": (False, True),
    "predict": (False, False),
    "training_benchmark": (True, False),
    "inference_benchmark": (False, True),
}
_OLD_STATIC_SCALE = 256.0


def define_flags(flags: FlagSet) -> None:
    _define_job(flags)
    _define_training(flags)
    _define_old(flags)
    flags.allow_prefixes()
    _define_additions(flags)
    flags.channel(TRAINING_CHANNELS, "data_dir")
    flags.channel(EVALUATION_CHANNELS, "eval_data_dir")
    run_flags.define(flags)
    flags.default(init_loss_scale=2**15, loss_scale_window=2000, max_eval_steps=0)
    flags.alias("xla", "use_xla")
    flags.alias("use_tf_amp", "amp")
    flags.alias("loss_scale", "static_loss_scale")
    flags.abbreviable += ["seed", "gpu_id", "static_loss_scale", "use_tf_amp", "loss_scale"]


def _define_job(flags: FlagSet) -> None:
    flags.group("ResNet")
    flags.choice("arch", None, list(ARCHITECTURES), "Default: the checkpoint's, or resnet50.")
    flags.choice("mode", "train_and_evaluate", list(MODES), "What to run.")
    flags.integer("batch_size", None, "Images in one rank's batch.")
    flags.integer("num_iter", 1, "Length of the whole job, across restarts, in --iter_unit.")
    flags.choice("iter_unit", "epoch", ("epoch", "batch"), "The unit of --num_iter and --run_iter.")
    flags.integer("run_iter", -1, "Most to train in this start; -1 means no limit.", low=-1)
    flags.integer("warmup_steps", 50, "First steps that are left out of the timing.", low=0)
    flags.text("data_dir", None, "Holds train-* and validation-* shards, or a small data set.")
    flags.integer("synthetic_data_size", 224, "Side of a benchmark's images.", high=MAX_IMAGE_SIZE)
    flags.output("results_dir", ".", "Directory of the log, and of checkpoints by default.")
    flags.output("model_dir", None, "Directory of checkpoints. A run there is resumed.")
    flags.text("log_filename", "log.json", "The DLLogger file, in --results_dir.")
    flags.integer("display_every", 10, "Steps between two records of the log.")
    flags.output("export_dir", None, "Write a SavedModel into a new subdirectory of this one.")
    flags.text("to_predict", None, "The image, or directory of images, for --mode=predict.")
    flags.text("finetune_checkpoint", None, "Checkpoint prefix or directory to take weights from.")
    flags.switch("use_final_conv", False, "Classify with a 1x1 convolution, not a dense layer.")
    flags.choice("data_format", "NHWC", ("NHWC", "NCHW"), "The layout to compute in on a GPU.")


def _define_training(flags: FlagSet) -> None:
    flags.group("Optimisation")
    flags.number("lr_init", 0.1, "Peak learning rate for a global batch of 256.")
    flags.number(
        "lr_warmup_epochs",
        5,
        "Epochs over which the rate rises from 0. A run no longer than the default takes a tenth "
        "of its length.",
        high=1e6,
    )
    flags.switch("cosine_lr", False, "Means --lr_schedule=cosine.")
    for alias in ("cosine", "use_cosine", "use_cosine_lr"):
        flags.alias(alias, "cosine_lr")
    flags.number("momentum", 0.9, "Of the optimiser.", high=1)
    flags.number("weight_decay", 1e-4, "Factor of the L2 loss, which leaves out batch norm.")
    flags.number("label_smoothing", 0.0, "Share of the target spread over all classes.", high=1)
    flags.number("mixup", 0.0, "Parameter of mixup's beta distribution; 0 turns it off.")
    flags.choice("weight_init", "fan_out", ("fan_in", "fan_out"), "Mode of the initialiser.")

    flags.group("Quantization-aware training")
    flags.switch("quantize", False, "Train and score an 8-bit network. A resumed run keeps it on.")
    flags.switch("symmetric", False, "Centre each range on zero.")
    flags.switch("use_qdq", False, "Use signed QuantizeAndDequantize ops, as TensorRT wants.")
    flags.integer("quant_delay", 0, "Updates before values are quantized.", low=0)


def _define_old(flags: FlagSet) -> None:
    flags.group("Old flags")
    flags.choice("precision", "fp32", ("fp32", "fp16"), "fp16 means --manual_fp16.")
    flags.switch("use_static_loss_scaling", False, "Fix the loss scale, at 256 by default.")
    flags.switch("use_auto_loss_scaling", False, "Scale the loss dynamically, as by default.")
    flags.switch("dali", False, "Picks DALI's normalisation for a first-generation checkpoint.")
    flags.alias("use_dali", "dali")
    flags.text("data_idx_dir", None, "Accepted; only DALI needed an index.")
    flags.number("gpu_memory_fraction", 0.7, "Accepted; GPU memory grows as it is needed.")
    flags.ignored(("use_fast_math",), "use --amp for tensor-core arithmetic.")


def _define_additions(flags: FlagSet) -> None:
    flags.group("Beyond NVIDIA's flags")
    flags.integer(
        "num_classes",
        None,
        "Outputs. Default: the checkpoint's, or 1001, or 10 for resnet20.",
        high=MAX_CLASSES,
    )
    flags.integer(
        "image_size",
        None,
        "Side of the network's input. Default: the checkpoint's, or 224, or 32 for resnet20.",
        high=MAX_IMAGE_SIZE,
    )
    flags.text("eval_data_dir", None, "Where the evaluation images are, if not in --data_dir.")
    flags.integer("crop_padding", 4, "Most pixels by which small images are shifted.", 0, 64)
    flags.switch("augment", True, "Crop and mirror the training images at random.")
    flags.choice("image_layout", "auto", ("auto", "chw", "hwc"), "Of flat colour images.")
    flags.choice("optimizer", "momentum", ("momentum", "lars"), "LARS does its own weight decay.")
    flags.choice(
        "lr_schedule",
        None,
        ("step", "cosine", "polynomial"),
        "Default: step, or MLPerf's polynomial with LARS.",
    )
    flags.number(
        "head_stddev",
        None,
        "Standard deviation of a new last layer's weights. Default: 0.01 for fewer than 1,000 "
        "classes, and otherwise that of --weight_init.",
    )
    flags.switch(
        "freeze_backbone", False, "Train only the last layer. Batch norms keep their statistics."
    )
    flags.switch("single_l2_loss_op", False, "Compute the L2 loss of all weights in one op.")


def resolve_flags(flags: Flags) -> None:
    """Gives the shared flags the values that NVIDIA's stand for."""
    if flags.dali or flags.data_idx_dir or flags["gpu_memory_fraction"].present:
        log.warning("DALI is not used: tf.data reads the images.")
    trains, evaluates = MODES[flags.mode]
    set_if_unset(
        flags, do_train=trains, do_eval=evaluates, benchmark=flags.mode.endswith("benchmark")
    )
    if flags.model_dir or not flags.output_dir:
        copy_flag(flags, "model_dir" if flags.model_dir else "results_dir", "output_dir")
    elif not flags["results_dir"].present:
        flags.results_dir = flags.output_dir
    copy_flag(flags, "finetune_checkpoint", "init_checkpoint")
    if flags.do_train or flags.results_dir != flags.output_dir:  # A read-only run can be evaluated.
        require_local_directory(Path(flags.results_dir).expanduser(), "--results_dir")
    set_if_unset(
        flags,
        dllog_path=str(Path(flags.results_dir) / flags.log_filename),
        display_loss_steps=flags.display_every,
        manual_fp16=flags.precision == "fp16" and not flags.amp,
    )
    if flags.iter_unit == "batch" and not flags.do_train:
        set_if_unset(flags, max_eval_steps=flags.num_iter)
    _resolve_loss_scale(flags)


def _resolve_loss_scale(flags: Flags) -> None:
    if flags.use_static_loss_scaling:
        set_if_unset(flags, static_loss_scale=_OLD_STATIC_SCALE)
    elif flags["use_static_loss_scaling"].present or flags.use_auto_loss_scaling:
        flags["static_loss_scale"].parse("-1")
