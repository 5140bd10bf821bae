"""Answers what an old name means today, for the import hooks and for `--check` alike."""

import difflib
import functools
import runpy
from pathlib import Path

from harness.legacy import advice
from harness.legacy.contrib import names

# Importing that package would import TensorFlow.
_MODULES = runpy.run_path(str(Path(__file__).parents[1] / "compat/_tf1_modules.py"))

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
SOURCES: dict[str, str] = {
    f"{CONTRIB}.{name}": source for name, source in (names.SOURCES | _MODULES["CONTRIB"]).items()
}


def is_within(name: str, package: str) -> bool:
    return f"{name}.".startswith(f"{package}.")


def is_contrib(name: str) -> bool:
    return is_within(name, CONTRIB)


def is_private(name: str) -> bool:
    return any(is_within(name, package) for package in _MODULES["PRIVATE_PACKAGES"])


def is_private_keras(name: str) -> bool:
    return any(
        is_within(name, module)
        for module in (*_MODULES["PRIVATE_KERAS"], *_MODULES["PRIVATE_LAYERS"])
    )


def api_location(name: str, version: int) -> str | None:
    """The installed name that a public one comes from, unless it is only added at run time."""
    if any(is_within(name, f"tensorflow.{added}") for added in _MODULES["ADDED"][version]):
        return None
    return _translate(name, _MODULES["API"][version])


def prefixes(name: str) -> list[str]:
    """The name itself, and then each package above it."""
    parts = name.split(".")
    return [".".join(parts[:count]) for count in range(len(parts), 0, -1)]


def _translate(name: str, table: dict[str, str]) -> str | None:
    known = next((prefix for prefix in prefixes(name) if prefix in table), None)
    return known and table[known] + name.removeprefix(known)


def new_name(module: str) -> str | None:
    return _translate(module, _MODULES["MOVED"])


def moved_within(package: str) -> list[str]:
    """The modules of a moved package that did not go along with it."""
    return [name for name in _MODULES["MOVED"] if name.rpartition(".")[0] == package]


def leads_to_own(name: str) -> bool:
    """Whether it is one of the lost packages above a module that we rebuild."""
    return existed(name) and any(is_within(own, name) for own in OUTSIDE_CONTRIB)


def keras_name(name: str) -> str | None:
    """For a lost module of TensorFlow's private Keras, its name in stand-alone Keras."""
    return _translate(name, _MODULES["MOVED_TO_KERAS"])


def existed(name: str) -> bool:
    """Whether it lies in a module that TensorFlow 1.15 had and today's lacks."""
    if is_contrib(name):
        return name.removeprefix(f"{CONTRIB}.").partition(".")[0] in names.PACKAGES
    if name == "nvidia" or is_within(name, "nvidia.dali"):  # NVIDIA's containers had it.
        return True
    return name.startswith("tensorflow.") and not _MODULES["GONE"].isdisjoint(prefixes(name))


def _canonical(name: str) -> str:
    """A module inside one of contrib's packages stands for that package."""
    while (inner := _translate(name, SOURCES)) and is_contrib(inner):
        name = inner
    return name


def source(name: str) -> str | None:
    """Where a name of contrib comes from. None for a package of such names."""
    canonical = _canonical(name)
    return _translate(canonical, SOURCES) or (canonical if canonical != name else None)


@functools.cache
def members(package: str) -> list[str]:
    inside = (name[len(package) + 1 :] for name in SOURCES if name.startswith(f"{package}."))
    return sorted({name.partition(".")[0] for name in inside})


def offers(name: str) -> bool:
    name = _canonical(name)
    return bool(_translate(name, SOURCES) or members(name))


def explain(name: str) -> str:
    """Why a name is missing, and what to use."""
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
