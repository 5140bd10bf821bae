"""Reads `.npy`, `.npz` and IDX files, the last also when compressed with GZIP."""

import gzip
import math
import struct
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.errors import InputError

MAX_INFLATED_BYTES = 4 << 30

_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_MAX_IDX_DIMENSIONS = 4


def read_array(path: Path, flag: str, other_kinds: str = "") -> NDArray[Any]:
    """The file's content, whatever its name says. A `.npy` file is mapped, not read."""
    try:
        with path.open("rb") as file:
            head = file.read(6)
        array = _read_npy(path) if head == b"\x93NUMPY" else _read_idx(path, head)
        if array.dtype.kind not in f"buif{other_kinds}" or array.ndim == 0 or array.size == 0:
            raise ValueError(f"it holds {array.dtype} of shape {array.shape}, not rows of numbers")
    except (ValueError, EOFError, zlib.error, gzip.BadGzipFile, struct.error) as error:
        raise InputError(
            f"{flag}: cannot use {path}: {error}. Download or save it again, as plain numbers."
        ) from None
    except OSError as error:
        raise InputError(f"{flag}: cannot read {path}: {error.strerror}. Check the path.") from None
    return array


def read_inputs(
    path: Path,
    flag: str,
    wanted: Mapping[str, tuple[str, Sequence[int | None]]],
    aliases: Mapping[str, str],
    is_batched: bool = True,
) -> dict[str, NDArray[Any]]:
    """An array for each name in `wanted`, of that type and shape. A sole one may have any name."""
    found = _read_npz(path, flag) if path.suffix == ".npz" else {"": read_array(path, flag, "SU")}
    if (
        len(wanted) == 1
        and len(found := {"input": found["input"]} if "input" in found else found) == 1
    ):
        found = dict(zip(wanted, found.values(), strict=True))
    columns = {}
    for name, (dtype, shape) in wanted.items():
        array = found.get(name, found.get(aliases.get(name, name), np.zeros(0)))
        shape = [None, *shape[1:]] if is_batched else shape
        sides = zip(array.shape, shape, strict=False)
        fits = array.ndim == len(shape) and all(side in (None, size) for size, side in sides)
        is_text = dtype == "string"
        is_fit = array.dtype.kind in ("SU" if is_text else "buif")
        if not (fits and array.size and is_fit and (is_text or np.isfinite(array).all())):
            kind = "text" if is_text else "finite numbers"
            raise InputError(
                f"{flag}: {path} needs an array {name!r} of {kind}, with shape {shape}. It has "
                f"{ ({key: x.shape for key, x in found.items()}) }."
            )
        encoded = np.char.encode(array, "utf-8", "replace") if array.dtype.kind == "U" else array
        columns[name] = encoded.astype(object if is_text else dtype)
    if is_batched and len({len(array) for array in columns.values()}) > 1:
        raise InputError(
            f"{flag}: the arrays of {path} differ in length. Give each one row an example."
        )
    return columns


def _read_npz(path: Path, flag: str) -> dict[str, NDArray[Any]]:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_INFLATED_BYTES:
                raise ValueError(f"it is over the limit of {MAX_INFLATED_BYTES >> 30} GiB")
        with np.load(path, allow_pickle=False) as arrays:
            return {name: np.asarray(array) for name, array in arrays.items()}
    except Exception as error:  # The archive's and NumPy's parsers raise many kinds.
        raise InputError(f"{flag}: cannot use {path}: {error}. Save it with numpy.savez.") from None


def _read_npy(path: Path) -> NDArray[Any]:
    try:
        return np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))
    except Exception as error:  # NumPy's header parser raises many kinds.
        raise ValueError(f"it is truncated, damaged or pickled ({error})") from None


def _read_idx(path: Path, head: bytes) -> NDArray[Any]:
    with gzip.open(path) if head.startswith(b"\x1f\x8b") else path.open("rb") as file:
        zeros, code, dimensions = struct.unpack(">HBB", file.read(4).ljust(4, b"\xff"))
        if zeros or code not in _IDX_TYPES or not 0 < dimensions <= _MAX_IDX_DIMENSIONS:
            raise ValueError("it is neither a .npy nor an IDX file")
        shape = struct.unpack(f">{dimensions}I", file.read(4 * dimensions))
        size = math.prod(shape) * np.dtype(_IDX_TYPES[code]).itemsize
        if size > MAX_INFLATED_BYTES:
            raise ValueError(
                f"its shape {shape} is over the limit of {MAX_INFLATED_BYTES >> 30} GiB"
            )
        content = file.read(size + 1)
    if len(content) != size:
        raise ValueError(f"it is {'shorter' if len(content) < size else 'longer'} than {shape}")
    return np.frombuffer(content, _IDX_TYPES[code]).reshape(shape)
