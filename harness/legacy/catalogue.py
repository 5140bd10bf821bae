"""Looks up what a name of TensorFlow 1.15 is today, for the import hooks and for `--check`."""

import difflib
import functools

from harness.legacy import advice
from harness.legacy.contrib import names
from harness.legacy.tf1 import modules

CONTRIB = "tensorflow.contrib"
SHIMS = {
    "dllogger": "harness.legacy.shims.dllogger",
    "dllogger.logger": "harness.legacy.shims.dllogger",
    "sagemaker_tensorflow": "harness.legacy.shims.sagemaker_tensorflow",
    "sagemaker_tensorflow.pipemode": "harness.legacy.shims.sagemaker_tensorflow",
    "smdistributed.dataparallel.tensorflow": "harness.legacy.shims.smdistributed",
}
# The removed modules outside tf.contrib that harness reimplements, each with its replacement.
OUTSIDE_CONTRIB = {
    "tensorflow.examples.tutorials.mnist.input_data": "harness.legacy.contrib.learn.mnist",
    "tensorflow.tools.graph_transforms": "harness.legacy.contrib.graph_transforms",
}
SOURCES = {f"{CONTRIB}.{name}": source for name, source in names.SOURCES.items()}


def is_within(name: str, package: str) -> bool:
    """Returns whether a dotted name is `package` itself or lies inside it."""
    return f"{name}.".startswith(f"{package}.")


def is_contrib(name: str) -> bool:
    """Returns whether a dotted name is `tensorflow.contrib` or lies inside it."""
    return is_within(name, CONTRIB)


def is_private(name: str) -> bool:
    """Returns whether a dotted name is in a private package of TensorFlow, such as its `core`."""
    return any(is_within(name, package) for package in modules.PRIVATE_PACKAGES)


def is_private_keras(name: str) -> bool:
    """Returns whether a dotted name is in one of TensorFlow's private modules of Keras or layers.

    Those are the modules, such as `tensorflow.python.keras.layers`, that harness patches to give
    old scripts the public classes, as TF1 did.
    """
    return any(
        is_within(name, module) for module in (*modules.PRIVATE_KERAS, *modules.PRIVATE_LAYERS)
    )


def api_location(name: str, version: int) -> str | None:
    """Returns the dotted name that a public name has in TensorFlow's generated API packages.

    For example, `tensorflow.train` with `version` 1 (TF1's API; 2 is TF2's) gives
    `tensorflow._api.v2.compat.v1.train`. `--check` looks for it in the installed files, without
    importing them. Returns None for a name that is only added at run time, and so is in no file.
    """
    if any(is_within(name, f"tensorflow.{added}") for added in modules.ADDED[version]):
        return None
    return _translate(name, modules.API[version])


def prefixes(name: str) -> list[str]:
    """Returns a dotted name and each package above it: `a.b.c`, `a.b`, `a`."""
    parts = name.split(".")
    return [".".join(parts[:count]) for count in range(len(parts), 0, -1)]


def _translate(name: str, table: dict[str, str]) -> str | None:
    known = next((prefix for prefix in prefixes(name) if prefix in table), None)
    return known and table[known] + name.removeprefix(known)


def new_name(module: str) -> str | None:
    """Returns today's name of a module that has moved since TensorFlow 1.15, or else None."""
    return _translate(module, modules.MOVED)


def moved_within(package: str) -> list[str]:
    """Returns the TF1 names of the modules directly inside `package` that have moved separately.

    `package` is the TF1 name of a TensorFlow package that has moved. These modules were renamed or
    went elsewhere, so they cannot be found under the package's new name.
    """
    return [name for name in modules.MOVED if name.rpartition(".")[0] == package]


def leads_to_own(name: str) -> bool:
    """Returns whether `name` is a removed TF1 package above a module that harness reimplements.

    An example is `tensorflow.examples.tutorials`. It must be importable, as an empty package, for
    scripts to reach the `mnist.input_data` below it. `tf.contrib` is not covered here.
    """
    return existed(name) and any(is_within(own, name) for own in OUTSIDE_CONTRIB)


def keras_name(name: str) -> str | None:
    """Returns the `keras.*` name for a module that `tensorflow.python.keras` has lost, or None."""
    return _translate(name, modules.MOVED_TO_KERAS)


def existed(name: str) -> bool:
    """Returns whether a dotted name lies in a module of TensorFlow 1.15 that has been removed.

    That includes the packages of `tf.contrib`, even those that harness supplies, and `nvidia.dali`.
    It does not include modules that have only moved.
    """
    if is_contrib(name):
        return name.removeprefix(f"{CONTRIB}.").partition(".")[0] in names.PACKAGES
    if name == "nvidia" or is_within(name, "nvidia.dali"):  # NVIDIA's containers had it.
        return True
    return name.startswith("tensorflow.") and not modules.GONE.isdisjoint(prefixes(name))


def _canonical(name: str) -> str:
    """Returns the public form of a dotted name in `tensorflow.contrib`, or else `name` unchanged.

    For example, `tensorflow.contrib.rnn.python.ops.rnn_cell.X` becomes `tensorflow.contrib.rnn.X`.
    """
    while (inner := _translate(name, SOURCES)) and is_contrib(inner):
        name = inner
    return name


def source(name: str) -> str | None:
    """Returns the dotted name of the object that stands in today for a `tensorflow.contrib` name.

    The object may be in harness, in tf-slim or in TensorFlow, where `tf.` means the TF1 API.
    Returns None if there is no single such object, as for a package that harness assembles name by
    name.
    """
    canonical = _canonical(name)
    return _translate(canonical, SOURCES) or (canonical if canonical != name else None)


@functools.cache
def members(package: str) -> list[str]:
    """Returns the short names that harness supplies directly inside a `tf.contrib` package.

    `package` is a full dotted name, such as `tensorflow.contrib.rnn`.
    """
    inside = (name[len(package) + 1 :] for name in SOURCES if name.startswith(f"{package}."))
    return sorted({name.partition(".")[0] for name in inside})


def offers(name: str) -> bool:
    """Returns whether harness supplies this full dotted name of `tensorflow.contrib`."""
    name = _canonical(name)
    return bool(_translate(name, SOURCES) or members(name))


def explain(name: str) -> str:
    """Returns the error message for a removed TF1 module or name, with what to use instead.

    `name` is a full dotted name that harness does not supply, such as `tensorflow.contrib.gan`.
    """
    if not is_contrib(name):
        known = next(prefix for prefix in prefixes(name) if prefix in advice.MODULES)
        return f"{name} is not available. {advice.MODULES[known]}"
    missing = next(prefix for prefix in reversed(prefixes(name)[:-1]) if not offers(prefix))
    package, _, member = _canonical(missing).rpartition(".")
    remedy = next(
        advice.CONTRIB[key]
        for prefix in prefixes(_canonical(name))
        if (key := prefix.removeprefix(CONTRIB).lstrip(".")) in advice.CONTRIB
    )
    nearest = difflib.get_close_matches(member, members(package), n=1, cutoff=0.85)
    hint = f" Did you mean {nearest[0]}?" if nearest else ""
    return f"tf{missing.removeprefix('tensorflow')} is not available.{hint} {remedy}"
