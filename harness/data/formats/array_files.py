"""Reads arrays from `.npy`, `.npz` and IDX (MNIST) files. IDX files may be compressed with GZIP."""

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
from harness.storage import files

MAX_INFLATED_BYTES = 4 << 30

_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_MAX_IDX_DIMENSIONS = 4


def read_array(path: Path, flag: str, other_kinds: str = "") -> NDArray[Any]:
    """Returns the array in a `.npy` or IDX file, recognizing the format from the content.

    A `.npy` file is memory-mapped.

    Args:
        path: The file.
        flag: The flag that named the file, for error messages.
        other_kinds: NumPy dtype kinds to accept besides numbers, such as "SU" for strings.
    """
    with files.reading(flag, path):
        try:
            with path.open("rb") as file:
                head = file.read(6)
            array = _read_npy(path) if head == b"\x93NUMPY" else _read_idx(path, head)
            if array.dtype.kind not in f"buif{other_kinds}" or array.ndim == 0 or array.size == 0:
                raise ValueError(
                    f"it holds {array.dtype} of shape {array.shape}, not rows of numbers"
                )
        except (ValueError, EOFError, zlib.error, gzip.BadGzipFile, struct.error) as error:
            raise InputError(
                f"{flag}: cannot use {path}: {error}. Download the file again, or save a numeric "
                "array with numpy.save."
            ) from None
    return array


def read_inputs(
    path: Path,
    flag: str,
    wanted: Mapping[str, tuple[str, Sequence[int | None]]],
    aliases: Mapping[str, str],
    is_batched: bool = True,
) -> dict[str, NDArray[Any]]:
    """Returns an array for each input of a model, by name, from a `.npz`, `.npy` or IDX file.

    If the model has one input and the file has one array, their names need not match.

    Args:
        path: The file.
        flag: The flag that named the file, for error messages.
        wanted: The dtype and shape of each input, by name. A dimension of None allows any size.
        aliases: For an input's name, another name that its array may have.
        is_batched: Whether dimension 0 is the batch. It may then have any size, but the same in all
            arrays.
    """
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
        dimensions = zip(array.shape, shape, strict=False)
        fits = array.ndim == len(shape) and all(
            wanted_size in (None, size) for size, wanted_size in dimensions
        )
        is_text = dtype == "string"
        is_fit = array.dtype.kind in ("SU" if is_text else "buif")
        if not (fits and array.size and is_fit and (is_text or np.isfinite(array).all())):
            shapes = {key: x.shape for key, x in found.items()}
            kind = "text" if is_text else "finite numbers"
            raise InputError(
                f"{flag}: {path} needs an array {name!r} of {kind}, with shape {shape}, but its "
                f"arrays have the shapes {shapes}. Save that array in the file."
            )
        encoded = np.char.encode(array, "utf-8", "replace") if array.dtype.kind == "U" else array
        columns[name] = encoded.astype(object if is_text else dtype)
    if is_batched and len({len(array) for array in columns.values()}) > 1:
        raise InputError(
            f"{flag}: the arrays of {path} differ in length along dimension 0. Save them with one "
            "row for each example."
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
            raise ValueError("the file is in neither NumPy's .npy format nor the IDX format")
        shape = struct.unpack(f">{dimensions}I", file.read(4 * dimensions))
        size = math.prod(shape) * np.dtype(_IDX_TYPES[code]).itemsize
        if size > MAX_INFLATED_BYTES:
            raise ValueError(
                f"its shape {shape} is over the limit of {MAX_INFLATED_BYTES >> 30} GiB"
            )
        content = file.read(size + 1)
    if len(content) != size:
        raise ValueError(
            f"its data is {'shorter' if len(content) < size else 'longer'} than the shape {shape} "
            "in its header requires"
        )
    return np.frombuffer(content, _IDX_TYPES[code]).reshape(shape)
