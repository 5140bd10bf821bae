"""Chooses precision, XLA and threads from the flags, the model and the hardware.

Nothing here depends on timing, so the same command on the same machine makes the same choice.
"""

from dataclasses import dataclass
from typing import Literal

from harness.spec import GraphTraits
from harness.training.options import RunOptions, SpeedOptions

# XLA takes some seconds to compile. On a CPU, a run needs about this many FLOPs to win that back.
_MIN_FLOPS_FOR_XLA = 5e12

LossScaling = Literal["amp", "manual", "static"] | None


@dataclass(frozen=True)
class Hardware:
    """What this rank can compute with, from which its precision and other settings are chosen.

    Attributes:
        gpus: The number of GPUs that the rank may choose from.
        bfloat16: Whether the CPU has bfloat16 instructions.
        onednn: Whether TensorFlow uses oneDNN.
        threads: The rank's share of the host's cores.
        tf32: Whether the rank's GPU has TensorFloat-32.
    """

    gpus: int
    bfloat16: bool
    onednn: bool
    threads: int
    tf32: bool = False


@dataclass(frozen=True)
class ComputeOptions:
    """The device, precision, XLA setting and threads that were chosen for a rank.

    Do not rename the fields, since run manifests and logs store them by name.
    """

    device: Literal["cpu", "gpu"]
    precision: str
    # Whether float32 matmuls and convolutions round their inputs to TensorFloat-32.
    uses_tf32: bool
    # Whether TensorFlow's graph rewrite inserts the casts, rather than the model.
    amp_rewrite: bool
    loss_scaling: LossScaling
    # Whether XLA is used: for small element-wise functions on a CPU, and the whole graph on a GPU.
    xla: bool
    onednn: bool
    threads: int


def choose(
    options: RunOptions,
    hardware: Hardware,
    graph: GraphTraits,
    batch_size: int,
    model_casts: bool = True,
) -> ComputeOptions:
    """Chooses a rank's precision, loss scaling, XLA setting and number of threads.

    Args:
        options: The run's flags.
        hardware: What this rank can compute with.
        graph: The model's FLOPs for each example, and what else it has declared about its graph.
        batch_size: The examples in one rank's micro-batch.
        model_casts: Whether the model casts to `Compute.dtype` itself. Otherwise only a graph
            rewrite can lower its precision.
    """
    speed, on_gpu = options.speed, hardware.gpus > 0
    precision = "float32"
    if speed.manual_fp16:
        precision = "float16"
    elif speed.amp and speed.amp_dtype:
        precision = speed.amp_dtype
    elif speed.amp and on_gpu and model_casts:
        precision = "float16"
    elif speed.amp and not on_gpu and hardware.bfloat16 and hardware.onednn:
        precision = "bfloat16"
    is_rewritten = precision == "bfloat16" and graph.wants_rewrites
    if on_gpu and is_rewritten:  # TensorFlow rewrites a GPU's graph only to float16.
        precision = "float32"
    scaled = precision == "float16"
    dynamic: Literal["amp", "manual"] = "manual" if speed.manual_fp16 else "amp"
    wants_tf32 = (speed.amp or graph.original_used_tf32) if speed.tf32 is None else speed.tf32

    examples = batch_size * options.gradients.num_accumulation_steps * options.num_train_steps
    xla_helps = on_gpu or examples * graph.flops_per_example >= _MIN_FLOPS_FOR_XLA
    return ComputeOptions(
        device="gpu" if on_gpu else "cpu",
        precision=precision,
        uses_tf32=hardware.tf32 and wants_tf32,
        amp_rewrite=(scaled and not model_casts)
        or (speed.amp and (scaled if on_gpu else is_rewritten)),
        loss_scaling=("static" if options.gradients.static_loss_scale > 0 else dynamic)
        if scaled
        else None,
        xla=speed.force_xla or (speed.use_xla and xla_helps),
        onednn=hardware.onednn,
        threads=speed.intra_op_threads or hardware.threads,
    )


def explain(chosen: ComputeOptions, speed: SpeedOptions) -> str:
    """Returns the log line that states the chosen device, precision, XLA setting and threads.

    `speed` holds the flags that asked for them, so that the line can say why --amp or --use_xla had
    no effect.
    """
    precision = chosen.precision + (" with loss scaling" if chosen.loss_scaling else "")
    if speed.amp and chosen.precision == "float32":
        on_gpu = chosen.device == "gpu"
        reason = "needs --amp_dtype=float16 here" if on_gpu else "would not help on this processor"
        if on_gpu and speed.amp_dtype == "bfloat16":
            reason = "has no bfloat16 for this model on a GPU"
        precision += f" (--amp {reason})"
    if chosen.device == "gpu":
        precision += f"; TF32 {'on' if chosen.uses_tf32 else 'off'}"
    xla = "on" if chosen.xla else "off (too short a run to gain)" if speed.use_xla else "off"
    onednn = "on" if chosen.onednn else "off"
    return (
        f"Computing on {chosen.device.upper()} in {precision}; XLA {xla}; oneDNN {onednn}; "
        f"{chosen.threads} thread(s) a rank."
    )
