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
# The modules of TensorFlow's other packages that we rebuild.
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
    """Returns whether a dotted name lies in a private package, such as `tensorflow.core`."""
    return any(is_within(name, package) for package in modules.PRIVATE_PACKAGES)


def is_private_keras(name: str) -> bool:
    """Returns whether a name lies in a private module that we make offer the public layers."""
    return any(
        is_within(name, module) for module in (*modules.PRIVATE_KERAS, *modules.PRIVATE_LAYERS)
    )


def api_location(name: str, version: int) -> str | None:
    """Returns where a public name of TF1's or TF2's API lies in the installed files.

    Returns None for a name that is only added at run time, and so is in no file.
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
    """Returns the old names of a moved package's modules that were renamed or went elsewhere."""
    return [name for name in modules.MOVED if name.rpartition(".")[0] == package]


def leads_to_own(name: str) -> bool:
    """Returns whether a name is a removed package that contains a module which we rebuild."""
    return existed(name) and any(is_within(own, name) for own in OUTSIDE_CONTRIB)


def keras_name(name: str) -> str | None:
    """Returns the stand-alone Keras name of a module that TensorFlow's private Keras has lost."""
    return _translate(name, modules.MOVED_TO_KERAS)


def existed(name: str) -> bool:
    """Returns whether a name lies in a module that TensorFlow 1.15 had and today's lacks."""
    if is_contrib(name):
        return name.removeprefix(f"{CONTRIB}.").partition(".")[0] in names.PACKAGES
    if name == "nvidia" or is_within(name, "nvidia.dali"):  # NVIDIA's containers had it.
        return True
    return name.startswith("tensorflow.") and not modules.GONE.isdisjoint(prefixes(name))


def _canonical(name: str) -> str:
    """Shortens a long path in contrib: `rnn.python.ops.rnn_cell.X` becomes `rnn.X`."""
    while (inner := _translate(name, SOURCES)) and is_contrib(inner):
        name = inner
    return name


def source(name: str) -> str | None:
    """Returns the dotted name that supplies a name of contrib, or None for a package of contrib."""
    canonical = _canonical(name)
    return _translate(canonical, SOURCES) or (canonical if canonical != name else None)


@functools.cache
def members(package: str) -> list[str]:
    """Returns the names that we offer directly inside a package of `tensorflow.contrib`."""
    inside = (name[len(package) + 1 :] for name in SOURCES if name.startswith(f"{package}."))
    return sorted({name.partition(".")[0] for name in inside})


def offers(name: str) -> bool:
    """Returns whether we offer this dotted name of `tensorflow.contrib`."""
    name = _canonical(name)
    return bool(_translate(name, SOURCES) or members(name))


def explain(name: str) -> str:
    """Returns the error message for a name that is not available, with what to use instead."""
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
