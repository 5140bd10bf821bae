"""Import hooks that supply modules under their old names, and patch libraries as they load."""

import functools
import importlib
import importlib.abc
import importlib.util
import pkgutil
import sys
import types
from collections.abc import Callable, Mapping
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

from harness.legacy import catalogue, guards
from harness.legacy.absent import AbsentModule
from harness.patching import Patch, When

_OLD_MEMBERS = Patch(
    When.LEGACY,
    ["tensorflow.python.trackable.*", "tensorflow_estimator.python.estimator.keras"],
    "When a moved package is imported by its old name, gives it the submodules that it had then.",
    is_new=True,
)


class _Substitute(importlib.abc.Loader):
    """A module loader that gives the importer whatever object `make` returns.

    It relies on Python returning what `sys.modules` holds once a loader has finished.
    """

    def __init__(self, make: Callable[[], Any]) -> None:
        self._make = make

    def exec_module(self, module: types.ModuleType) -> None:
        del sys.modules[module.__name__]
        sys.modules[module.__name__] = self._make()


class FirstImport(importlib.abc.MetaPathFinder):
    """An import hook that calls `load()` in place of the first import of the package `package`.

    `load` must import the real package itself, and may then patch it. The importer gets whatever
    `sys.modules` then holds under that name.
    """

    def __init__(self, package: str, load: Callable[[], None]) -> None:
        self._package, self._load, self._waiting = package, load, True

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name) if self._waiting and name == self._package else None
        if spec:
            spec.loader = _Substitute(self._make)
        return spec

    def _make(self) -> Any:
        self._waiting = False
        self._load()
        return sys.modules[self._package]


class Contrib(importlib.abc.MetaPathFinder):
    """An import hook that supplies harness's stand-ins for `tensorflow.contrib` and its modules.

    A package of TF1's contrib that has no stand-in is imported as a placeholder that fails when it
    is used. Inside a `try` with a fallback, its import raises `ModuleNotFoundError` instead.
    """

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if not catalogue.is_contrib(name):
            return None
        if not catalogue.offers(name):
            return _absent(name)
        return ModuleSpec(name, _Substitute(functools.partial(_offered, name)))


class OldModules(importlib.abc.MetaPathFinder):
    """An import hook that supplies TensorFlow's modules under the names that they had in TF1.

    It gives the module from its new location, or harness's reimplementation of a removed one, such
    as the MNIST tutorial's `input_data`.
    """

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if (moved := catalogue.new_name(name)) and importlib.util.find_spec(moved):
            return ModuleSpec(name, _Substitute(functools.partial(_moved, name, moved)))
        if name in catalogue.OUTSIDE_CONTRIB or catalogue.leads_to_own(name):
            return ModuleSpec(name, _Substitute(functools.partial(_rebuilt, name)))
        if public := catalogue.keras_name(name):
            return ModuleSpec(name, _Substitute(lambda: importlib.import_module(public)))
        return None


class GoneModules(importlib.abc.MetaPathFinder):
    """An import hook that supplies, for a removed TF1 module, a placeholder that fails when used.

    Inside a `try` with a fallback, the import raises `ModuleNotFoundError` instead. The hook must
    come last in `sys.meta_path`, so that a module which does exist is found first.
    """

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name == "nvidia":  # Libraries look in it for CUDA, and must find it empty.
            return ModuleSpec(name, None, is_package=True)
        return _absent(name) if catalogue.existed(name) and not catalogue.is_contrib(name) else None


class AfterImport(importlib.abc.MetaPathFinder):
    """An import hook that passes a module to a function, to patch it, right after its first import.

    Args:
        changes: Maps a module's name to its function. For a module that is already imported, the
            constructor calls the function at once.
    """

    def __init__(self, changes: Mapping[str, Callable[[Any], None]]) -> None:
        self._waiting = dict(changes)
        for name in changes.keys() & sys.modules.keys():
            self._waiting.pop(name)(sys.modules[name])

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in self._waiting else None
        if spec:
            spec.loader = _Substitute(functools.partial(self._load, name))
        return spec

    def _load(self, name: str) -> Any:
        change = self._waiting.pop(name)
        change(module := importlib.import_module(name))
        return module


