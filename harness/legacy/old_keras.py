"""Finds Keras 2, on which Estimator and `tf.layers` are built, and offers it as `keras`."""

import contextlib
import functools
import importlib
import importlib.metadata
import importlib.util
import inspect
import types
from pathlib import Path
from typing import Any

from harness.errors import InputError
from harness.patching import Patch, When, resolve

# Modules of Keras 2.2, whose names have gone up into their package.
_FLATTENED = {
    "backend": "common tensorflow_backend",
    "callbacks": "callbacks tensorboard_v1",
    "engine": "network topology",
    "layers": """advanced_activations convolutional convolutional_recurrent core cudnn_recurrent
        embeddings local merge noise normalization normalization_v2 pooling recurrent recurrent_v2
        wrappers""",
    "legacy": "interfaces layers",
    "utils": "multi_gpu_utils training_utils",
}
FLATTENED = {f"keras.{top}.{x}" for top, names in _FLATTENED.items() for x in names.split()}
# Where else a package's names lie today.
_ALSO = {
    "engine": ("layers", "models", "utils"),
    "layers": ("regularizers",),
    "objectives": ("losses",),
    "preprocessing": ("utils",),
    "utils": ("utils.np_utils", "utils.generic_utils"),
}
_OPTIMIZERS = ("SGD", "RMSprop", "Adagrad", "Adadelta", "Adam", "Adamax", "Nadam")
_ALIASES = {"Container": "Model", "Network": "Model"} | {x.lower(): x for x in _OPTIMIZERS}
# Where stand-alone Keras and tf.keras differed.
_DEFAULTS = {
    "Adadelta": {"learning_rate": 1.0},
    "Adagrad": {"learning_rate": 0.01, "initial_accumulator_value": 0.0},
    "Adamax": {"learning_rate": 0.002},
    "Nadam": {"learning_rate": 0.002},
}

_LAYER_NAMES = Patch(
    When.TF1,
    (
        f"tf_keras.src.engine.{x}.Layer._init_set_name.__defaults__"
        for x in ("base_layer", "base_layer_v1")
    ),
    "Once `keras.models` or `keras.optimizers` is imported, numbers the layers as stand-alone "
    "Keras did: the first is `dense_1`, and not `dense`.",
)
_OPTIMIZER_DEFAULTS = Patch(
    When.TF1,
    (f"tf_keras.optimizers.legacy.{name}.__init__.__defaults__" for name in _DEFAULTS),
    "Once `keras.models` or `keras.optimizers` is imported, gives these optimizers the default "
    "arguments of stand-alone Keras.",
)


def environment() -> dict[str, str]:
    """The variables that TensorFlow must see when it is imported."""
    if importlib.util.find_spec("tf_keras"):
        return {"TF_USE_LEGACY_KERAS": "1"}
    if not _version("keras").startswith("2."):
        release = _version("tensorflow").rpartition(".")[0]
        raise InputError(
            "this code needs Keras 2, which the 'legacy' extra brings. To add it without changing "
            f"TensorFlow, run: pip install tf-slim 'tf-keras{release and f'=={release}.*'}'"
        )
    return {}


def _version(package: str) -> str:
    distributions = importlib.metadata.packages_distributions().get(package)
    return importlib.metadata.version(distributions[0]) if distributions else ""


def is_module(name: str) -> bool:
    """Whether stand-alone Keras had this module, and tf-keras can stand in."""
    if name.partition(".")[0] != "keras" or not (spec := importlib.util.find_spec("tf_keras")):
        return False
    if name in FLATTENED or name in ("keras.objectives", "keras.legacy"):
        return True
    root, parts = Path(spec.origin or "").parent, name.split(".")[1:]
    places = (root.joinpath(*start, *parts) for start in ((), ("src",), ("api", "_v1", "keras")))
    return any(place.is_dir() or place.with_suffix(".py").is_file() for place in places)


def module(name: str, version: int) -> Any:
    """A module with the names of each part of tf-keras that stands for the old one."""
    importlib.import_module("tensorflow")
    path = name.split(".")[1:]
    paths = [path, path[:1], *(x.split(".") for x in _ALSO.get("".join(path[:1]), ()))]
    sources = []
    for parts in paths:
        for root in (f"tf_keras.api._v{version}.keras", "tf_keras.src"):
            with contextlib.suppress(ImportError):
                sources.append(importlib.import_module(".".join([root, *parts])))
    if version == 2 and path == ["optimizers"]:  # Only these take `lr` and `decay`.
        sources.insert(0, sources[0].legacy)
    if version == 1 and path[:1] in (["models"], ["optimizers"]):
        _use_stand_alone_defaults()
    made: Any = types.ModuleType(name)
    made.__path__, made.__version__ = [], "2.2.4" if version == 1 else _version("tf_keras")
    made.__all__ = [x for x in dir(sources[0]) if not x.startswith("_")]
    made.__getattr__ = functools.partial(_member, name, sources)
    return made


def _member(package: str, sources: list[Any], name: str) -> Any:
    if not name.startswith("__"):
        found = (getattr(x, y, None) for y in (_ALIASES.get(name, name), name) for x in sources)
        value = next((x for x in found if x is not None), None)
        if is_module(inner := f"{package}.{name}") and (value is None or inspect.ismodule(value)):
            return importlib.import_module(inner)
        if value is not None:
            return value
    raise AttributeError(f"module {package!r} has no attribute {name!r}")


def _use_stand_alone_defaults() -> None:
    """They are set on the classes, so that an optimizer that is named in a string has them too."""
    _LAYER_NAMES.set((False,))
    for name, defaults in _DEFAULTS.items():
        initialize = resolve(f"tf_keras.optimizers.legacy.{name}.__init__")
        known = list(inspect.signature(initialize).parameters.values())[1:-1]
        values = tuple(defaults.get(x.name, x.default) for x in known)
        _OPTIMIZER_DEFAULTS.assign(initialize, "__defaults__", values)
