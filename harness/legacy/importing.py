"""Import hooks that answer to old module names."""

import functools
import importlib
import importlib.abc
import importlib.util
import pkgutil
import sys
import types
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

from harness.legacy import catalogue


class _Substitute(importlib.abc.Loader):
    """Python gives the importer whatever `sys.modules` holds once the loader is done."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self._make = make

    def exec_module(self, module: types.ModuleType) -> None:
        del sys.modules[module.__name__]
        sys.modules[module.__name__] = self._make()


class FirstImport(importlib.abc.MetaPathFinder):
    """Leaves the first import of a package to `load`."""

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


class OldModules(importlib.abc.MetaPathFinder):
    """`tensorflow.contrib`, and the modules that have moved."""

    def __init__(self, with_contrib: bool) -> None:
        self._with_contrib = with_contrib

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if self._with_contrib and catalogue.is_contrib(name):
            if not catalogue.offers(name):
                # With a `name`, Python would replace this message in `from package import x`.
                raise ModuleNotFoundError(catalogue.explain(name))
            return ModuleSpec(name, _Substitute(functools.partial(_offered, name)))
        if (moved := catalogue.new_name(name)) and importlib.util.find_spec(moved):
            return ModuleSpec(name, _Substitute(functools.partial(_moved, name, moved)))
        if advice := catalogue.advice_for_module(name):
            raise ModuleNotFoundError(advice)
        return None


class StandIns(importlib.abc.MetaPathFinder):
    """It is asked last, so a real package wins."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        # A real package's submodules have a path to be looked for in.
        if path or not any(catalogue.is_within(old, name) for old in catalogue.STAND_INS):
            return None
        return ModuleSpec(name, _Substitute(functools.partial(_stand_in, name)))


def _moved(old_name: str, name: str) -> Any:
    module = importlib.import_module(name)
    # `from package import x` would look for these under the package's new name.
    for stray in catalogue.moved_within(old_name):
        found = importlib.import_module(catalogue.new_name(stray) or stray)
        setattr(module, stray.rpartition(".")[2], found)
    return module


def _package(name: str) -> Any:
    return importlib.util.module_from_spec(ModuleSpec(name, None, is_package=True))


def _stand_in(name: str) -> Any:
    package = _package(name)
    if source := catalogue.STAND_INS.get(name):
        module = importlib.import_module(source)
        package.__all__ = module.__all__
        vars(package).update({member: getattr(module, member) for member in module.__all__})
    return package


def _offered(name: str) -> Any:
    """What a name in `tf.contrib` stands for."""
    source = catalogue.source(name)
    if source is None:
        package = _package(name)
        package.__all__ = [m for m in catalogue.members(name) if m != "python"]
        package.__dir__ = functools.partial(catalogue.members, name)
        package.__getattr__ = functools.partial(_member, name)
        return package
    if catalogue.is_within(source, "tf_slim") and importlib.util.find_spec("tf_slim") is None:
        raise ImportError(f"{name} needs the 'legacy' extra. Run 'pip install tf-slim'.")
    if public := source.partition("tf.")[2] if source.startswith("tf.") else "":
        return functools.reduce(getattr, public.split("."), sys.modules["tensorflow.compat.v1"])
    return pkgutil.resolve_name(source)


def _member(package: str, member: str) -> Any:
    name = f"{package}.{member}"
    if not catalogue.offers(name):
        raise AttributeError(catalogue.explain(name))
    return importlib.import_module(name) if catalogue.members(name) else _offered(name)
