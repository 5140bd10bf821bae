"""The flags of `harness.resnet`, which accepts those of every version of NVIDIA's `main.py`."""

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
    """Defines all flags of `harness.resnet`, including the shared training flags."""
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
    flags.choice(
        "arch", None, list(ARCHITECTURES), "Architecture. Default: the checkpoint's, or resnet50."
    )
    flags.choice(
        "mode", "train_and_evaluate", list(MODES), "Whether to train, evaluate or predict."
    )
    flags.integer("batch_size", None, "Number of images per batch on each rank.")
    flags.integer("num_iter", 1, "Total length of training in --iter_unit, across restarts.")
    flags.choice("iter_unit", "epoch", ("epoch", "batch"), "The unit of --num_iter and --run_iter.")
    flags.integer(
        "run_iter", -1, "Stop this launch after this many --iter_unit; -1 means no limit.", low=-1
    )
    flags.integer("warmup_steps", 50, "Number of initial steps to exclude from the timing.", low=0)
    flags.text("data_dir", None, "Directory of train-* and validation-* shards, .npy or IDX files.")
    flags.integer(
        "synthetic_data_size", 224, "Height and width of synthetic images.", high=MAX_IMAGE_SIZE
    )
    flags.output("results_dir", ".", "Directory for the log, and the default for --model_dir.")
    flags.output("model_dir", None, "Checkpoint directory. Training resumes from it.")
    flags.text("log_filename", "log.json", "Name of the DLLogger JSON file in --results_dir.")
    flags.integer("display_every", 10, "Log the loss and throughput every this many steps.")
    flags.output("export_dir", None, "Write a SavedModel into a new subdirectory of this one.")
    flags.text("to_predict", None, "The image, or directory of images, for --mode=predict.")
    flags.text("finetune_checkpoint", None, "Checkpoint prefix or directory of initial weights.")
    flags.switch("use_final_conv", False, "Classify with a 1x1 convolution, not a dense layer.")
    flags.choice(
        "data_format", "NHWC", ("NHWC", "NCHW"), "Tensor layout on a GPU. A CPU always uses NHWC."
    )


def _define_training(flags: FlagSet) -> None:
    flags.group("Optimisation")
    flags.number("lr_init", 0.1, "Peak learning rate for a global batch of 256.")
    flags.number(
        "lr_warmup_epochs",
        5,
        "Epochs over which the learning rate rises from 0. If this is unset and training lasts at "
        "most 5 epochs, the warm-up takes a tenth of the training.",
        high=1e6,
    )
    flags.switch("cosine_lr", False, "Same as --lr_schedule=cosine.")
    for alias in ("cosine", "use_cosine", "use_cosine_lr"):
        flags.alias(alias, "cosine_lr")
    flags.number("momentum", 0.9, "Momentum of the optimizer.", high=1)
    flags.number("weight_decay", 1e-4, "Weight of the L2 loss. Batch norm variables are excluded.")
    flags.number("label_smoothing", 0.0, "Fraction of each label spread over all classes.", high=1)
    flags.number("mixup", 0.0, "Parameter of mixup's beta distribution; 0 turns it off.")
    flags.choice(
        "weight_init", "fan_out", ("fan_in", "fan_out"), "Mode of the variance-scaling initializer."
    )

    flags.group("Quantization-aware training")
    flags.switch("quantize", False, "Simulate 8-bit quantization. A resumed run keeps it on.")
    flags.switch("symmetric", False, "Make each quantization range symmetric around zero.")
    flags.switch("use_qdq", False, "Use signed QuantizeAndDequantize ops, which TensorRT needs.")
    flags.integer("quant_delay", 0, "Number of steps to train before quantization begins.", low=0)


