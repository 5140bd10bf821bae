"""Settings of this process, most of which must precede TensorFlow's import."""

import ctypes
import os
import platform
import resource
import signal

_OPEN_FILES = 4096
# glibc's mallopt parameters.
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def prepare(wants_onednn: bool = True) -> None:
    """The first call decides on oneDNN, unless the user has, or TensorFlow is already imported."""
    if platform.machine() == "x86_64":
        # TensorFlow leaves oneDNN off on processors without AVX-512, where it still wins.
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", str(int(wants_onednn)))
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
    flags, name = os.environ.get("TF_XLA_FLAGS", "--"), "--tf_xla_enable_lazy_compilation"
    # A value that starts otherwise is the name of a file of flags.
    if name not in flags and (flags.strip() or "--").startswith("--"):
        os.environ["TF_XLA_FLAGS"] = f"{os.environ.get('TF_XLA_FLAGS', '')} {name}=false".strip()


def keep_freed_memory() -> None:
    """Otherwise glibc returns large tensors to the kernel, and each step faults them in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        for parameter, value in ((_M_TRIM_THRESHOLD, -1), (_M_MMAP_MAX, 0), (_M_ARENA_MAX, 1)):
            mallopt(parameter, value)


def uses_onednn() -> bool:
    return os.environ.get("TF_ENABLE_ONEDNN_OPTS") == "1"
