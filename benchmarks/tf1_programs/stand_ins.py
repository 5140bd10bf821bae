"""What the programs expect of their machine, and no network. It also runs on Python 3.7."""

from __future__ import annotations

import importlib
import os
import runpy
import socket
import sys
import types
from typing import Any
from unittest import mock

import tensorflow as tf


def install(is_original: bool) -> None:
    socket.getaddrinfo = mock.Mock(side_effect=OSError("The comparison allows no download."))
    # Keras would take our small MNIST for a broken one.
    keras = "tensorflow.python.keras" if is_original else "tf_keras.src"
    for package in (keras, "keras")[: 1 + is_original]:
        files: Any = importlib.import_module(f"{package}.utils.data_utils")
        files.validate_file = lambda *arguments, **options: True
    cores = sum(1 << core for core in os.sched_getaffinity(0))
    sys.modules["pynvml"] = mock.Mock(nvmlDeviceGetCpuAffinity=lambda *arguments: [cores])
    if is_original:
        _one_rank_horovod()
        # Keras 2.2 may update a weight while the layers below still read it for their gradients.
        sys.modules["keras"].backend.gradients = lambda *both: tf.tuple(tf.gradients(*both))
        # These left contrib after TensorFlow 1.13.
        for name in ("stop_if_no_decrease_hook", "stop_if_no_increase_hook"):
            setattr(tf.contrib.estimator, name, getattr(tf.estimator.experimental, name))
        dali = mock.Mock(pipeline=mock.Mock(Pipeline=object))
        _add({"nvidia": mock.Mock(dali=dali), "nvidia.dali": dali})
        _add({"nvidia.dali.plugin": dali.plugin, "nvidia.dali.plugin.tf": dali.plugin.tf})


def run_program(words: list[str]) -> None:
    """The first word is a script, or -m and a module."""
    target = words[0]
    sys.argv, sys.path[0] = words, os.path.abspath(os.path.dirname(target))
    if target.startswith("-m"):
        runpy.run_module(target[2:], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(target, run_name="__main__")


def _add(modules: dict[str, Any]) -> None:
    sys.modules.update(modules)


def _one_rank_horovod() -> None:
    """Horovod no longer builds for TensorFlow 1.15."""

    def same(first: Any, *arguments: Any, **options: Any) -> Any:
        return first

    def callback(*arguments: Any, **options: Any) -> Any:
        return sys.modules["keras"].callbacks.Callback()

    hvd: Any = types.ModuleType("horovod")
    hvd.__path__, hvd.tensorflow, hvd.keras, hvd.compression = [], hvd, hvd, hvd
    hvd.init = hvd.rank = hvd.local_rank = hvd.nccl_built = lambda: 0
    hvd.size = hvd.local_size = lambda: 1
    hvd.DistributedOptimizer = hvd.allreduce = same
    hvd.BroadcastGlobalVariablesHook = lambda *arguments: tf.train.SessionRunHook()
    hvd.callbacks = mock.Mock(BroadcastGlobalVariablesCallback=callback)
    hvd.Compression = hvd.Average = hvd.Adasum = mock.Mock()
    _add({f"horovod{x}": hvd for x in ("", ".keras", ".tensorflow", ".tensorflow.compression")})
