"""Turns this process's TensorFlow into the one that an old script was written for."""

import importlib
import operator
import re
import sys
import types
from typing import Any

import tensorflow

from harness.compat import (
    _tf1_cluster,
    _tf1_estimator,
    _tf1_modules,
    _tf1_names,
    keep_eager_context_off_gpus,
    tf,
)

# These are written for today's TensorFlow, and go on seeing it.
_MODERN_PACKAGES = frozenset(
    {
        "harness",
        "horovod",
        "keras",
        "tensorboard",
        "tensorflow",
        "tensorflow_estimator",
        "tensorflow_io",
        "tensorflow_probability",
        "tf2onnx",
        "tf_keras",
    }
)
_VERSION = "1.15.5"
_VERSIONS = {
    "__version__": _VERSION,
    "VERSION": _VERSION,
    "version": types.SimpleNamespace(**{**vars(tensorflow.version), "VERSION": _VERSION}),
}
# TensorFlow holds several copies of each of these namespaces.
_COMPAT_COPY = re.compile(r"tensorflow(?:\._api\.v2)?(?:\.compat\.v([12]))+")


def restore_estimator() -> None:
    """What scripts of either era need. TensorFlow's behaviour stays as it is."""
    apis = {version: _tf1_estimator.load_api(version) for version in (1, 2)}
    keep_eager_context_off_gpus()
    _tf1_estimator.keep_off_tpus(apis[1])
    _tf1_cluster.install()
    _tf1_names.restore_moved_names()
    _tf1_names.accept_retired_data_options()
    for version, api in apis.items():
        # Once imported by this name, no further copy is made.
        importlib.import_module(f"tensorflow.compat.v{version}")
        _publish(api, f"tensorflow.compat.v{version}.estimator")
    for name, module in list(sys.modules.items()):
        if copy := _COMPAT_COPY.fullmatch(name):
            module.estimator = apis[int(copy[1])]  # type: ignore[attr-defined]
    tensorflow.estimator = apis[2]
    _publish(apis[2], "tensorflow.estimator")
    sys.modules["tensorflow_estimator"].estimator = apis[1]  # type: ignore[attr-defined]


def become_tf1() -> None:
    """From here on, `import tensorflow` gives the TF1 API, with TF1's behaviour."""
    tf.disable_v2_behavior()
    _tf1_names.count_resource_variables_as_variables()
    _tf1_names.describe_every_dataset()
    _tf1_names.report_cuda_only_with_a_gpu()
    _publish(tf.estimator, "tensorflow.estimator")
    for name, value in vars(tf).items():
        if name != "compat" and f"tensorflow._api.v2.compat.v1.{name}" in sys.modules:
            _publish(value, f"tensorflow.{name}")
    keras = sys.modules[tf.keras.layers.__name__.rpartition(".")[0]]
    _publish(keras, "tensorflow.keras")
    _reunite_keras(keras)
    _reunite_layers()
    _tf1_names.accept_old_moments()
    _tf1_names.trust_output_shapes()
    _tf1_names.accept_booleans_in_attributes()
    facade = _two_faced(tensorflow, tf)
    facade.__path__ = [*tf.__path__, *tensorflow.__path__]
    facade.compat = tensorflow.compat
    facade.contrib = importlib.import_module("tensorflow.contrib")


def _reunite_keras(keras: Any) -> None:
    package = importlib.import_module("tensorflow.python.keras")
    facade = _two_faced(package, keras)
    for name in _tf1_modules.PRIVATE_KERAS:
        short = name.rpartition(".")[2]
        part = _two_faced(importlib.import_module(name), getattr(keras, short))
        setattr(facade, short, part)
    sys.modules["tensorflow.python"].keras = facade  # type: ignore[attr-defined]


def _reunite_layers() -> None:
    """tf-slim needs the private classes as they are."""
    for name, public in _tf1_modules.PRIVATE_LAYERS.items():
        package, _, short = name.rpartition(".")
        module, old = importlib.import_module(name), operator.attrgetter(public)(tf)
        facade = _two_faced(module, old, _MODERN_PACKAGES | {"tf_slim"})
        setattr(sys.modules[package], short, facade)


def _is_scripts_own(names: dict[str, Any]) -> bool:
    """Installed libraries check for the TensorFlow that they need, unless `-m` runs one."""
    started = getattr(sys.modules["__main__"].__spec__, "name", "").partition(".")[0]
    package = str(names.get("__name__")).partition(".")[0]
    is_installed = re.search("(site|dist)-packages", str(names.get("__file__")))
    return package in ("__main__", started) or not is_installed


def _two_faced(today: Any, old: Any, modern: frozenset[str] = _MODERN_PACKAGES) -> Any:
    """Replaces a module by one in which old code finds the names of `old` first."""

    def look_up(name: str) -> Any:
        names = sys._getframe(1).f_globals
        caller = str(names.get("__name__")).partition(".")[0]
        if old is tf and name in _VERSIONS and caller not in modern and _is_scripts_own(names):
            return _VERSIONS[name]
        is_old = caller not in modern and name != "__path__" and hasattr(old, name)
        return getattr(old if is_old else today, name)

    facade: Any = types.ModuleType(today.__name__, today.__doc__)
    facade.__file__, facade.__spec__ = today.__file__, today.__spec__
    facade.__all__ = [name for name in dir(old) if not name.startswith("_")]
    facade.__dir__ = lambda: sorted({*dir(old), *vars(facade)})
    facade.__getattr__ = look_up
    sys.modules[today.__name__] = facade
    return facade


def _publish(package: Any, alias: str) -> None:
    """Lets a package and its submodules be imported under another name."""
    if not isinstance(package, types.ModuleType) or "__name__" not in vars(package):
        return
    sys.modules[alias] = package
    for name, value in vars(package).items():
        if sys.modules.get(f"{package.__name__}.{name}") is value:
            _publish(value, f"{alias}.{name}")
