"""What the scripts that run TF1 programs share: mocks, a block on downloads, and a graph walk.

It must run on Python 3.7.
"""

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
    """Installs the mocks. `is_original` adds those that only TensorFlow 1.15 needs."""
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
        sys.modules.update({"nvidia": mock.Mock(dali=dali), "nvidia.dali": dali})
        sys.modules["nvidia.dali.plugin"] = dali.plugin
        sys.modules["nvidia.dali.plugin.tf"] = dali.plugin.tf


def run_program(words: list[str]) -> None:
    """Runs a program as `__main__`. The first word is a script or -mMODULE; the rest are flags."""
    target = words[0]
    sys.argv, sys.path[0] = words, os.path.abspath(os.path.dirname(target))
    if target.startswith("-m"):
        runpy.run_module(target[2:], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(target, run_name="__main__")


def ancestors(ops: Any, fed: Any = ()) -> set[Any]:
    """Returns the ops that running `ops` also runs, when the tensors named in `fed` are fed."""
    seen, waiting = set(), list(ops)
    while waiting:
        op = waiting.pop()
        if op not in seen:
            seen.add(op)
            waiting += [x.op for x in op.inputs if x.name not in fed] + list(op.control_inputs)
    return seen


def _one_rank_horovod() -> None:
    """Installs a mock of Horovod with one rank. The real one no longer builds for 1.15."""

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
    for name in ("", ".keras", ".tensorflow", ".tensorflow.compression"):
        sys.modules[f"horovod{name}"] = hvd
