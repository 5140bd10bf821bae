"""Wraps the functions of other packages, in whichever release of them a script has."""

import functools
import importlib
import importlib.machinery
import sys
from typing import Any, Callable


def internal(*names: str) -> Any:
    """Returns the first of these modules of `tensorflow.python` that exists, or else None.

    Pass several names for a module that has moved between releases.
    """
    for name in names:
        try:
            return importlib.import_module("tensorflow.python." + name)
        except ImportError:
            continue
    return None


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Sends each call of `owner.name` to `wrapper(original, *arguments, **keywords)`.

    It does nothing if this release of the package has no such function.
    """
    original = getattr(owner, name, None)
    if original is None:
        return

    @functools.wraps(original)
    def call(*arguments: Any, **keywords: Any) -> Any:
        return wrapper(original, *arguments, **keywords)

    # AutoGraph would otherwise rewrite the wrapper, when a `tf.function` calls it.
    vars(call)["autograph_info__"] = None
    setattr(owner, name, call)


def after_import(name: str, change: Callable[[], None]) -> None:
    """Calls `change` as soon as the top-level module `name` has been imported, or now if it is.

    The module is not imported early, because a script may first set variables that it reads.
    """
    if name in sys.modules:
        change()
    else:
        hook: Any = _AfterImport(name, change)
        sys.meta_path.insert(0, hook)


class _AfterImport:
    """An import hook that lets the other hooks import one module, and then calls a function."""

    def __init__(self, name: str, change: Callable[[], None]) -> None:
        self._name, self._change = name, change

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self._name:
            return None
        others = (x for x in sys.meta_path if not isinstance(x, _AfterImport))
        specs = (x.find_spec(name, path) for x in others if hasattr(x, "find_spec"))
        real = next(filter(None, specs), None)
        if real is None:
            return None
        # A script may only be asking `importlib.util.find_spec` where the module is.
        loader: Any = self
        spec = importlib.machinery.ModuleSpec(name, loader, origin=real.origin)
        spec.submodule_search_locations = real.submodule_search_locations
        return spec

    def create_module(self, spec: Any) -> None:
        return None

    def exec_module(self, placeholder: Any) -> None:
        sys.meta_path.remove(placeholder.__loader__)
        del sys.modules[self._name]
        importlib.import_module(self._name)
        self._change()
