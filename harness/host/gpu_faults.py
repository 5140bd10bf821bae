"""Finds what would keep this machine's GPUs from training. Each fault comes with its remedy."""

import contextlib
import ctypes
import os
import re
from pathlib import Path
from typing import NamedTuple

from harness.errors import InputError
from harness.host import hardware, launchers

# cuDNN 9.11 dropped every GPU before Turing, among them the V100 and the P100.
_CUDNN_WITHOUT_VOLTA, _TURING = 91100, (7, 5)


class Fault(NamedTuple):
    """A clause that says what is wrong, and a sentence that says what to do."""

    cause: str
    remedy: str


def require_usable(tensorflow_has_gpus: bool) -> None:
    """Refuses to train where TensorFlow would leave a GPU idle, or fail on it later."""
    if fault := find(tensorflow_has_gpus):
        raise InputError(f"{fault.cause}. {fault.remedy} To train on the CPU, give --cpu.")


def find(tensorflow_has_gpus: bool) -> Fault | None:
    """Call it once TensorFlow has looked for GPUs, and so has loaded CUDA's libraries."""
    return _find_unfit_cudnn() if tensorflow_has_gpus else _find_idle_gpu()


def find_hidden_peers() -> Fault | None:
    """Whether Slurm shows this task only its own GPU, though others run on the same node."""
    launch, is_srun = launchers.detect(), "SLURM_STEP_NUM_TASKS" in os.environ
    if not (is_srun and hardware.count_gpus() == 1 and launch.local_size > 1):
        return None
    return Fault(
        "Slurm shows each task only one GPU, as 'srun --gpus-per-task=1' does, and NCCL may then "
        "fail to reach the other GPUs of the node",
        f"Give --gpus-per-node={launch.local_size} instead, or add --gpu-bind=none.",
    )


def _find_idle_gpu() -> Fault | None:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
    if not re.match(r"\s*(\d|GPU-|MIG-)", visible):
        return None
    if hardware.count_gpus():
        return Fault(
            "this machine has a GPU, but TensorFlow cannot load CUDA's libraries",
            "Install harness with its extra 'gpu': pip install '/path/to/checkout[gpu]'.",
        )
    if any(Path("/dev").glob("nvidia[0-9]*")):
        return Fault(
            "this machine has a GPU, but NVIDIA's driver shows none to this process",
            "Check 'nvidia-smi' and CUDA_VISIBLE_DEVICES.",
        )
    return None


def _find_unfit_cudnn() -> Fault | None:
    oldest = min(hardware.compute_capabilities(), default=_TURING)
    with contextlib.suppress(OSError):
        if oldest < _TURING:
            version = ctypes.CDLL("libcudnn.so.9").cudnnGetVersion()
            if version >= _CUDNN_WITHOUT_VOLTA:
                return Fault(
                    f"cuDNN 9.{version // 100 % 100} does not support this GPU, whose compute "
                    f"capability is {oldest[0]}.{oldest[1]}",
                    "Run \"pip install 'nvidia-cudnn-cu12<9.11'\".",
                )
    return None
