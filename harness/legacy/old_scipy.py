"""The modules and functions that SciPy and scikit-learn have since moved or removed."""

import functools
import importlib
import pkgutil
import types
from typing import Any

_IMAGES = "harness.legacy.old_images"
_OLD_IMAGE_NAMES = "bytescale fromimage imread imresize imrotate imsave toimage"
_WINDOWS = "bartlett blackman gaussian hamming hann kaiser tukey"

# Each of these modules stands for the one that now has its functions.
MODULES = {
    "scipy.misc": "scipy.special",
    "scipy.misc.pilutil": _IMAGES,
    "scipy.sparse.linalg.dsolve.linsolve": "scipy.sparse.linalg",
    "scipy.sparse.linalg.eigen": "scipy.sparse.linalg",
    "scipy.sparse.linalg.eigen.arpack": "scipy.sparse.linalg",
    "scipy.sparse.linalg.eigen.arpack.arpack": "scipy.sparse.linalg",
    "scipy.sparse.linalg.eigen.lobpcg": "scipy.sparse.linalg",
    "scipy.sparse.linalg.dsolve": "scipy.sparse.linalg",
    "sklearn.cross_validation": "sklearn.model_selection",
    "sklearn.externals.joblib": "joblib",
    "sklearn.grid_search": "sklearn.model_selection",
}
NAMES = {
    **{f"scipy.misc.{name}": f"{_IMAGES}.{name}" for name in _OLD_IMAGE_NAMES.split()},
    **{f"scipy.signal.{name}": f"scipy.signal.windows.{name}" for name in _WINDOWS.split()},
    "scipy.integrate.cumtrapz": "scipy.integrate.cumulative_trapezoid",
    "scipy.integrate.simps": "scipy.integrate.simpson",
    "scipy.integrate.trapz": "scipy.integrate.trapezoid",
    "scipy.ndimage.imread": f"{_IMAGES}.imread",
    "scipy.signal.hanning": "scipy.signal.windows.hann",
}


def moved_module(name: str) -> Any:
    module: Any = types.ModuleType(name)
    module.__path__ = []
    module.__getattr__ = functools.partial(getattr, importlib.import_module(MODULES[name]))
    restore_names(module)
    return module


def restore_names(module: Any) -> None:
    for name, source in NAMES.items():
        package, _, member = name.rpartition(".")
        if package == module.__name__:
            vars(module).setdefault(member, pkgutil.resolve_name(source))


def restore_top_level(scipy: Any) -> None:
    """It had all of NumPy's names, and `misc` without an import of its own."""
    own = vars(scipy).get("__getattr__")

    def look_up(name: str) -> Any:
        if name == "misc":
            return importlib.import_module("scipy.misc")
        numpy = importlib.import_module("numpy")
        if own and (name in scipy.__all__ or name.startswith("_") or not hasattr(numpy, name)):
            return own(name)
        return getattr(numpy, name)

    scipy.__getattr__ = look_up


def restore_sparse(sparse: Any) -> None:
    sparse.spmatrix.A = property(lambda self: self.toarray())
    sparse.spmatrix.H = property(lambda self: self.T.conjugate())
