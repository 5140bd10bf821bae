"""The flags of the old MNIST and CIFAR-10 scripts."""

import os

from harness.cli.flagset import TRAINING_CHANNELS, Flags, FlagSet, copy_flag
from harness.errors import InputError
from harness.models.convnet.config import MAX_CLASSES, PROGRAMS
from harness.training import run_flags

# The scripts took these defaults from SageMaker.
_FROM_ENVIRONMENT = (
    ("train", "SM_CHANNEL_TRAIN"),
    ("train", "SM_CHANNEL_TRAINING"),
    ("validation", "SM_CHANNEL_VALIDATION"),
    ("eval", "SM_CHANNEL_EVAL"),
    ("model_output_dir", "SM_MODEL_DIR"),
)


def define_flags(flags: FlagSet) -> None:
    flags.group("Data")
    flags.text("train", None, "Directory of the training split. The others may lie there too.")
    flags.alias("data_dir", "train")
    flags.text("validation", None, "Directory of the split that is scored after each epoch.")
    flags.text("eval", None, "Directory of the split that is scored at the end.")
    flags.switch("synthetic", False, "Train on images of ones, and evaluate on noise.")
    flags.choice("image_layout", "auto", ("auto", "chw", "hwc"), "Of flat colour images.")
    flags.switch("augment", False, "Shift and mirror the training images. On for cifar10.")

    flags.group("Network and training")
    flags.choice(
        "network",
        None,
        list(PROGRAMS),
        "Default: deterministic with --synthetic, cifar10 for colour images, and otherwise mnist.",
    )
    flags.integer("num_classes", 10, "Outputs.", high=MAX_CLASSES)
    flags.integer("epochs", 10, "Passes over the training split.")
    flags.integer("steps_per_epoch", None, "Default: one pass, or 100 with --synthetic.")
    flags.integer(
        "batch_size", 128, "Images in a rank's batch; 512 for mnist, 64 for deterministic."
    )
    flags.text("optimizer", "adam", "adam, rmsprop or sgd; sgd for deterministic.")
    flags.number(
        "learning_rate",
        0.001,
        "0.000125 for mnist_dropout. That and cifar10 multiply it by the number of ranks.",
    )
    flags.number("momentum", 0.9, "Of sgd; 0 for deterministic.", high=1)
    flags.number("weight_decay", 0.0, "Factor of the kernels' L2 loss; 2e-4 for cifar10.")
    flags.output("model_dir", None, "Directory of checkpoints and logs, in place of --output_dir.")
    flags.output(
        "model_output_dir", None, "The SavedModel goes into 1/ here. Default: MODEL_DIR/export."
    )
    flags.allow_prefixes()
    flags.group("Old flags")
    flags.text("model_type", None, "Means --network. With custom, the data decides the network.")
    flags.ignored(("hosts", "current_host"), "the launcher says which ranks there are.")
    flags.ignored(("max_steps",), "it never had an effect. Use --num_train_steps.")
    flags.ignored(("throttle_secs", "export_model_during_training"), "it never had an effect.")
    flags.ignored(("data_config", "fw_params"), "files are read, and ranks come from the launcher.")
    flags.channel(TRAINING_CHANNELS, "train")
    run_flags.define(flags)
    flags.default(do_train=True, max_eval_steps=0, display_loss_steps=100)
    flags.alias("save_checkpoint_steps", "save_checkpoints_steps")


def resolve_flags(flags: Flags) -> None:
    for name, variable in _FROM_ENVIRONMENT:
        flags[name].value = flags[name].value or os.environ.get(variable)
    flags["optimizer"].value = flags.optimizer.lower()
    if flags.optimizer == "momentum":
        flags["optimizer"].value = "sgd"
    if flags.optimizer not in ("adam", "rmsprop", "sgd"):
        raise InputError(
            f"--optimizer={flags.optimizer} is not supported. Give adam, rmsprop or sgd, which is "
            "what the old script used for any other name."
        )
    copy_flag(flags, "model_dir", "output_dir")
    if (flags.model_type or "").lower() in PROGRAMS:
        flags.network = flags.network or flags.model_type.lower()
