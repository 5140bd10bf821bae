"""Loads the real `tensorflow-estimator` on TensorFlow releases that dropped it."""

import importlib
import importlib.util
import sys
import types
from collections.abc import Callable
from typing import Any

_PACKAGE = "tensorflow_estimator"
_EXPORTS = {
    "estimator": ("Estimator",),
    "model_fn": ("EstimatorSpec",),
    "mode_keys": ("ModeKeys",),
    "run_config": ("RunConfig",),
    "training": ("EvalSpec", "TrainSpec", "train_and_evaluate"),
}


def load_estimator() -> Any:
    """Returns `tf.estimator`, first putting it back if this TensorFlow has none."""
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
    tf.estimator = tf.compat.v1.estimator = estimator
    return estimator


def is_canned(estimator: Any) -> bool:
    """Whether it is one of the Estimators that TensorFlow supplies, such as `DNNClassifier`."""
    return type(estimator).__module__.startswith(f"{_PACKAGE}.python.estimator.canned")


def warm_start_settings(estimator: Any) -> Any:
    """An Estimator's `WarmStartSettings`, or None."""
    return getattr(estimator, "_warm_start_settings", None)


def change_training_specs(change: Callable[[Any, list[Any], Any], Any]) -> None:
    """From now on every Estimator trains `change(itself, its input tensors, its spec)`."""
    import tensorflow as tf

    estimator = load_estimator()
    original = estimator.Estimator._call_model_fn

    def call_model_fn(self: Any, features: Any, labels: Any, mode: str, config: Any) -> Any:
        # The model_fn may take things out of `features`.
        inputs = tf.nest.flatten([features, labels])
        spec = original(self, features, labels, mode, config)
        return change(self, inputs, spec) if mode == estimator.ModeKeys.TRAIN else spec

    estimator.Estimator._call_model_fn = call_model_fn


def _restore_export_names() -> None:
    from tensorflow.python.util import tf_export

    name = tf_export.ESTIMATOR_API_NAME = "estimator"
    for table, suffix in ((tf_export.API_ATTRS, ""), (tf_export.API_ATTRS_V1, "_v1")):
        attributes = (f"_estimator_api_names{suffix}", f"_estimator_api_constants{suffix}")
        table.setdefault(name, tf_export._Attributes(*attributes))


def _stub_distribute_coordinator() -> None:
    """Estimator asks this module only whether a `tf.distribute` cluster is to be started."""
    from tensorflow.python import distribute

    name = "tensorflow.python.distribute.estimator_training"
    if importlib.util.find_spec(name) is None:
        stub: Any = types.ModuleType(name)
        stub.should_run_distribute_coordinator = lambda config: False
        sys.modules[name] = distribute.estimator_training = stub


def _skip_package_init() -> None:
    """The package's `__init__` imports TPU modules that are gone; its core needs none."""
    spec = importlib.util.find_spec(_PACKAGE)
    if spec is None:
        raise ModuleNotFoundError(f"No module named {_PACKAGE!r}", name=_PACKAGE)
    sys.modules.setdefault(_PACKAGE, importlib.util.module_from_spec(spec))
