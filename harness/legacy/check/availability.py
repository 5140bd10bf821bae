"""Decides, for `--check`, whether a module or name that a script uses would exist at run time."""

import functools
import re
from collections.abc import Collection

from harness.legacy import advice, catalogue
from harness.legacy.check import installed, libraries
from harness.legacy.check.references import Reference

_COMPAT = re.compile(r"^tensorflow(?:\.compat\.v([12]))+(?=\.|$)")
_PYTHON_2 = {
    "ConfigParser": "configparser",
    "Queue": "queue",
    "StringIO": "io",
    "__builtin__": "builtins",
    "cPickle": "pickle",
    "cStringIO": "io",
    "commands": "subprocess",
    "urllib2": "urllib.request",
    "urlparse": "urllib.parse",
}
_INSTALL = {
    "distutils": "Run 'pip install setuptools', which brings it back.",
    "horovod": "Run 'python -m harness.install_horovod'.",
    "imp": "This Python dropped it. Use importlib.",
    "tf_slim": "Run 'pip install tf-slim'.",
    **{old: f"It existed only in Python 2. Use {new}." for old, new in _PYTHON_2.items()},
}


def fault(reference: Reference, own_modules: Collection[str], tf2: bool) -> str | None:
    """Returns why a name would be missing under `harness.legacy`, with a remedy, or else None.

    Args:
        reference: A name that the script imports or uses.
        own_modules: The names of the script's own modules, which are not checked here.
        tf2: Whether the script would run with --tf2.
    """
    name, package = reference.name, reference.name.partition(".")[0]
    if not package or (reference.is_import and not tf2 and catalogue.existed(name)):
        return None
    if package == "tensorflow":
        return _in_tensorflow(name, tf2)
    if package in libraries.CHECKED and package not in own_modules and installed.exists(package):
        return libraries.fault(name, reference.is_module)
    if package == "keras" and package not in own_modules:
        return libraries.in_keras(name, reference.is_module)
    if not reference.is_module or package in own_modules or installed.exists(package):
        return None
    if any(catalogue.is_within(known, name) for known in catalogue.SHIMS):
        return _absent("horovod") if package == "smdistributed" else None
    if any(catalogue.is_within(known, package) for known in catalogue.SHIMS):
        return f"{name} is not part of harness's stand-in for {package}. Install the real package."
    return _absent(package)


def _absent(package: str) -> str | None:
    remedy = _INSTALL.get(package, "Install it, or add the directory that holds it to --check.")
    return None if installed.exists(package) else f"There is no module {package}. {remedy}"


@functools.cache
def _in_tensorflow(spelled: str, tf2: bool) -> str | None:
    compat = _COMPAT.match(spelled)
    name = _COMPAT.sub("tensorflow", spelled)
    if catalogue.is_contrib(name):
        if tf2 or compat:
            return (
                "tf.contrib is only in TF1's top-level module. Use 'import tensorflow as tf', and "
                "run without --tf2."
            )
        if not catalogue.offers(name):
            return catalogue.explain(name)
        return _absent("tf_slim") if (catalogue.source(name) or "").startswith("tf_slim") else None
    if any(
        catalogue.is_within(name, x) or catalogue.is_within(x, name)
        for x in catalogue.OUTSIDE_CONTRIB
    ):
        return None
    for prefix in catalogue.prefixes(name)[:-1]:
        if remedy := advice.NAMES.get(prefix) or advice.MODULES.get(prefix):
            return f"tf{prefix.removeprefix('tensorflow')} is not available. {remedy}"
    if (catalogue.is_private_keras(name) or catalogue.keras_name(name)) and not tf2:
        return None
    if catalogue.is_private(name):
        missing = _missing(name, catalogue.new_name(name) or name)
        return missing and f"{missing} was private, and is gone. Use the public tf API instead."
    version = int(compat[1]) if compat else 2 if tf2 else 1
    if not (missing := _missing_in_api(name, version)):
        return None
    in_other = not _missing_in_api(name, 3 - version)
    if in_other and version == 1 and not compat and missing.count(".") == 1:
        return None  # At its top level, TF1's API falls back on today's.
    remedy = "Look up its successor in TensorFlow's release notes."
    if in_other:
        switch = "" if compat else f", or run {'without' if tf2 else 'with'} --tf2"
        remedy = f"Take it from tf.compat.v{3 - version}{switch}."
    return f"tf{missing.removeprefix('tensorflow')} is not in TF{version}'s API. {remedy}"


def _missing_in_api(name: str, version: int) -> str | None:
    location = catalogue.api_location(name, version)
    return location and _missing(name, location)


def _missing(name: str, location: str) -> str | None:
    following = installed.lacks(location)
    return None if following is None else name.rsplit(".", following)[0]
