"""Restores the names and the behavior that NumPy had in the days of TensorFlow 1."""

import ctypes
import functools
import gc
import importlib
import os
import warnings
from collections.abc import Callable, Iterator, ValuesView
from typing import Any

from harness.errors import InputError
from harness.legacy import refusals
from harness.patching import Patch, When, within

_BUILTINS = {"unicode": str, "long": int} | {
    kind.__name__: kind for kind in (bool, complex, float, int, object, str)
}
_RENAMED = {
    "Inf": "inf",
    "Infinity": "inf",
    "NAN": "nan",
    "NaN": "nan",
    "PINF": "inf",
    "alltrue": "all",
    "bool8": "bool_",
    "cfloat": "complex128",
    "complex_": "complex128",
    "cumproduct": "cumprod",
    "float_": "float64",
    "infty": "inf",
    "int0": "intp",
    "longfloat": "longdouble",
    "mat": "asmatrix",
    "product": "prod",
    "round_": "round",
    "row_stack": "vstack",
    "sometrue": "any",
    "string_": "bytes_",
    "trapz": "trapezoid",
    "typeDict": "sctypeDict",
    "unicode_": "str_",
}
_REMOVED = ("NINF", "alen", "asfarray", "asscalar", "in1d", "rank", "warnings")
NAMES = (*_BUILTINS, *_RENAMED, *_REMOVED)

_OLD_NAMES = Patch(
    When.LEGACY, within("numpy", NAMES), "Restores names that NumPy has removed.", is_new=True
)
_RAGGED_ROWS = Patch(
    When.LEGACY,
    within(
        "numpy",
        """array asanyarray asarray array_split delete ndim save savez savez_compressed shape size
        split take random.choice random.permutation""",
    ),
    "Turns rows of different lengths into an array of objects, and reads `copy=False` as "
    "'copy only if needed', as NumPy once did.",
)
_STACKING = Patch(
    When.LEGACY,
    within("numpy", "column_stack dstack hstack stack vstack"),
    "Accepts an iterator or a dictionary's values in place of a list of arrays.",
)
_FROM_STRING = Patch(
    When.LEGACY,
    "numpy.fromstring",
    "Reads binary data again, which is how most scripts get arrays out of TFRecords.",
)
_TO_STRING = Patch(
    When.LEGACY,
    "numpy.ndarray.tostring",
    "Restores the old name of `tobytes` where NumPy lacks it. The class is written in C, so this "
    "goes through `ctypes`.",
    is_new=True,
)
_THREADS = Patch(
    When.LEGACY,
    "threading.Thread._bootstrap_inner",
    "With NumPy 2.1, turns on NumPy 1's type promotion in each new thread. Subclasses replace "
    "`run`, so that method would not do.",
)


def promotion_fault(version: str) -> str | None:
    """Returns an error message if this NumPy version cannot promote types as NumPy 1 did.

    That is so from NumPy 2.2 on. Returns None for earlier versions, and if the user has asked for
    NumPy 2's rules with NPY_PROMOTION_STATE=weak.
    """
    # The variable is NumPy's own way to ask for the new rules.
    if version.startswith(("1.", "2.0.", "2.1.")) or _wants_new_promotion():
        return None
    return (
        f"NumPy {version} does not widen types as NumPy 1 did, which would change an old script's "
        "results: a uint8 200 plus 100 is 44. Run \"pip install 'numpy<2.2'\". If the script is "
        "written for NumPy 2, set NPY_PROMOTION_STATE=weak instead."
    )


def switch_for_each_thread() -> Callable[..., Any] | None:
    """Returns a wrapper for `Patch.wrap` that turns on NumPy 1's type promotion before the call.

    The wrapper is called as `wrapper(original, *arguments)`. It is needed only by NumPy 2.1, the
    one release that keeps that setting for each thread. Returns None for any other release, and if
    NPY_PROMOTION_STATE=weak asks for NumPy 2's rules.
    """
    np: Any = importlib.import_module("numpy")
    if not np.__version__.startswith("2.1.") or _wants_new_promotion():
        return None

    def switch(original: Callable[..., Any], *arguments: Any) -> Any:
        np._set_promotion_state("legacy")
        return original(*arguments)

    return switch


def _wants_new_promotion() -> bool:
    return os.environ.get("NPY_PROMOTION_STATE") == "weak"


def _restore_promotion(np: Any) -> None:
    if fault := promotion_fault(np.__version__):
        with refusals.ending_script():
            raise InputError(fault)
    if not (np.__version__.startswith("1.") or _wants_new_promotion()):
        np._set_promotion_state("legacy")
    if switch := switch_for_each_thread():
        _THREADS.wrap(switch)


def restore(np: Any) -> None:
    """Patches the module `numpy` in place, so that it behaves as it did in the days of TF1.

    It restores removed names such as `np.float`, NumPy 1's type promotion and printing, and the
    acceptance of ragged lists. NumPy 2.2 and later cannot promote types the old way, so with those
    it prints an error and exits, unless NPY_PROMOTION_STATE is "weak".
    """
    _restore_promotion(np)
    values = {
        **_BUILTINS,
        **{old: vars(np)[new if new in vars(np) else old] for old, new in _RENAMED.items()},
        "NINF": -np.inf,
        "alen": len,
        "asfarray": lambda a, dtype=float: np.asarray(
            a, dtype if np.dtype(dtype).kind in "fc" else float
        ),
        "asscalar": lambda a: a.item(),
        "in1d": lambda *arguments, **options: np.isin(*arguments, **options).ravel(),
        "rank": np.ndim,
        "warnings": warnings,
    }
    _OLD_NAMES.set(*(values[name] for name in NAMES), keep_existing=True)
    _restore_binary_strings(np)
    _accept_ragged_rows(np)
    _STACKING.wrap(_accepting_iterators)
    if not np.__version__.startswith("1."):
        np.set_printoptions(legacy="1.25")


def _accept_ragged_rows(np: Any) -> None:
    array = np.array

    def as_objects(value: Any) -> Any:
        if not isinstance(value, list | tuple):
            return value
        try:
            return array(value)
        except ValueError:
            return array(value, object)

    def retrying(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*arguments: Any, **options: Any) -> Any:
            try:
                return function(*arguments, **options)
            except ValueError as error:
                if "Unable to avoid copy" in str(error):  # `copy=False` meant "only if needed".
                    return function(*arguments, **{**options, "copy": None})
                if "inhomogeneous" not in str(error):
                    raise
            named = {name: as_objects(value) for name, value in options.items()}
            return function(*map(as_objects, arguments), **named)

        return call

    _RAGGED_ROWS.replace(retrying)


def _accepting_iterators(stack: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    listed = (list(x) if isinstance(x, Iterator | ValuesView) else x for x in arguments)
    return stack(*listed, **options)


def _restore_binary_strings(np: Any) -> None:
    def fromstring(
        from_text: Any, string: Any, dtype: Any = float, count: int = -1, sep: str = ""
    ) -> Any:
        if sep:
            return from_text(string, dtype, count, sep=sep)
        return np.frombuffer(
            string.encode() if isinstance(string, str) else string, dtype, count
        ).copy()

    _FROM_STRING.wrap(fromstring)
    if not hasattr(np.ndarray, "tostring"):
        # A class written in C refuses setattr, so this writes to the dictionary behind it.
        _TO_STRING.assign(gc.get_referents(vars(np.ndarray))[0], "tostring", np.ndarray.tobytes)
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(np.ndarray))
