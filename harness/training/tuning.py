"""Chooses precision, XLA and threads from the flags, the model and the hardware.

Nothing here depends on timing, so the same command on the same machine makes the same choice.
"""

from dataclasses import dataclass
from typing import Literal

from harness.bundle import Job
from harness.cli.run_flags import RunOptions

# Compiling takes some seconds, which a CPU wins back over about this much work.
_MIN_FLOPS_FOR_XLA = 5e12


@dataclass(frozen=True)
class Hardware:
    gpus: int
    bfloat16: bool
    onednn: bool
    threads: int


@dataclass(frozen=True)
class Tuning:
    device: Literal["cpu", "gpu"]
    precision: str
    # Whether TensorFlow's graph rewrite inserts the casts, rather than the model.
    amp_rewrite: bool
    loss_scaling: Literal["amp", "manual", "static"] | None
    # Fused kernels on a CPU; the whole graph on a GPU.
    xla: bool
    onednn: bool
    threads: int


def choose(
    options: RunOptions, hardware: Hardware, flops_per_micro_batch: float, job: Job | None = None
) -> Tuning:
    on_gpu = hardware.gpus > 0
    can_scale_loss = not (job and job.trains_itself)
    precision = "float32"
    if options.manual_fp16:
        precision = "float16"
    elif options.amp and options.amp_dtype:
        precision = options.amp_dtype
    elif options.amp and on_gpu and can_scale_loss:
        precision = "float16"
    elif options.amp and not on_gpu and hardware.bfloat16 and hardware.onednn:
        precision = "bfloat16"
    scaled = precision == "float16"
    dynamic: Literal["amp", "manual"] = "manual" if options.manual_fp16 else "amp"

    is_rewritten = precision == "bfloat16" and bool(job and job.wants_rewrites)
    flops = flops_per_micro_batch * options.num_accumulation_steps * options.num_train_steps
    xla_helps = on_gpu or flops >= _MIN_FLOPS_FOR_XLA
    return Tuning(
        device="gpu" if on_gpu else "cpu",
        precision=precision,
        amp_rewrite=options.amp and (scaled if on_gpu else is_rewritten),
        loss_scaling=("static" if options.static_loss_scale > 0 else dynamic) if scaled else None,
        xla=options.force_xla or (options.use_xla and xla_helps),
        onednn=hardware.onednn,
        threads=options.intra_op_threads or hardware.threads,
    )


def explain(tuning: Tuning, options: RunOptions) -> str:
    precision = tuning.precision + (" with loss scaling" if tuning.loss_scaling else "")
    if options.amp and tuning.precision == "float32":
        on_gpu = tuning.device == "gpu"
        reason = "needs loss scaling here" if on_gpu else "would not help on this processor"
        precision += f" (--amp {reason})"
    xla = "on" if tuning.xla else "off (it would not repay compiling)" if options.use_xla else "off"
    onednn = "on" if tuning.onednn else "off"
    return (
        f"Computing on {tuning.device.upper()} in {precision}; XLA {xla}; oneDNN {onednn}; "
        f"{tuning.threads} thread(s) a rank."
    )
