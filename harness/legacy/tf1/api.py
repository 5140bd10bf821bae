"""Patches TensorFlow in this process, so that an old script gets `tf.estimator` and the TF1 API."""

import importlib
import operator
import re
import sys
import types
from typing import Any

from harness.compat import keep_eager_context_off_gpus, tensorflow, tf
from harness.legacy.tf1 import cluster, modules, names, tpu
from harness.patching import Patch, When

# These packages are written for today's TensorFlow, and go on seeing it.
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

_WHOLE_ESTIMATOR = Patch(
    When.USER_CODE,
    [
        "tensorflow.estimator",
        "tensorflow.compat.*.estimator",
        "tensorflow_estimator.estimator",
        "sys.modules[tensorflow*.estimator*]",
    ],
    "Restores all of `tf.estimator`, in its TF1 and TF2 forms, as attributes and as modules that "
    "can be imported.",
    is_new=True,
)
_TF1_SUBMODULES = Patch(
    When.TF1,
    "sys.modules[tensorflow.*]",
    "Makes an import such as `tensorflow.train` or `tensorflow.keras.layers` give the TF1 module.",
)
_TF1_FACADE = Patch(
    When.TF1,
    "sys.modules[tensorflow]",
    "Replaces the module with one that gives old code the TF1 API. It looks at the calling module, "
    "so that libraries written for today's TensorFlow still get today's API and version.",
)
_PRIVATE_KERAS = Patch(
    When.TF1,
    ["tensorflow.python.keras", *modules.PRIVATE_KERAS],
    "Gives old code the classes of `tf.keras` from these modules, as TF1 did. Today they hold an "
    "older copy, which does not mix with the public classes.",
)
_PRIVATE_LAYERS = Patch(
    When.TF1,
    modules.PRIVATE_LAYERS,
    "Gives old code the public layers and RNN cells from these modules, as TF1 did. tf-slim and "
    "TensorFlow itself still get the private copies.",
)


def restore_estimator() -> None:
    """Restores all of `tf.estimator` and the private names that have moved, for TF1 or TF2 code.

    It also patches TPUEstimator to run on this machine, and keeps graph code from opening the GPUs
    before a session does. Eager execution and TF2's other behavior stay as they are.
    """
    apis = {version: tpu.load_estimator_api(version) for version in (1, 2)}
    keep_eager_context_off_gpus()
    tpu.keep_off_tpus()
    cluster.install()
    names.restore_moved_names()
    for version, api in apis.items():
        # Once it has been imported by this name, no further copy is made.
        importlib.import_module(f"tensorflow.compat.v{version}")
        _publish(_WHOLE_ESTIMATOR, api, f"tensorflow.compat.v{version}.estimator")
    for name, module in list(sys.modules.items()):
        if copy := _COMPAT_COPY.fullmatch(name):
            _WHOLE_ESTIMATOR.assign(module, "estimator", apis[int(copy[1])])
    _WHOLE_ESTIMATOR.assign(tensorflow, "estimator", apis[2])
    _publish(_WHOLE_ESTIMATOR, apis[2], "tensorflow.estimator")
    _WHOLE_ESTIMATOR.assign(sys.modules["tensorflow_estimator"], "estimator", apis[1])


