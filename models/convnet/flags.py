"""The flags of `harness.convnet`, which accepts those of SageMaker's MNIST and CIFAR-10 scripts."""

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
    """Defines all flags of `harness.convnet`, including the shared training flags."""
    flags.group("Data")
    flags.text("train", None, "Directory of the training data. It may hold the other splits too.")
    flags.alias("data_dir", "train")
    flags.text("validation", None, "Directory of the data to evaluate on after each epoch.")
    flags.text("eval", None, "Directory of the data to evaluate on after training.")
    flags.switch("synthetic", False, "Train on images of ones, and evaluate on noise.")
    flags.choice(
        "image_layout", "auto", ("auto", "chw", "hwc"), "Channel order of flattened colour images."
    )
    flags.switch("augment", False, "Shift and mirror the training images. On for cifar10.")

    flags.group("Network and training")
    flags.choice(
        "network",
        None,
        list(PROGRAMS),
        "The network. Default: deterministic with --synthetic, cifar10 for colour images, and "
        "otherwise mnist.",
    )
    flags.integer("num_classes", 10, "Number of output classes.", high=MAX_CLASSES)
    flags.integer("epochs", 10, "Passes over the training split.")
    flags.integer(
        "steps_per_epoch",
        None,
        "Steps per epoch. Default: one pass over the data, or 100 with --synthetic.",
    )
    flags.integer(
        "batch_size",
        128,
        "Images per batch on each rank. The default is 512 for --network=mnist, and 64 for "
        "deterministic.",
    )
    flags.text(
        "optimizer", "adam", "adam, rmsprop or sgd. --network=deterministic defaults to sgd."
    )
    flags.number(
        "learning_rate",
        0.001,
        "Learning rate. --network=mnist_dropout defaults to 0.000125. mnist_dropout and cifar10 "
        "multiply the rate by the number of ranks.",
    )
    flags.number("momentum", 0.9, "Momentum of sgd. --network=deterministic defaults to 0.", high=1)
    flags.number("weight_decay", 0.0, "Weight of the L2 loss. --network=cifar10 defaults to 2e-4.")
    flags.output("model_dir", None, "Directory of checkpoints and logs, in place of --output_dir.")
    flags.output(
        "model_output_dir",
        None,
        "The SavedModel is written to the subdirectory 1/ of this directory. Default: "
        "$SM_MODEL_DIR, or else MODEL_DIR/export.",
    )
    flags.allow_prefixes()
    flags.group("Old flags")
    flags.text("model_type", None, "Same as --network. 'custom' picks the default network.")
    flags.ignored(("hosts", "current_host"), "the launcher (such as horovodrun) sets the hosts.")
    flags.ignored(("max_steps",), "it had no effect in the original. Use --num_train_steps.")
    flags.ignored(
        ("throttle_secs", "export_model_during_training"),
        "it had no effect in the original script either.",
    )
    flags.ignored(
        ("data_config", "fw_params"), "--train names the data, and the launcher sets the ranks."
    )
    flags.channel(TRAINING_CHANNELS, "train")
    run_flags.define(flags)
    flags.default(do_train=True, max_eval_steps=0, display_loss_steps=100)
    flags.alias("save_checkpoint_steps", "save_checkpoints_steps")


def resolve_flags(flags: Flags) -> None:
    """Fills unset paths from SageMaker's environment variables, and translates the old flags.

    It changes `flags` in place: --model_dir sets --output_dir, --model_type sets --network, and
    --optimizer=momentum becomes sgd. An unsupported optimizer raises `InputError`.
    """
    for name, variable in _FROM_ENVIRONMENT:
        flags[name].value = flags[name].value or os.environ.get(variable)
    flags["optimizer"].value = flags.optimizer.lower()
    if flags.optimizer == "momentum":
        flags["optimizer"].value = "sgd"
    if flags.optimizer not in ("adam", "rmsprop", "sgd"):
        raise InputError(
            f"--optimizer={flags.optimizer} is not supported. Use adam, rmsprop or sgd. The "
            "original script fell back to sgd for any other name."
        )
    copy_flag(flags, "model_dir", "output_dir")
    if (flags.model_type or "").lower() in PROGRAMS:
        flags.network = flags.network or flags.model_type.lower()
