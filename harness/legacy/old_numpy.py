"""NumPy as it was in TensorFlow 1's day."""

import ctypes
import functools
import gc
import sys
import warnings
from collections.abc import Callable, Iterator, ValuesView
from typing import Any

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
    """NumPy 2.0 has a switch for the old rules. In 2.1 it holds only in the main thread."""
    if version.startswith(("1.", "2.0.")):
        return None
    place = "outside the main thread, " if version.startswith("2.1.") else ""
    return (
        f"{place}NumPy {version} does not widen types as NumPy 1 did, so a uint8 200 plus 100 is "
        "44. For the old numbers, run \"pip install 'numpy==2.0.*'\" on Python 3.12 or earlier."
    )


def restore(np: Any) -> None:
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
    if fault := promotion_fault(np.__version__):
        print(f"warning: {fault}", file=sys.stderr)
    if not np.__version__.startswith("1."):
        np.set_printoptions(legacy="1.25")
    if switch := getattr(np, "_set_promotion_state", None):
        switch("legacy")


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