def become_tf1() -> None:
    """Makes `import tensorflow` give the TF1 API, with TF1's behavior, from now on.

    It calls `tf.disable_v2_behavior`, and adds `tf.contrib`. Libraries that are written for today's
    TensorFlow, such as Keras and Horovod, still see today's API.
    """
    tf.disable_v2_behavior()
    _publish(_TF1_SUBMODULES, tf.estimator, "tensorflow.estimator")
    for name, value in vars(tf).items():
        if name != "compat" and f"tensorflow._api.v2.compat.v1.{name}" in sys.modules:
            _publish(_TF1_SUBMODULES, value, f"tensorflow.{name}")
    keras = sys.modules[tf.keras.layers.__name__.rpartition(".")[0]]
    _publish(_TF1_SUBMODULES, keras, "tensorflow.keras")
    for name in _PRIVATE_KERAS.targets:
        part = name.partition(".keras.")[2]
        _put_facade(_PRIVATE_KERAS, name, getattr(keras, part) if part else keras)
    for name, public in modules.PRIVATE_LAYERS.items():
        old = operator.attrgetter(public)(tf)
        _put_facade(_PRIVATE_LAYERS, name, old, _MODERN_PACKAGES | {"tf_slim"})
    names.restore_tf1_behavior()
    facade = _facade(tensorflow, tf, _MODERN_PACKAGES)
    facade.__path__ = [*tf.__path__, *tensorflow.__path__]
    facade.compat = tensorflow.compat
    _TF1_FACADE.set(facade)
    facade.contrib = importlib.import_module("tensorflow.contrib")


def _put_facade(
    patch: Patch, name: str, old: Any, modern: frozenset[str] = _MODERN_PACKAGES
) -> None:
    """Replaces the module `name` with a stand-in whose attributes depend on who asks for them.

    Args:
        patch: The `Patch` that records the change, in `sys.modules` and in the parent package.
        name: The dotted name of one of TensorFlow's modules.
        old: The module whose attributes old code gets instead, where it has them.
        modern: The top-level packages whose code still gets the real module's attributes.
    """
    package, _, member = name.rpartition(".")
    facade = _facade(importlib.import_module(name), old, modern)
    patch.assign(sys.modules, name, facade)
    patch.assign(sys.modules[package], member, facade)


def _is_scripts_own(variables: dict[str, Any]) -> bool:
    """Returns whether the module whose globals are `variables` is the user's, and not a library.

    Only the user's code is told that TensorFlow's version is 1.15. Libraries in site-packages must
    see the real version, because they check that it is new enough. A package that `-m` runs counts
    as the user's, even if it is installed.
    """
    started = getattr(sys.modules["__main__"].__spec__, "name", "").partition(".")[0]
    package = str(variables.get("__name__")).partition(".")[0]
    is_installed = re.search("(site|dist)-packages", str(variables.get("__file__")))
    return package in ("__main__", started) or not is_installed


def _facade(today: Any, old: Any, modern: frozenset[str]) -> Any:
    """Returns a stand-in for the module `today`, whose attributes depend on who asks for them.

    Code in the top-level packages that `modern` names gets the attributes of `today`. Other code
    gets those of the module `old`, such as `tf.compat.v1`, and those of `today` where `old` lacks
    one.
    """

    def look_up(name: str) -> Any:
        variables = sys._getframe(1).f_globals
        is_old_code = str(variables.get("__name__")).partition(".")[0] not in modern
        if old is tf and name in _VERSIONS and is_old_code and _is_scripts_own(variables):
            return _VERSIONS[name]
        is_old = is_old_code and name != "__path__" and hasattr(old, name)
        return getattr(old if is_old else today, name)

    facade: Any = types.ModuleType(today.__name__, today.__doc__)
    facade.__file__, facade.__spec__ = today.__file__, today.__spec__
    facade.__all__ = [name for name in dir(old) if not name.startswith("_")]
    facade.__dir__ = lambda: sorted({*dir(old), *vars(facade)})
    facade.__getattr__ = look_up
    return facade


def _publish(patch: Patch, package: Any, alias: str) -> None:
    """Adds the module `package` and its loaded submodules to `sys.modules` under the name `alias`.

    They can then be imported by that name. `patch` is the `Patch` that records the change.
    """
    if not isinstance(package, types.ModuleType) or "__name__" not in vars(package):
        return
    patch.assign(sys.modules, alias, package)
    for name, value in vars(package).items():
        if sys.modules.get(f"{package.__name__}.{name}") is value:
            _publish(patch, value, f"{alias}.{name}")
