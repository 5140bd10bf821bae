"""Sets up this process's environment variables, resource limits and scheduling.

Most of these settings take effect only if they are made before TensorFlow is imported.
"""

import contextlib
import functools
import importlib.machinery
import os
import platform
import resource
import signal
import sys
from collections.abc import Iterator
from pathlib import Path

from harness.host import launchers

_OPEN_FILES = 4096
_FUSION_AUTOTUNER = "xla_gpu_experimental_enable_fusion_autotuner"


def prepare(wants_onednn: bool = True) -> None:
    """Sets up this process for TensorFlow. Call it before importing TensorFlow.

    It turns oneDNN on or off, and raises the limit on open files. In a distributed job it also
    makes GPU reductions sum in the same order on all ranks (`keep_ranks_alike`).

    Args:
        wants_onednn: Whether to use oneDNN on x86. It is ignored if TF_ENABLE_ONEDNN_OPTS is
            already set, by the user or by an earlier call.
    """
    if platform.machine() == "x86_64":
        # TensorFlow leaves oneDNN off on CPUs without AVX-512, although it is faster there too.
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", str(int(wants_onednn)))
    if launchers.detect().size > 1:
        keep_ranks_alike()
    # Shuffling reads from hundreds of files at once.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _OPEN_FILES:
        wanted = _OPEN_FILES if hard < 0 else min(_OPEN_FILES, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def stop_signals() -> list[signal.Signals]:
    """Returns the signals that ask a job to save a checkpoint and exit.

    SIGHUP is left out if it is being ignored, as it is under `nohup`.
    """
    hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    return [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU, *hangup]


def hide_gpus() -> None:
    """Hides all GPUs from TensorFlow, so that a CPU-only program does not reserve their memory.

    It empties CUDA_VISIBLE_DEVICES, so call it before anything initializes CUDA.
    """
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


def compile_before_running() -> None:
    """Turns off XLA's lazy compilation, so that each new input shape is compiled at once.

    By default, TensorFlow first runs a new shape without XLA. This adds a flag to TF_XLA_FLAGS,
    unless the user has set that flag, so call it before importing TensorFlow.
    """
    _turn_off("TF_XLA_FLAGS", "tf_xla_enable_lazy_compilation")


def keep_ranks_alike() -> None:
    """Makes GPU reductions sum in the same order on all ranks, so that their weights stay equal.

    By default, XLA autotunes each reduction, such as a gradient's norm, separately in each process,
    and may pick different kernels. This function sets environment variables that turn that
    autotuner off, and that make segment reductions deterministic. Call it before anything is
    compiled.
    """
    os.environ.setdefault("TF_USE_DETERMINISTIC_SEGMENT_REDUCTIONS", "1")
    if _xla_has_flag(_FUSION_AUTOTUNER):
        _turn_off("XLA_FLAGS", _FUSION_AUTOTUNER)


@functools.cache
def _xla_has_flag(name: str) -> bool:
    """Returns whether this TensorFlow's XLA knows a flag, since XLA aborts on an unknown one.

    It searches a header that TensorFlow ships, so that TensorFlow need not be imported.
    """
    package = importlib.machinery.PathFinder.find_spec("tensorflow")
    header = Path(package.origin or "" if package else "").parent / "include/xla/xla.pb.h"
    return header.is_file() and name.encode() in header.read_bytes()


def _turn_off(variable: str, flag: str) -> None:
    """Appends `--<flag>=false` to the environment variable `variable`, such as XLA_FLAGS.

    It does nothing if the variable already mentions `flag`, or names a file of flags.
    """
    flags = os.environ.get(variable, "").strip()
    # A value that does not start with "--" names a file of flags, and is left alone.
    if flag not in flags and (flags or "--").startswith("--"):
        os.environ[variable] = f"{flags} --{flag}=false".strip()


@contextlib.contextmanager
def batch_scheduling() -> Iterator[None]:
    """Gives threads that start inside this `with` block Linux's SCHED_BATCH scheduling policy.

    When such a thread wakes up, it waits for its turn instead of preempting the thread that is
    computing on that core.
    """
    with contextlib.ExitStack() as stack:
        if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
            with contextlib.suppress(OSError):  # Some sandboxes refuse it.
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def uses_onednn() -> bool:
    """Returns whether TensorFlow's oneDNN kernels are turned on (TF_ENABLE_ONEDNN_OPTS=1)."""
    return os.environ.get("TF_ENABLE_ONEDNN_OPTS") == "1"
