"""All of `tf.estimator`, with the real TPUEstimator kept to its path for CPUs and GPUs."""

import functools
import importlib
import importlib.util
import inspect
import logging
import sys
import types
from typing import Any

from harness.compat import tf

log = logging.getLogger("tensorflow")

_PACKAGE = "tensorflow_estimator.python.estimator"
_OPTIMIZERS = (
    "Adagrad",
    "Adam",
    "Ftrl",
    "Momentum",
    "ProximalAdagrad",
    "RMSProp",
    "StochasticGradientDescent",
)


def load_api(version: int) -> Any:
    """`tf.estimator` as TensorFlow 1 or 2 had it."""
    _stub_tpu_modules()
    return importlib.import_module(f"{_PACKAGE}.api._v{version}.estimator")


def _stub_tpu_modules() -> None:
    """TPUEstimator imports these, and uses them only on a TPU."""
    parent = importlib.import_module("tensorflow.python.tpu")
    for name in ("session_support", "tpu_embedding", "tpu_embedding_gradient"):
        full_name = f"{parent.__name__}.{name}"
        if full_name not in sys.modules and importlib.util.find_spec(full_name) is None:
            sys.modules[full_name] = stub = types.ModuleType(full_name)
            setattr(parent, name, stub)
            if name == "tpu_embedding":
                for optimizer in _OPTIMIZERS:
                    kind = type(f"{optimizer}Parameters", (), {"__init__": _refuse_embeddings})
                    setattr(stub, kind.__name__, kind)
                    setattr(tf.tpu.experimental, kind.__name__, kind)


def _refuse_embeddings(*arguments: Any, **options: Any) -> None:
    raise NotImplementedError("TPU embeddings need a TPU. Use tf.feature_column.embedding_column.")


def keep_off_tpus(api: Any) -> None:
    original = api.tpu.TPUEstimator.__init__
    signature = inspect.signature(original)

    @functools.wraps(original)
    def initialize(*arguments: Any, **options: Any) -> None:
        bound = signature.bind(*arguments, **options)
        if bound.arguments.get("use_tpu", True):
            log.warning("use_tpu is ignored: TPUEstimator runs on this machine's CPU or GPU.")
        bound.arguments.update(use_tpu=False, export_to_tpu=False, export_to_cpu=True)
        original(*bound.args, **bound.kwargs)

    def apply_gradients(self: Any, *arguments: Any, **options: Any) -> Any:
        return self._opt.apply_gradients(*arguments, **options)

    api.tpu.TPUEstimator.__init__ = initialize
    # There is one shard, and only a TPU has a kernel for the sum over shards.
    tf.tpu.CrossShardOptimizer.apply_gradients = apply_gradients
    tf.tpu.cross_replica_sum = lambda x, group_assignment=None, name=None: tf.identity(x, name)
