"""Builds one rank's `tf.estimator.RunConfig`: its seed, visible_device_list, XLA and AMP."""

from pathlib import Path
from typing import Any

from harness.compat import estimator, tf
from harness.host import launchers
from harness.nn.compute import Compute
from harness.nn.fusion import Fuser
from harness.training.compute_options import ComputeOptions


def session_config(
    chosen: ComputeOptions, gpu: int | None, wants_rewrites: bool = False
) -> tf.ConfigProto:
    """Returns the `ConfigProto` of a rank's sessions.

    Args:
        chosen: The rank's device, precision, XLA setting and threads.
        gpu: The index of the rank's GPU, or None on a CPU.
        wants_rewrites: Whether Grappler is to optimize the graph on a CPU.
    """
    config = tf.ConfigProto(allow_soft_placement=True, intra_op_parallelism_threads=chosen.threads)
    rewrites = config.graph_options.rewrite_options
    if chosen.device == "cpu":
        config.device_count["GPU"] = 0
        # Each op already fills the cores, and one at a time keeps memory low.
        config.inter_op_parallelism_threads = 1
        # Grappler finds nothing to gain in a tuned graph, and regroups sums in varying order.
        rewrites.disable_meta_optimizer = not wants_rewrites
        if wants_rewrites:
            rewrites.arithmetic_optimization = rewrites.OFF
        if chosen.amp_rewrite and chosen.precision == "bfloat16":
            rewrites.auto_mixed_precision_onednn_bfloat16 = rewrites.ON
        return config

    config.inter_op_parallelism_threads = max(2, chosen.threads)
    config.gpu_options.visible_device_list = str(gpu)
    config.gpu_options.allow_growth = True
    if chosen.xla:
        config.graph_options.optimizer_options.global_jit_level = tf.OptimizerOptions.ON_1
        rewrites.memory_optimization = rewrites.NO_MEM_OPT
    if chosen.amp_rewrite:
        rewrites.auto_mixed_precision = rewrites.ON
    return config


def run_config(config: tf.ConfigProto, seed: int, rank: int, scratch_dir: Path) -> Any:
    """Returns the `RunConfig` of one rank's Estimator, with the session `config`.

    The graph's seed is `seed + rank`. The harness's hooks save and log, so Estimator's own are off,
    and its `model_dir` is `scratch_dir`. With the real output directory, Estimator would resume
    from whatever the `checkpoint` file names, unverified.
    """
    return _alone(
        model_dir=str(scratch_dir),
        tf_random_seed=seed + rank,
        session_config=config,
        save_checkpoints_steps=None,
        save_checkpoints_secs=None,
        save_summary_steps=None,
        log_step_count_steps=None,
    )


def for_users_code(output_dir: Path, seed: int | None) -> Any:
    """Returns the `RunConfig` that a user's `model_fn` or `input_fn` gets as `config`.

    It describes a single worker, its `model_dir` is `output_dir`, and its `tf_random_seed` is
    `seed`.
    """
    return _alone(model_dir=str(output_dir), tf_random_seed=seed)


def _alone(**settings: Any) -> Any:
    """Returns `RunConfig(**settings)` for a single worker, with the variable TF_CONFIG hidden.

    The ranks train together through Horovod, so Estimator must not set up a cluster of its own.
    """
    with launchers.tf_config_hidden():
        return estimator.RunConfig(**settings)


def make_compute(chosen: ComputeOptions, training: bool) -> Compute:
    """Returns the `Compute` object that tells a model which dtype, device and XLA use to build for.

    Args:
        chosen: The rank's device, precision and XLA setting.
        training: Whether the graph is for training, and not for evaluation.
    """
    on_gpu = chosen.device == "gpu"
    return Compute(
        dtype=tf.float32 if chosen.amp_rewrite else tf.as_dtype(chosen.precision),
        # Evaluation is too short to repay compiling.
        fuser=Fuser(enabled=chosen.xla and training and not on_gpu),
        on_gpu=on_gpu,
        whole_graph_compiled=chosen.xla and on_gpu,
        rewritten_dtype=tf.float16 if chosen.amp_rewrite and on_gpu else None,
    )
