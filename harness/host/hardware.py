"""Detects this machine's GPUs, CPU cores and instruction sets, without importing TensorFlow."""

import contextlib
import ctypes
import functools
import math
import os
from pathlib import Path
from typing import Any

from harness.host.launchers import Launch

# The CUDA driver's attribute ids for the major and minor part of the compute capability.
_CAPABILITY_ATTRIBUTES = (75, 76)
_AMPERE = (8, 0)


def count_gpus() -> int:
    """Returns how many GPUs NVIDIA's driver shows this process, usable by TensorFlow or not."""
    return len(compute_capabilities())


def compute_capabilities() -> list[tuple[int, ...]]:
    """Returns the compute capability of each visible GPU, such as (7, 0) for a V100."""

    def ask(function: Any, *arguments: int) -> int:
        answer = ctypes.c_int(0)
        function(ctypes.byref(answer), *arguments)
        return answer.value

    with contextlib.suppress(OSError):
        driver = ctypes.CDLL("libcuda.so.1")
        if driver.cuInit(0) == 0:
            gpus = [ask(driver.cuDeviceGet, n) for n in range(ask(driver.cuDeviceGetCount))]
            read = driver.cuDeviceGetAttribute
            return [tuple(ask(read, part, gpu) for part in _CAPABILITY_ATTRIBUTES) for gpu in gpus]
    return []


def has_tf32(gpu: int) -> bool:
    """Returns whether the GPU with this index supports TensorFloat-32, and CUDA may use it.

    NVIDIA_TF32_OVERRIDE=0 forbids it.
    """
    return compute_capabilities()[gpu] >= _AMPERE and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"


def has_avx512() -> bool:
    """Returns whether the CPU has AVX-512, and ONEDNN_MAX_CPU_ISA lets oneDNN use it."""
    return _has_any("avx512bw") and _onednn_cap().partition("_")[0] not in ("SSE41", "AVX", "AVX2")


def has_bfloat16() -> bool:
    """Returns whether the CPU has bfloat16 instructions that ONEDNN_MAX_CPU_ISA lets oneDNN use."""
    is_allowed = has_avx512() and _onednn_cap() not in ("AVX512_CORE", "AVX512_CORE_VNNI")
    return is_allowed and _has_any("avx512_bf16", "amx_bf16")


def _onednn_cap() -> str:
    return os.environ.get("ONEDNN_MAX_CPU_ISA", os.environ.get("DNNL_MAX_CPU_ISA", "")).upper()


def has_vnni() -> bool:
    """Returns whether the CPU has VNNI, the instructions for int8 dot products."""
    return _has_any("avx512_vnni", "avx_vnni")


def _has_any(*features: str) -> bool:
    return not _features().isdisjoint(features)


@functools.cache
def _features() -> frozenset[str]:
    with contextlib.suppress(OSError):
        return frozenset(Path("/proc/cpuinfo").read_text().split())
    return frozenset()


def usable_cores() -> int:
    """Returns how many cores this process may use, given its CPU affinity and container quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, core_quota() or cores or 1)


def core_quota() -> int | None:
    """Returns the container's CPU quota in cores, rounded up, or None if there is no quota."""
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        return math.ceil(quota / period)
    return None


def threads_per_rank(launch: Launch) -> int:
    """Returns the number of compute threads for this rank: its share of the host's cores.

    The usable cores are divided by the number of ranks on this host, which `launch` gives. If MPI
    or Slurm has already bound each rank to separate cores, the rank uses all the cores it is bound
    to.
    """
    cores = usable_cores()
    bound = launch.may_bind_cores and cores * launch.local_size <= (os.cpu_count() or 1)
    return cores if bound else max(1, cores // launch.local_size)
