"""Settings of this process, most of which must precede TensorFlow's import."""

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
    """The first call decides on oneDNN, unless the user has, or TensorFlow is already imported."""
    if platform.machine() == "x86_64":
        # TensorFlow leaves oneDNN off on processors without AVX-512, where it still wins.
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", str(int(wants_onednn)))
    if launchers.detect().size > 1:
        keep_ranks_alike()
    # Shuffling reads from hundreds of files at once.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _OPEN_FILES:
        wanted = _OPEN_FILES if hard < 0 else min(_OPEN_FILES, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def stop_signals() -> list[signal.Signals]:
    """Those that ask a job to save and end. Under `nohup`, SIGHUP stays ignored."""
    hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    return [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU, *hangup]


def hide_gpus() -> None:
    """For a program that computes on the CPU. TensorFlow would take every GPU's memory."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


def compile_before_running() -> None:
    """Makes XLA compile each new shape at once, where it would first run it unfused."""
    _turn_off("TF_XLA_FLAGS", "tf_xla_enable_lazy_compilation")


def keep_ranks_alike() -> None:
    """Makes each rank's GPU add numbers in the same order, so that their weights stay equal.

    XLA would choose the kernel of each reduction, such as a gradient's norm, by timing several in
    each process. Call it before anything is compiled.
    """
    os.environ.setdefault("TF_USE_DETERMINISTIC_SEGMENT_REDUCTIONS", "1")
    if _xla_has_flag(_FUSION_AUTOTUNER):
        _turn_off("XLA_FLAGS", _FUSION_AUTOTUNER)


@functools.cache
def _xla_has_flag(name: str) -> bool:
    """XLA aborts on a flag that it does not know. The header that TensorFlow ships lists them."""
    package = importlib.machinery.PathFinder.find_spec("tensorflow")
    header = Path(package.origin or "" if package else "").parent / "include/xla/xla.pb.h"
    return header.is_file() and name.encode() in header.read_bytes()


def _turn_off(variable: str, flag: str) -> None:
    """Adds --FLAG=false to a variable of flags, unless the user has given that flag."""
    flags = os.environ.get(variable, "").strip()
    # A value that starts otherwise is the name of a file of flags.
    if flag not in flags and (flags or "--").startswith("--"):
        os.environ[variable] = f"{flags} --{flag}=false".strip()


@contextlib.contextmanager
def batch_scheduling() -> Iterator[None]:
    """Threads that start in this block wait their turn on a busy core, and do not interrupt it."""
    with contextlib.ExitStack() as stack:
        if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
            with contextlib.suppress(OSError):  # Some sandboxes refuse it.
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def uses_onednn() -> bool:
    return os.environ.get("TF_ENABLE_ONEDNN_OPTS") == "1"
