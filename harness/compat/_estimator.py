"""Loads the real `tensorflow-estimator` on TensorFlow releases that dropped it."""

import copy
import importlib
import importlib.util
import types
from typing import Any

from harness.patching import Patch, When, within

_PACKAGE = "tensorflow_estimator"
_EXPORTS = {
    "estimator": ("Estimator",),
    "model_fn": ("EstimatorSpec",),
    "mode_keys": ("ModeKeys",),
    "run_config": ("RunConfig",),
    "training": ("EvalSpec", "TrainSpec", "train_and_evaluate"),
}
_COORDINATION = "tensorflow.python.distribute.estimator_training"

_EXPORT_NAMES = Patch(
    When.IMPORT,
    within(
        "tensorflow.python.util.tf_export",
        "ESTIMATOR_API_NAME API_ATTRS[estimator] API_ATTRS_V1[estimator]",
    ),
    "Restores the entries with which Estimator's modules register their public names. TensorFlow "
    "2.16 removed them.",
    is_new=True,
)
_COORDINATION_STUB = Patch(
    When.IMPORT,
    f"sys.modules[{_COORDINATION}]",
    "Supplies a stub where TensorFlow no longer has this module, because Estimator imports it.",
    is_new=True,
)
_EMPTY_PACKAGE = Patch(
    When.IMPORT,
    f"sys.modules[{_PACKAGE}]",
    "Skips the package's `__init__` after TensorFlow 2.15, because it imports TPU modules that are "
    "gone. Estimator's core needs none of them.",
    is_new=True,
)
_CORE_API = Patch(
    When.IMPORT,
    ["tensorflow.estimator", "tensorflow.compat.v1.estimator"],
    "Restores the core of `tf.estimator`, which TensorFlow 2.16 removed.",
    is_new=True,
)


def load_estimator() -> Any:
    """Returns `tf.estimator`, first patching it back into TensorFlow 2.16 or later.

    There it holds only the core classes, taken from the `tensorflow-estimator` package.
    """
    import tensorflow as tf

    if hasattr(tf, "estimator"):
        return tf.compat.v1.estimator

    _restore_export_names()
    _stub_distribute_coordinator()
    _skip_package_init()
    estimator: Any = types.ModuleType("tensorflow.estimator")
    for module_name, names in _EXPORTS.items():
        module = importlib.import_module(f"{_PACKAGE}.python.estimator.{module_name}")
        for name in names:
            setattr(estimator, name, getattr(module, name))
    # Horovod defines its broadcast hook only if it finds this name when it is imported.
    estimator.SessionRunHook = tf.compat.v1.train.SessionRunHook
    _CORE_API.set(estimator)
    return estimator


def is_canned(estimator: Any) -> bool:
    """Returns whether an Estimator is one that TensorFlow supplies, such as `DNNClassifier`."""
    return type(estimator).__module__.startswith(f"{_PACKAGE}.python.estimator.canned")


def warm_start_settings(estimator: Any) -> Any:
    """Returns an Estimator's `WarmStartSettings`, or None if it has none or is no Estimator."""
    return getattr(estimator, "_warm_start_settings", None)


def with_params(estimator: Any, params: Any) -> Any:
    """Returns a copy of an Estimator whose `model_fn` gets other `params`."""
    other = copy.copy(estimator)
    other._params = params
    return other


def _restore_export_names() -> None:
    from tensorflow.python.util import tf_export

    attributes = (
        tf_export._Attributes(f"_estimator_api_names{suffix}", f"_estimator_api_constants{suffix}")
        for suffix in ("", "_v1")
    )
    _EXPORT_NAMES.set("estimator", *attributes, keep_existing=True)


def _stub_distribute_coordinator() -> None:
    """Registers a stub of TensorFlow's private module `estimator_training`, if that is gone.

    Estimator imports the module. The stub has only `should_run_distribute_coordinator`, which every
    Estimator calls.
    """
    if importlib.util.find_spec(_COORDINATION) is None:
        stub: Any = types.ModuleType(_COORDINATION)
        stub.should_run_distribute_coordinator = lambda config: bool(
            getattr(config, "_distribute_coordinator_mode", None)
        )
        _COORDINATION_STUB.set(stub)


def _skip_package_init() -> None:
    spec = importlib.util.find_spec(_PACKAGE)
    if spec is None:
        raise ModuleNotFoundError(f"No module named {_PACKAGE!r}", name=_PACKAGE)
    _EMPTY_PACKAGE.set(importlib.util.module_from_spec(spec), keep_existing=True)