class Renamed(importlib.abc.MetaPathFinder):
    """An import hook that supplies `make(name)` for each module name for which `has` is true."""

    def __init__(self, has: Callable[[str], object], make: Callable[[str], Any]) -> None:
        self._has, self._make = has, make

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if not self._has(name):
            return None
        return ModuleSpec(name, _Substitute(functools.partial(self._make, name)))


class Shims(importlib.abc.MetaPathFinder):
    """An import hook for harness's stand-ins for packages such as `dllogger` and `smdistributed`.

    It goes last in `sys.meta_path`, so that a real package is used if it is installed.
    """

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        # A real package's submodules have a path to be looked for in.
        if path or not any(catalogue.is_within(old, name) for old in catalogue.SHIMS):
            return None
        return ModuleSpec(name, _Substitute(functools.partial(_shim, name)))


def _absent(name: str) -> ModuleSpec:
    explanation = catalogue.explain(name)
    if not catalogue.existed(name) or guards.site().is_guarded:
        # With a `name`, Python would replace this message in `from package import x`.
        raise ModuleNotFoundError(explanation)
    return ModuleSpec(name, _Substitute(functools.partial(AbsentModule, name, explanation)))


def _rebuilt(name: str) -> Any:
    source = catalogue.OUTSIDE_CONTRIB.get(name)
    return importlib.import_module(source) if source else _package(name)


def _moved(old_name: str, name: str) -> Any:
    module = importlib.import_module(name)
    # `from package import x` would look for these under the package's new name.
    for stray in catalogue.moved_within(old_name):
        found = importlib.import_module(catalogue.new_name(stray) or stray)
        _OLD_MEMBERS.assign(module, stray.rpartition(".")[2], found)
    return module


def _package(name: str) -> Any:
    return importlib.util.module_from_spec(ModuleSpec(name, None, is_package=True))


def _shim(name: str) -> Any:
    package = _package(name)
    if source := catalogue.SHIMS.get(name):
        module = importlib.import_module(source)
        package.__all__ = [member for member in module.__all__ if not member.startswith("_")]
        package.__getattr__ = functools.partial(getattr, module)
    return package


def _offered(name: str) -> Any:
    """Returns the module, class or function that harness supplies for a `tensorflow.contrib` name.

    For a package, it builds a module that looks up its members on demand. Raises `ImportError` if
    the name needs tf-slim, and that is not installed.
    """
    source = catalogue.source(name)
    if source is None:
        package = _package(name)
        package.__all__ = [m for m in catalogue.members(name) if m != "python"]
        package.__dir__ = functools.partial(catalogue.members, name)
        package.__getattr__ = functools.partial(_member, name)
        return package
    if catalogue.is_within(source, "tf_slim") and importlib.util.find_spec("tf_slim") is None:
        raise ImportError(
            f"{name} needs tf-slim, which is not installed. Run 'pip install tf-slim'."
        )
    if public := source.partition("tf.")[2] if source.startswith("tf.") else "":
        return functools.reduce(getattr, public.split("."), sys.modules["tensorflow.compat.v1"])
    return pkgutil.resolve_name(source)


def _member(package: str, member: str) -> Any:
    name = f"{package}.{member}"
    if catalogue.offers(name):
        return importlib.import_module(name) if catalogue.members(name) else _offered(name)
    if not member.startswith("__") and catalogue.existed(name):
        site = guards.site()
        is_package = package == catalogue.CONTRIB
        if site.is_attribute and not site.is_guarded and (is_package or site.is_base_class):
            return AbsentModule(name, catalogue.explain(name))
    raise AttributeError(catalogue.explain(name))