def _define_old(flags: FlagSet) -> None:
    flags.group("Old flags")
    flags.choice("precision", "fp32", ("fp32", "fp16"), "fp16 is the same as --manual_fp16.")
    flags.switch(
        "use_static_loss_scaling", False, "Use a fixed loss scale: --loss_scale, or else 256."
    )
    flags.switch("use_auto_loss_scaling", False, "Use dynamic loss scaling, which is the default.")
    flags.switch("dali", False, "Use DALI's normalisation for a resnet50_v1.5 checkpoint.")
    flags.alias("use_dali", "dali")
    flags.text("data_idx_dir", None, "Has no effect: only DALI needed index files.")
    flags.number("gpu_memory_fraction", 0.7, "Has no effect: GPU memory is allocated as needed.")
    flags.ignored(("use_fast_math",), "use --amp for tensor-core arithmetic.")


def _define_additions(flags: FlagSet) -> None:
    flags.group("Beyond NVIDIA's flags")
    flags.integer(
        "num_classes",
        None,
        "Number of output classes. Default: the checkpoint's, or else 1001 (10 for resnet20).",
        high=MAX_CLASSES,
    )
    flags.integer(
        "image_size",
        None,
        "Input height and width. Default: the checkpoint's, or else 224 (32 for resnet20).",
        high=MAX_IMAGE_SIZE,
    )
    flags.text("eval_data_dir", None, "Directory of the evaluation images. Default: --data_dir.")
    flags.integer("crop_padding", 4, "Largest random shift of small images, in pixels.", 0, 64)
    flags.switch("augment", True, "Crop and mirror the training images at random.")
    flags.choice(
        "image_layout", "auto", ("auto", "chw", "hwc"), "Channel order of flattened colour images."
    )
    flags.choice(
        "optimizer", "momentum", ("momentum", "lars"), "Optimizer. LARS does its own weight decay."
    )
    flags.choice(
        "lr_schedule",
        None,
        ("step", "cosine", "polynomial"),
        "Learning-rate decay. Default: step, or MLPerf's polynomial with --optimizer=lars.",
    )
    flags.number(
        "head_stddev",
        None,
        "Standard deviation of the initial weights of a new classification layer. Default: 0.01 "
        "for fewer than 1,000 classes; otherwise --weight_init decides.",
    )
    flags.switch(
        "freeze_backbone", False, "Train only the last layer, and keep batch norm statistics fixed."
    )
    flags.switch("single_l2_loss_op", False, "Compute the L2 loss of all weights in one op.")


def resolve_flags(flags: Flags) -> None:
    """Translates NVIDIA's ResNet flags into the shared training flags, in place."""
    if flags.dali or flags.data_idx_dir or flags["gpu_memory_fraction"].present:
        log.warning(
            "DALI is not used, because tf.data reads the images. --data_idx_dir and "
            "--gpu_memory_fraction have no effect, and --dali only sets the normalisation of "
            "resnet50_v1.5 checkpoints."
        )
    trains, evaluates = MODES[flags.mode]
    set_if_unset(
        flags, do_train=trains, do_eval=evaluates, benchmark=flags.mode.endswith("benchmark")
    )
    if flags.model_dir or not flags.output_dir:
        copy_flag(flags, "model_dir" if flags.model_dir else "results_dir", "output_dir")
    elif not flags["results_dir"].present:
        flags.results_dir = flags.output_dir
    copy_flag(flags, "finetune_checkpoint", "init_checkpoint")
    # Evaluation alone may use a checkpoint directory that is read-only.
    if flags.do_train or flags.results_dir != flags.output_dir:
        require_local_directory(Path(flags.results_dir).expanduser(), "--results_dir")
    set_if_unset(
        flags,
        dllog_path=str(Path(flags.results_dir) / flags.log_filename),
        display_loss_steps=flags.display_every,
        manual_fp16=flags.precision == "fp16" and not flags.amp,
    )
    if flags.iter_unit == "batch" and not flags.do_train:
        set_if_unset(flags, max_eval_steps=flags.num_iter)
    if flags.use_static_loss_scaling:
        set_if_unset(flags, static_loss_scale=_OLD_STATIC_SCALE)
    elif flags["use_static_loss_scaling"].present or flags.use_auto_loss_scaling:
        flags["static_loss_scale"].parse("-1")
