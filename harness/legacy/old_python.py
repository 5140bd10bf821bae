"""Names that Python and NumPy had in TensorFlow 1's day."""

import base64
import collections.abc
import ctypes
import functools
import gc
import inspect
import time
from typing import Any, NamedTuple

_NUMPY_BUILTINS = {"unicode": str, "long": int} | {
    kind.__name__: kind for kind in (bool, complex, float, int, object, str)
}
_NUMPY_RENAMED = {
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


class _ArgSpec(NamedTuple):
    args: list[str]
    varargs: str | None
    keywords: str | None
    defaults: tuple[Any, ...] | None


def _add(module: Any, **names: Any) -> None:
    for name, value in names.items():
        vars(module).setdefault(name, value)


def restore_standard_library() -> None:
    _add(collections, **{name: getattr(collections.abc, name) for name in collections.abc.__all__})
    _add(base64, encodestring=base64.encodebytes, decodestring=base64.decodebytes)
    _add(inspect, ArgSpec=_ArgSpec, getargspec=lambda f: _ArgSpec(*inspect.getfullargspec(f)[:4]))
    _add(time, clock=time.process_time)


def restore_numpy(np: Any) -> None:
    _add(np, **_NUMPY_BUILTINS)
    _add(np, **{old: vars(np)[new] for old, new in _NUMPY_RENAMED.items() if new in vars(np)})
    _add(
        np,
        NINF=-np.inf,
        asfarray=lambda a, dtype=float: np.asarray(
            a, dtype if np.dtype(dtype).kind in "fc" else float
        ),
        asscalar=lambda a: a.item(),
        in1d=lambda *arguments, **options: np.isin(*arguments, **options).ravel(),
    )
    _restore_binary_strings(np)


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
