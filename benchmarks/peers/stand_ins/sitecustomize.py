"""Supplies what the public programs expect of their machine, without a change to any of them.

Python imports this file as it starts, on TensorFlow 1.15 and under `harness.legacy` alike. It
imports no TensorFlow itself, and must run on Python 3.7.
"""

from __future__ import annotations

import os
import socket
import sys
from importlib.machinery import PathFinder
from typing import Any, Callable  # noqa: UP035
from unittest import mock


def _accept_any_file(module: Any) -> None:
    """Stops Keras from taking our small MNIST for a broken download."""
    module.validate_file = lambda *arguments, **options: True


def _restore_early_stopping(module: Any) -> None:
    """Puts back two hooks that left `tf.contrib.estimator` after TensorFlow 1.13."""
    for name in ("stop_if_no_decrease_hook", "stop_if_no_increase_hook"):
        setattr(module, name, getattr(sys.modules["tensorflow"].estimator.experimental, name))


# The change to make to a module once it is imported, by the end of its name.
_CHANGES: dict[str, Callable[[Any], None]] = {
    "keras.utils.data_utils": _accept_any_file,
    "keras.src.utils.data_utils": _accept_any_file,
    ".contrib.estimator": _restore_early_stopping,
}


class _Changing:
    """An import hook that makes the changes of `_CHANGES` to modules that come from files."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        change = next((x for end, x in _CHANGES.items() if name.endswith(end)), None)
        spec: Any = change and PathFinder.find_spec(name, path)
        if change and spec:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (execute(module), change(module))
        return spec


def _install() -> None:
    socket.getaddrinfo = mock.Mock(side_effect=OSError("The benchmark allows no download."))
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _Changing())
    # NVIDIA's BERT asks the driver's management library which cores are near its GPU.
    cores = sum(1 << core for core in os.sched_getaffinity(0))
    sys.modules["pynvml"] = mock.Mock(nvmlDeviceGetCpuAffinity=lambda *arguments: [cores])
    # NVIDIA's ResNet imports DALI even if it does not use it. `harness.legacy` allows that itself.
    if sys.version_info < (3, 8):  # noqa: UP036
        dali = mock.Mock(pipeline=mock.Mock(Pipeline=object))
        sys.modules.update({"nvidia": mock.Mock(dali=dali), "nvidia.dali": dali})
        sys.modules["nvidia.dali.plugin"] = dali.plugin
        sys.modules["nvidia.dali.plugin.tf"] = dali.plugin.tf


if __name__ == "sitecustomize":
    _install()
