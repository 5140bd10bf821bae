"""What this machine has: GPUs, cores and instruction sets."""

import contextlib
import ctypes
import functools
import math
import os
from pathlib import Path

from harness.host.launchers import Launch


def count_gpus() -> int:
    """The GPUs that NVIDIA's driver shows this process, whether TensorFlow can use them or not."""
    count = ctypes.c_int(0)
    with contextlib.suppress(OSError):
        driver = ctypes.CDLL("libcuda.so.1")
        if driver.cuInit(0) == 0:
            driver.cuDeviceGetCount(ctypes.byref(count))
    return count.value


def find_gpu_fault() -> tuple[str, str] | None:
    """For when TensorFlow finds no GPU: the cause and the remedy, if the machine has one."""
    if count_gpus():
        return (
            "this machine has a GPU, but TensorFlow cannot load CUDA's libraries",
            "Install harness with its extra 'gpu': pip install '/path/to/checkout[gpu]'.",
        )
    if Path("/dev/nvidia0").exists() and "CUDA_VISIBLE_DEVICES" not in os.environ:
        return "this machine has a GPU, but NVIDIA's driver does not start", "Check 'nvidia-smi'."
    return None


def has_avx512() -> bool:
    """That oneDNN may use."""
    return _has_any("avx512bw") and _onednn_cap().partition("_")[0] not in ("SSE41", "AVX", "AVX2")


def has_bfloat16() -> bool:
    """That oneDNN may use."""
    is_allowed = has_avx512() and _onednn_cap() not in ("AVX512_CORE", "AVX512_CORE_VNNI")
    return is_allowed and _has_any("avx512_bf16", "amx_bf16")


def _onednn_cap() -> str:
    return os.environ.get("ONEDNN_MAX_CPU_ISA", os.environ.get("DNNL_MAX_CPU_ISA", "")).upper()


def has_vnni() -> bool:
    return _has_any("avx512_vnni", "avx_vnni")


def _has_any(*features: str) -> bool:
    return not _features().isdisjoint(features)


@functools.cache
def _features() -> frozenset[str]:
    with contextlib.suppress(OSError):
        return frozenset(Path("/proc/cpuinfo").read_text().split())
    return frozenset()


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, core_quota() or cores or 1)


def core_quota() -> int | None:
    """A container's, if it has one."""
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        return math.ceil(quota / period)
    return None


def threads_per_rank(launch: Launch) -> int:
    cores = usable_cores()
    # MPI and Slurm may have bound each rank to cores of its own. Gloo's launcher never does.
    bound = launch.launcher != "horovodrun" and cores * launch.local_size <= (os.cpu_count() or 1)
    return cores if bound else max(1, cores // launch.local_size)
