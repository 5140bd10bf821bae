"""Facts about this machine, and the process settings that must precede TensorFlow's import."""

import contextlib
import ctypes
import math
import os
import platform
import resource
from pathlib import Path

from harness.cluster.launchers import Launch

_OPEN_FILES = 4096
# glibc's mallopt parameters.
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def prepare_process() -> None:
    if platform.machine() == "x86_64":
        # TensorFlow leaves oneDNN off on processors without AVX-512, where it still wins.
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    # Shuffling reads from hundreds of files at once.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _OPEN_FILES:
        wanted = _OPEN_FILES if hard < 0 else min(_OPEN_FILES, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def keep_freed_memory() -> None:
    """Otherwise glibc returns large tensors to the kernel, and each step faults them in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        for parameter, value in ((_M_TRIM_THRESHOLD, -1), (_M_MMAP_MAX, 0), (_M_ARENA_MAX, 1)):
            mallopt(parameter, value)


def uses_onednn() -> bool:
    return os.environ.get("TF_ENABLE_ONEDNN_OPTS") == "1"


def has_bfloat16() -> bool:
    return _has_any("avx512_bf16", "amx_bf16")


def has_vnni() -> bool:
    return _has_any("avx512_vnni", "avx_vnni")


def _has_any(*features: str) -> bool:
    with contextlib.suppress(OSError):
        return not set(features).isdisjoint(Path("/proc/cpuinfo").read_text().split())
    return False


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with contextlib.suppress(OSError, ValueError):  # A container's quota, if it has one.
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores or 1, math.ceil(quota / period))
    return cores or 1


def threads_per_rank(launch: Launch) -> int:
    cores = usable_cores()
    # MPI and Slurm may have bound each rank to cores of its own. Gloo's launcher never does.
    bound = launch.launcher != "horovodrun" and cores * launch.local_size <= (os.cpu_count() or 1)
    return cores if bound else max(1, cores // launch.local_size)
