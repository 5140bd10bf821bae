"""Makes the real TPUEstimator importable, and keeps it to its code path for CPUs and GPUs."""

import importlib
import importlib.util
import inspect
import logging
import sys
import types
from collections.abc import Callable
from typing import Any

from harness.compat import tf
from harness.patching import Patch, When, within

log = logging.getLogger("tensorflow")

_ESTIMATOR = "tensorflow_estimator.python.estimator"
_MODULES = within("tensorflow.python.tpu", "session_support tpu_embedding tpu_embedding_gradient")
_OPTIMIZERS = "Adagrad Adam Ftrl Momentum ProximalAdagrad RMSProp StochasticGradientDescent"
_PARAMETERS = [f"{name}Parameters" for name in _OPTIMIZERS.split()]

_STUBS = Patch(
    When.USER_CODE,
    [
        *(f"sys.modules[{name}]" for name in _MODULES),
        *within("tensorflow.compat.v1.tpu.experimental", _PARAMETERS),
    ],
    "Supplies stubs where TensorFlow no longer has these. TPUEstimator imports them, but uses them "
    "only on a TPU.",
    is_new=True,
)
_NO_TPU = Patch(
    When.USER_CODE,
    f"{_ESTIMATOR}.tpu.tpu_estimator.TPUEstimator.__init__",
    "Ignores `use_tpu` and `export_to_tpu`, so that a TPUEstimator runs on this machine.",
)
_ONE_SHARD = Patch(
    When.USER_CODE,
    within("tensorflow.compat.v1.tpu", "CrossShardOptimizer.apply_gradients cross_replica_sum"),
    "Leaves out the sum over TPU shards. There is one shard, and only a TPU has a kernel for it.",
)


def load_estimator_api(version: int) -> Any:
    """Imports and returns the whole `tf.estimator` module, in TF1's or TF2's form (`version` 1, 2).

    It first registers stubs for the TPU modules that Estimator imports and TensorFlow has removed.
    """
    for name in _MODULES:
        if name not in sys.modules and importlib.util.find_spec(name) is None:
            _STUBS.assign(sys.modules, name, stub := types.ModuleType(name))
            for member in _PARAMETERS if name.endswith(".tpu_embedding") else ():
                setattr(stub, member, kind := type(member, (), {"__init__": _refuse_embeddings}))
                _STUBS.assign(tf.tpu.experimental, member, kind)
    return importlib.import_module(f"{_ESTIMATOR}.api._v{version}.estimator")


def _refuse_embeddings(*arguments: Any, **options: Any) -> None:
    raise NotImplementedError(
        "TPU embeddings need a TPU, which harness does not support. Use "
        "tf.feature_column.embedding_column instead."
    )


def keep_off_tpus() -> None:
    """Patches TensorFlow so that code written for a TPU runs on this machine's CPU or GPU.

    `TPUEstimator` then ignores `use_tpu`, and `CrossShardOptimizer` and `cross_replica_sum` leave
    out the sum over shards.
    """
    _NO_TPU.wrap(_initialize_without_tpu)
    _ONE_SHARD.set(
        lambda self, *arguments, **options: self._opt.apply_gradients(*arguments, **options),
        lambda x, group_assignment=None, name=None: tf.identity(x, name),
    )


def _initialize_without_tpu(original: Callable[..., None], *arguments: Any, **options: Any) -> None:
    bound = inspect.signature(original).bind(*arguments, **options)
    if bound.arguments.get("use_tpu", True):
        log.warning("use_tpu is ignored: TPUEstimator runs on this machine's CPU or GPU.")
    bound.arguments.update(use_tpu=False, export_to_tpu=False, export_to_cpu=True)
    original(*bound.args, **bound.kwargs)
