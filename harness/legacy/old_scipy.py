"""Restores the modules and functions that SciPy and scikit-learn have moved or removed."""

import functools
import importlib
import pkgutil
import types
from typing import Any

from harness.patching import Patch, When, within

_IMAGES = "harness.legacy.old_images"
_OLD_IMAGE_NAMES = "bytescale fromimage imread imresize imrotate imsave toimage"
_WINDOWS = "bartlett blackman gaussian hamming hann kaiser tukey"

# Each old module, with the one that now has its functions.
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

# Each module has a patch of its own, because applying a patch imports all of its targets.
_OLD_NAMES = {
    module: Patch(
        When.LEGACY,
        (name for name in NAMES if name.startswith(f"{module}.")),
        "Restores what SciPy has renamed, moved or removed.",
        is_new=True,
    )
    for module in within("scipy", "integrate ndimage signal")
}
_TOP_LEVEL = Patch(
    When.LEGACY,
    "scipy.__getattr__",
    "Offers NumPy's names in `scipy`, and `scipy.misc` without an import, as SciPy once did.",
    is_new=True,
)
_SPARSE = Patch(
    When.LEGACY,
    within("scipy.sparse.spmatrix", "A H"),
    "Restores the properties that give a sparse matrix as an array, and its conjugate transpose.",
    is_new=True,
)


def moved_module(name: str) -> Any:
    """Returns a stand-in for a removed module of SciPy or scikit-learn, such as `scipy.misc`.

    `name` is a key of `MODULES`. The stand-in forwards attributes to the module's successor, and
    also has the functions that `NAMES` lists for it.
    """
    module: Any = types.ModuleType(name)
    module.__path__ = []
    module.__getattr__ = functools.partial(getattr, importlib.import_module(MODULES[name]))
    for old, source in NAMES.items():
        if old.rpartition(".")[0] == name:
            setattr(module, old.rpartition(".")[2], pkgutil.resolve_name(source))
    return module


def restore_names(module: Any) -> None:
    """Adds its removed functions back to `scipy.integrate`, `scipy.ndimage` or `scipy.signal`.

    `module` is the imported module. `NAMES` maps each old name to the function that replaces it.
    """
    patch = _OLD_NAMES[module.__name__]
    patch.set(*(pkgutil.resolve_name(NAMES[name]) for name in patch.targets), keep_existing=True)


def restore_top_level(scipy: Any) -> None:
    """Patches the module `scipy` to offer NumPy's names again, and `misc` without an import."""
    own = vars(scipy).get("__getattr__")

    def look_up(name: str) -> Any:
        if name == "misc":
            return importlib.import_module("scipy.misc")
        numpy = importlib.import_module("numpy")
        if own and (name in scipy.__all__ or name.startswith("_") or not hasattr(numpy, name)):
            return own(name)
        return getattr(numpy, name)

    _TOP_LEVEL.set(look_up)


def restore_sparse(sparse: Any) -> None:
    """Restores the properties `A` and `H` of SciPy's sparse matrices."""
    _SPARSE.set(property(lambda self: self.toarray()), property(lambda self: self.T.conjugate()))
