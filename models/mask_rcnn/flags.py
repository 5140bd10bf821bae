"""The flags of `harness.mask_rcnn`, which accepts those of NVIDIA's `mask_rcnn_main.py`."""

import logging
import re

from harness.checkpoints.saved_config import SavedConfig
from harness.cli.flagset import (
    EVALUATION_CHANNELS,
    TRAINING_CHANNELS,
    Flags,
    FlagSet,
    copy_flag,
    set_if_unset,
)
from harness.errors import InputError
from harness.models.detection import records
from harness.models.mask_rcnn import config
from harness.training import run_flags, warm_up

log = logging.getLogger(__name__)


def define_flags(flags: FlagSet) -> None:
    """Defines all flags of `harness.mask_rcnn`, including the shared training flags."""
    flags.group("Mask R-CNN")
    flags.choice(
        "mode",
        "train_and_eval",
        ("train_and_eval", "train", "eval"),
        "Whether to train, evaluate or both.",
    )
    flags.output(
        "model_dir", None, "Directory for checkpoints and events. Training resumes from it."
    )
    flags.text(
        "checkpoint", None, "Initial weights: a ResNet's or a whole Mask R-CNN's checkpoint."
    )
    flags.text(
        "skip_checkpoint_variables",
        None,
        "Regular expression for variables not to load from --checkpoint.",
    )
    flags.output_file(
        "log_path", "mrcnn.json", "DLLogger JSON file, relative to the working directory."
    )
    flags.group("Data")
    flags.text("training_file_pattern", None, "Training records: files, patterns or directories.")
    flags.text(
        "validation_file_pattern", None, "Evaluation records: files, patterns or directories."
    )
    flags.input_file(
        "val_json_file",
        "COCO instances file to evaluate against. Default: the records' annotations.",
    )
    flags.switch(
        "include_groundtruth_in_features",
        False,
        "Ignore --val_json_file, and evaluate against the records.",
    )
    flags.input_file("label_map_path", "Class names. Default: label_map.pbtxt beside the records.")
    flags.integer("train_batch_size", 2, "Images per training batch on each rank.")
    flags.integer("eval_batch_size", 8, "Images per evaluation batch on each rank.")
    flags.integer("eval_samples", 5000, "Evaluate at most this many records.")
    flags.switch("use_fake_data", False, "Repeat the first training batch, for benchmarks.")
    flags.switch("visualize_images_summary", True, "Draw some evaluated images for TensorBoard.")
    records.define_flags(flags)
    flags.group("Training")
    flags.integer("num_steps_per_eval", 2500, "Steps from one evaluation to the next.")
    flags.switch("eval_after_training", True, "With --mode=train, evaluate at the end.")
    flags.number("init_learning_rate", 0.0025, "Learning rate after the warm-up.")
    flags.number("warmup_learning_rate", 0.0, "Learning rate at step 0.")
    flags.integer(
        "warmup_steps",
        1000,
        "Steps of learning-rate warm-up. If this is unset and training lasts at most 1,000 steps, "
        "the warm-up takes a tenth of the training.",
        low=0,
    )
    flags.text(
        "learning_rate_steps", "480000,640000", "Steps after which the learning rate decays."
    )
    flags.text(
        "learning_rate_decay_levels",
        "0.1,0.01",
        "Factor on --init_learning_rate after each of --learning_rate_steps.",
    )
    flags.number("momentum", 0.9, "Momentum of the optimizer.", high=1)
    flags.number("l2_weight_decay", 1e-4, "Weight of the L2 loss on the kernels.")
    flags.number(
        "global_gradient_clip_ratio",
        -1,
        "Clip gradients to this global norm, if it is above 0.",
        low=-1e9,
    )
    flags.switch("finetune_bn", False, "Train the batch norms of the backbone's last three stages.")
    flags.switch(
        "train_whole_backbone",
        None,
        "Train the backbone's stem, its first stage and all its batch norms too. Default: only if "
        "the run began with no --checkpoint.",
    )
    flags.group("Model")
    config.define_flags(flags)
    flags.channel(TRAINING_CHANNELS, "training_file_pattern")
    flags.channel(EVALUATION_CHANNELS, "validation_file_pattern")
    run_flags.define(flags)
    flags.default(num_train_steps=938240, save_checkpoints_steps=2500, display_loss_steps=5)
    flags.default(use_xla=False, init_loss_scale=2**12, loss_scale_window=2000)
    for old_name, name in (
        ("total_steps", "num_train_steps"),
        ("xla", "use_xla"),
        ("use_amp", "amp"),
    ):
        flags.alias(old_name, name)
    flags.group("Old flags")
    flags.switch("use_tf_distributed", False, "Not supported; start the ranks with horovodrun.")
    flags.ignored(
        ("use_custom_box_proposals_op",), "standard TensorFlow ops compute the proposals."
    )
    flags.ignored(("allow_xla_at_inference",), "--xla applies to evaluation too.")
    flags.ignored(("report_frequency",), "metrics are computed once, after all ranks finish.")
    flags.ignored(("data_dir",), "use --training_file_pattern and --validation_file_pattern.")


