"""Detects problems that would keep this machine's GPUs from training, each with its remedy."""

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
    """A problem with the GPU setup: a clause that states its `cause`, and a `remedy` sentence."""

    cause: str
    remedy: str


def require_usable(tensorflow_has_gpus: bool) -> None:
    """Raises an `InputError` if this machine has a GPU that TensorFlow cannot train on.

    Otherwise TensorFlow would silently train on the CPU, or fail later in cuDNN.

    Args:
        tensorflow_has_gpus: Whether TensorFlow lists at least one GPU.
    """
    if fault := find(tensorflow_has_gpus):
        raise InputError(f"{fault.cause}. {fault.remedy} To train on the CPU, pass --cpu.")


def find(tensorflow_has_gpus: bool) -> Fault | None:
    """Returns why TensorFlow cannot train on this machine's GPU, with a remedy, or None.

    The fault may be that CUDA's libraries do not load, that the driver shows no GPU, or that cuDNN
    is too new for the GPU. None means that the GPU is usable, that there is none, or that the user
    hid it. Call this after TensorFlow has listed its GPUs, which loads CUDA's libraries.

    Args:
        tensorflow_has_gpus: Whether TensorFlow lists at least one GPU.
    """
    return _find_unfit_cudnn() if tensorflow_has_gpus else _find_idle_gpu()


def find_hidden_peers() -> Fault | None:
    """Returns a fault if Slurm shows this task only one GPU while other tasks share its node.

    NCCL may then be unable to reach the GPUs of those tasks. Returns None otherwise.
    """
    launch, is_srun = launchers.detect(), "SLURM_STEP_NUM_TASKS" in os.environ
    if not (is_srun and hardware.count_gpus() == 1 and launch.local_size > 1):
        return None
    return Fault(
        "Slurm shows each task only one GPU, as 'srun --gpus-per-task=1' does, and NCCL may then "
        "fail to reach the other GPUs of the node",
        f"Pass --gpus-per-node={launch.local_size} to srun instead, or add --gpu-bind=none.",
    )


def _find_idle_gpu() -> Fault | None:
    """Returns the cause and remedy if this machine has a GPU that TensorFlow fails to list.

    Call it only when TensorFlow lists no GPU. It returns None if the machine has none, or if the
    user hid them all with CUDA_VISIBLE_DEVICES.
    """
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
    if not re.match(r"\s*(\d|GPU-|MIG-)", visible):
        return None
    if hardware.count_gpus():
        return Fault(
            "this machine has a GPU, but TensorFlow cannot load CUDA's libraries",
            "Install them with harness's 'gpu' extra: pip install '/path/to/checkout[gpu]'.",
        )
    if any(Path("/dev").glob("nvidia[0-9]*")):
        return Fault(
            "this machine has a GPU, but NVIDIA's driver shows none to this process",
            "Check that 'nvidia-smi' lists the GPU, and that CUDA_VISIBLE_DEVICES includes it.",
        )
    return None


def _find_unfit_cudnn() -> Fault | None:
    """Returns a fault if the installed cuDNN is too new to support this machine's oldest GPU."""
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
