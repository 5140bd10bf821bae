"""The image functions that `scipy.misc` had, with their original arguments.

Those that take an array first scale it to the range 0 to 255, unless its type is uint8.
"""

from typing import Any

import numpy as np
from PIL import Image

_FILTERS = {"nearest": 0, "lanczos": 1, "bilinear": 2, "bicubic": 3, "cubic": 3}


def bytescale(data: Any, cmin: Any = None, cmax: Any = None, high: int = 255, low: int = 0) -> Any:
    """Scales an array so that `cmin` to `cmax` becomes `low` to `high`, and returns it as uint8.

    `cmin` and `cmax` default to the array's extremes. A uint8 array is returned unchanged.
    """
    if data.dtype == np.uint8:
        return data
    least = data.min() if cmin is None else cmin
    span = (data.max() if cmax is None else cmax) - least
    stretched = (data - least) * (float(high - low) / (span or 1)) + low
    return (stretched.clip(low, high) + 0.5).astype(np.uint8)


def fromimage(im: Any, flatten: bool = False, mode: str | None = None) -> Any:
    """Returns a Pillow image as an array. `flatten` converts it to one channel of floats."""
    if mode is None and im.mode == "P":
        mode = "RGBA" if "transparency" in im.info else "RGB"
    image = im.convert(mode) if mode else im
    if flatten or image.mode == "1":
        image = image.convert("F" if flatten else "L")
    return np.array(image)


def toimage(
    arr: Any,
    high: int = 255,
    low: int = 0,
    cmin: Any = None,
    cmax: Any = None,
    pal: Any = None,
    mode: str | None = None,
    channel_axis: int | None = None,
) -> Any:
    """Returns an array as a Pillow image, like the removed `scipy.misc.toimage`.

    Unless the array is uint8, its values from `cmin` to `cmax`, by default its extremes, are scaled
    to the range `low` to `high`. `pal` is a palette, and `mode` a Pillow mode. Mode "F" keeps the
    values of a 2-D array as floats.
    """
    data = np.asarray(arr)
    if data.ndim == 2 and mode == "F":
        return Image.fromarray(data.astype(np.float32))
    if data.ndim == 3 and channel_axis is None:
        channel_axis = next((data.shape.index(n) for n in (3, 4) if n in data.shape), None)
    if data.ndim != 2 and (data.ndim != 3 or channel_axis is None):
        raise ValueError(
            f"An array of shape {data.shape} is not an image. Pass one with 2 dimensions, or one "
            "with 3 dimensions of which one has 3 or 4 channels."
        )
    pixels = bytescale(data, cmin, cmax, high, low)
    if data.ndim == 3:
        pixels = np.moveaxis(pixels, channel_axis or 0, -1)
    size, kind = pixels.shape[1::-1], {(): "L", (3,): "RGB", (4,): "RGBA"}[pixels.shape[2:]]
    image = Image.frombytes(mode if mode and data.ndim == 3 else kind, size, pixels.tobytes())
    if pal is not None:
        image.putpalette(np.asarray(pal, np.uint8).tobytes())
    return image.convert(mode) if mode and mode != image.mode else image


def imread(name: Any, flatten: bool = False, mode: str | None = None) -> Any:
    """Reads an image file as an array. `flatten` converts it to one channel of floats."""
    with Image.open(name) as image:
        return fromimage(image, flatten, mode)


def imsave(name: Any, arr: Any, format: str | None = None) -> None:
    """Writes an array to the image file `name`, first scaled to 0 to 255 unless it is uint8."""
    toimage(arr, channel_axis=2).save(name, format)


def imresize(arr: Any, size: Any, interp: str = "bilinear", mode: str | None = None) -> Any:
    """Resizes an image array to `size`: a percentage (int), a fraction (float) or (height, width).

    As in the removed `scipy.misc.imresize`, an array that is not uint8 is first scaled to the range
    0 to 255 and returned as uint8, unless the Pillow `mode` is "F".
    """
    image = toimage(arr, mode=mode)
    if np.isscalar(size):
        factor = size / 100 if isinstance(size, int | np.integer) else size
        size = [length * factor for length in image.size[::-1]]
    return fromimage(image.resize((int(size[1]), int(size[0])), _FILTERS[interp]))


def imrotate(arr: Any, angle: float, interp: str = "bilinear") -> Any:
    """Returns an image array rotated counterclockwise by `angle` degrees, as uint8.

    An array of another type is first scaled to the range 0 to 255.
    """
    return fromimage(toimage(arr).rotate(angle, _FILTERS[interp]))