def resolve_flags(flags: Flags) -> None:
    """Sets the shared training flags from Mask R-CNN's own, in place.

    For example, --mode sets --do_train and --do_eval. Invalid flags raise `InputError`.
    """
    if flags.use_tf_distributed:
        raise InputError(
            "--use_tf_distributed is not supported. Remove the flag, and launch with horovodrun to "
            "train on several GPUs."
        )
    copy_flag(flags, "model_dir", "output_dir")
    copy_flag(flags, "checkpoint", "init_checkpoint")
    if not flags.output_dir:
        raise InputError("--model_dir is required. Name a directory for checkpoints and events.")
    trains, evaluates = flags.mode != "eval", flags.mode != "train" or flags.eval_after_training
    if flags.mode == "train" and not (
        flags.validation_file_pattern or flags["eval_after_training"].present
    ):
        log.info("There is no --validation_file_pattern, so nothing is evaluated.")
        evaluates = False
    evaluates &= not (trains and flags.benchmark)
    set_if_unset(flags, do_train=trains, do_eval=evaluates, dllog_path=flags.log_path)
    set_if_unset(flags, max_eval_steps=-(-flags.eval_samples // flags.eval_batch_size))
    if flags.mode == "train_and_eval" and flags.do_eval:
        cycle = flags.num_steps_per_eval
        set_if_unset(flags, eval_every_steps=cycle, save_checkpoints_steps=cycle)
    warm_up.fit_to_run(flags, "warmup_steps", flags.num_train_steps)
    set_if_unset(flags, train_whole_backbone=_has_random_backbone(flags))
    try:
        re.compile(flags.skip_checkpoint_variables or "")
    except re.error as error:
        raise InputError(
            f"--skip_checkpoint_variables is not a valid regular expression: {error}. Correct the "
            "pattern."
        ) from None


def _has_random_backbone(flags: Flags) -> bool:
    """Returns whether the run's backbone began with random weights, and so must not be frozen.

    The result is the default of --train_whole_backbone. A new run's backbone is random if there is
    no initial checkpoint, and a resumed run keeps the value that it recorded for that flag. A
    benchmark counts as pretrained, so that it times the usual job with frozen layers.
    """
    if flags.benchmark:
        return False
    saved = SavedConfig(flags)
    if saved.has_run:
        return bool(saved.recorded_flag("train_whole_backbone"))
    return not flags.init_checkpoint


def decay(flags: Flags) -> tuple[tuple[int, ...], tuple[float, ...]]:
    """Returns the steps after which the learning rate decays, and the rate after each of them."""
    steps, levels = (
        config.numbers(x, getattr(flags, x))
        for x in ("learning_rate_steps", "learning_rate_decay_levels")
    )
    if len(steps) != len(levels) or list(steps) != sorted(steps):
        raise InputError(
            f"--learning_rate_steps={flags.learning_rate_steps} must be in increasing order, and "
            "have as many entries as "
            f"--learning_rate_decay_levels={flags.learning_rate_decay_levels}. Pass one level for "
            "each step."
        )
    return tuple(map(int, steps)), tuple(level * flags.init_learning_rate for level in levels)
