"""NumPy as it was in TensorFlow 1's day."""

import ctypes
import functools
import gc
import importlib
import os
import threading
import warnings
from collections.abc import Callable, Iterator, ValuesView
from typing import Any

from harness.errors import InputError
from harness.legacy import refusals
from harness.legacy.old_python import add_names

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
# Those that old scripts give rows of different lengths.
_TAKE_RAGGED = "array_split delete ndim save savez savez_compressed shape size split take"
NAMES = {*_BUILTINS, *_RENAMED, "NINF", "alen", "asfarray", "asscalar", "in1d", "rank", "warnings"}


def promotion_fault(version: str) -> str | None:
    """Why this NumPy would change an old script's numbers, if it would."""
    # The variable is NumPy's own way to ask for the new rules.
    if version.startswith(("1.", "2.0.", "2.1.")) or _wants_new_promotion():
        return None
    return (
        f"NumPy {version} does not widen types as NumPy 1 did, so a uint8 200 plus 100 is 44. For "
        "the old numbers, run \"pip install 'numpy<2.2'\". If the code is written for NumPy 2, "
        "set NPY_PROMOTION_STATE=weak."
    )


def switch_for_each_thread() -> Callable[[], None] | None:
    """What each thread must call to get NumPy 1's promotion. Only NumPy 2.1 needs that."""
    np: Any = importlib.import_module("numpy")
    if not np.__version__.startswith("2.1.") or _wants_new_promotion():
        return None
    return functools.partial(np._set_promotion_state, "legacy")


def _wants_new_promotion() -> bool:
    return os.environ.get("NPY_PROMOTION_STATE") == "weak"


def _restore_promotion(np: Any) -> None:
    if fault := promotion_fault(np.__version__):
        with refusals.ending_script():
            raise InputError(fault)
    if not (np.__version__.startswith("1.") or _wants_new_promotion()):
        np._set_promotion_state("legacy")
    if switch := switch_for_each_thread():
        threads: Any = threading.Thread
        # Not `run`, which subclasses replace.
        bootstrap = threads._bootstrap_inner

        def switch_and_bootstrap(thread: threading.Thread) -> None:
            switch()
            bootstrap(thread)

        threads._bootstrap_inner = switch_and_bootstrap


def restore(np: Any) -> None:
    _restore_promotion(np)
    add_names(np, **_BUILTINS)
    add_names(np, **{old: vars(np)[new] for old, new in _RENAMED.items() if new in vars(np)})
    add_names(
        np,
        NINF=-np.inf,
        asfarray=lambda a, dtype=float: np.asarray(
            a, dtype if np.dtype(dtype).kind in "fc" else float
        ),
        asscalar=lambda a: a.item(),
        in1d=lambda *arguments, **options: np.isin(*arguments, **options).ravel(),
    )
    add_names(np, alen=len, rank=np.ndim, warnings=warnings)
    _restore_binary_strings(np)
    _accept_ragged_rows(np)
    for name in ("column_stack", "dstack", "hstack", "stack", "vstack"):
        setattr(np, name, _accepting_iterators(getattr(np, name)))
    if not np.__version__.startswith("1."):
        np.set_printoptions(legacy="1.25")


def _accept_ragged_rows(np: Any) -> None:
    """Rows of different lengths made an array of objects."""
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

    for name in ("array", "asanyarray", "asarray", *_TAKE_RAGGED.split()):
        setattr(np, name, retrying(getattr(np, name)))
    for name in ("choice", "permutation"):
        setattr(np.random, name, retrying(getattr(np.random, name)))


def _accepting_iterators(stack: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stack)
    def call(*arguments: Any, **options: Any) -> Any:
        listed = (list(x) if isinstance(x, Iterator | ValuesView) else x for x in arguments)
        return stack(*listed, **options)

    return call


def _restore_binary_strings(np: Any) -> None:
    """`tostring` and `fromstring` are how most scripts put arrays into TFRecords."""
    from_text = np.fromstring

    @functools.wraps(from_text)
    def fromstring(string: Any, dtype: Any = float, count: int = -1, sep: str = "") -> Any:
        if sep:
            return from_text(string, dtype, count, sep=sep)
        return np.frombuffer(
            string.encode() if isinstance(string, str) else string, dtype, count
        ).copy()

    np.fromstring = fromstring
    if not hasattr(np.ndarray, "tostring"):
        # A class written in C refuses setattr, so this writes to the dictionary behind it.
        gc.get_referents(vars(np.ndarray))[0]["tostring"] = np.ndarray.tobytes
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(np.ndarray))
