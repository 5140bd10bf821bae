"""Finds image files, and converts each so that TensorFlow decodes what an image viewer shows."""

import collections
import io
import itertools
import logging
import os
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from harness.errors import InputError

log = logging.getLogger(__name__)

MAX_IMAGE_BYTES = 1 << 28
MAX_PIXELS = 1 << 27

_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".webp"),
    *(".tif", ".tiff", ".avif", ".ppm", ".pgm"),
}
# Photo formats that cannot be decoded. Such files are still listed, so that the user is told about
# them.
_OTHER_PHOTOS = {".heic", ".heif", ".jp2", ".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".dcm"}
_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG")
_NO_IMAGES = {".txt", ".xml", ".json", ".csv", ".md", ".yaml", ".pbtxt", ".db", ".ini"}
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "AVIF", "PPM")
_ORIENTATION_TAG = 0x112
_JPEG_QUALITY = 95
_PNG_END = b"IEND\xaeB`\x82"
# Cameras and microscopes put this many bits in a 16-bit file.
_DEPTHS = (8, 10, 12, 14, 16)


class BrokenImage(Exception):
    """Raised when a file cannot be used as an image. The message says why."""


class LoadedImage(NamedTuple):
    """An encoded JPEG or PNG that TensorFlow decodes to what an image viewer would show."""

    content: bytes
    # "JPEG" or "PNG".
    kind: str
    # (width, height)
    size: tuple[int, int]
    # The EXIF orientation that was applied. 1 is none.
    orientation: int = 1
    # A description of any other change to the image that the user should be warned about.
    note: str | None = None
    # For a 16-bit greyscale image, the bit depth that was inferred from its brightest pixel.
    depth: int | None = None


def is_image_name(path: Path) -> bool:
    """Returns whether the file's extension is that of a supported image format."""
    return path.suffix.lower() in _SUFFIXES


def images_under(folder: Path) -> list[Path]:
    """Returns the sorted image files in a folder and its subfolders, except hidden ones.

    Photos in formats that cannot be decoded, such as HEIC, are included, so that loading them
    reports the problem. One warning counts the skipped files, apart from text and annotation files.
    """
    found = []
    visited = set()
    for parent, folders, names in os.walk(folder, onerror=_refuse_folder, followlinks=True):
        visited.add(os.path.realpath(parent))
        is_new = (os.path.realpath(os.path.join(parent, name)) not in visited for name in folders)
        folders[:] = filter(is_visible, itertools.compress(folders, list(is_new)))
        found += [Path(parent, name) for name in filter(is_visible, names)]
    images = set(filter(is_image_name, found))
    # A raw file or backup beside an image of the same name does not count as another image.
    taken = images | {path.with_suffix("") for path in images}
    others = [x for x in found if x not in images and x.suffix.lower() not in _NO_IMAGES]
    lone = (path for path in others if path.with_suffix("") not in taken)
    images.update(x for x in lone if x.suffix.lower() in _OTHER_PHOTOS or _has_signature(x))
    if others := [path for path in others if path not in images]:
        kinds = collections.Counter(path.suffix.lower() or "no suffix" for path in others)
        log.warning(
            "skipping %d file(s) in %s that are not recognised as images (%s). If any are photos, "
            "convert them to JPEG or PNG.",
            *(len(others), folder, ", ".join(f"{n} {kind}" for kind, n in kinds.most_common(5))),
        )
    return sorted(images)


def _has_signature(path: Path) -> bool:
    """Returns whether a file begins like a JPEG or a PNG, whatever its extension."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4).startswith(_SIGNATURES)


def _refuse_folder(error: OSError) -> None:
    raise InputError(
        f"cannot list the folder {error.filename}: {error.strerror}. Check its permissions."
    )


def is_visible(name: str) -> bool:
    """Returns False for the name of a hidden file or folder, or of macOS's archive metadata."""
    return not name.startswith(".") and name != "__MACOSX"


def read_image(path: Path) -> bytes:
    """Returns an image file as upright JPEG or PNG bytes, or raises `BrokenImage`."""
    return load(path).content


def load(path: Path, upright: bool = True) -> LoadedImage:
    """Reads an image file, and checks that all of it decodes.

    An ordinary JPEG or PNG is returned unchanged. Other formats, and images that need rotating or
    have transparency or 16-bit values, are encoded again. Raises `BrokenImage` if the file is
    unusable.

    Args:
        path: The image file.
        upright: Whether to apply the EXIF orientation.
    """
    if path.suffix.lower() in _OTHER_PHOTOS and not _has_signature(path):
        raise BrokenImage(f"{path.suffix} files cannot be read; convert it to JPEG or PNG")
    try:
        if not path.is_file() or path.stat().st_size > MAX_IMAGE_BYTES:
            raise BrokenImage(
                f"it is missing, is not a regular file, or is over {MAX_IMAGE_BYTES >> 20} MiB"
            )
        content = path.read_bytes()
    except OSError as error:
        raise BrokenImage(error.strerror) from None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return _decoded(content, upright)
    except UnidentifiedImageError:
        if content[4:8] == b"ftyp":
            raise BrokenImage(
                "the installed Pillow cannot read this HEIC or AVIF file; convert it to JPEG or PNG"
            ) from None
        raise BrokenImage("it is not an image") from None
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise BrokenImage(f"it is truncated, or cannot be decoded ({error})") from None


def encode(image: Image.Image, kind: str, **options: Any) -> bytes:
    """Returns an image encoded as `kind`, "PNG" or "JPEG". `options` go to Pillow's `save`."""
    image.save(content := io.BytesIO(), kind, **options)
    return content.getvalue()


def _opened(content: bytes) -> Any:
    Image.init()
    return Image.open(io.BytesIO(content), formats=[x for x in _FORMATS if x in Image.OPEN])


def _decoded(content: bytes, upright: bool) -> LoadedImage:
    image = _opened(content)
    size, is_jpeg = image.size, image.format in ("JPEG", "MPO")
    if size[0] * size[1] > MAX_PIXELS:
        raise ValueError(f"it is over the limit of {MAX_PIXELS:,} pixels")
    # Pillow accepts a truncated PNG that TensorFlow would reject.
    _opened(content).verify()
    if image.format == "PNG" and _PNG_END not in content:
        raise ValueError("the PNG file ends before its final IEND chunk")
    is_deep = ";16" in str(image.tile) or image.mode.startswith("I;16")
    orientation = image.getexif().get(_ORIENTATION_TAG) if upright else 1
    orientation = orientation if orientation in range(2, 9) else 1
    if is_jpeg and orientation == 1 and content.rfind(b"\xff\xd9") > content.find(b"\xff\xda"):
        # Decoding at an eighth of the size is faster, and still reads every byte.
        image.draft(None, (1, 1))
        image.load()
        return LoadedImage(content, "JPEG", size)
    image.load()
    is_png, flat, depth = image.format == "PNG", _on_a_background(image), None
    if is_deep or image.mode in ("I", "F"):
        flat, depth = _in_eight_bits(flat, is_deep)
    if is_png and orientation == 1 and flat is image:
        return LoadedImage(content, "PNG", size)
    flat = flat.convert("RGB")
    # Pillow has already rotated a TIFF while loading it, and has removed the tag.
    if orientation > 1 and (left := image.getexif().get(_ORIENTATION_TAG)):
        flat.getexif()[_ORIENTATION_TAG] = left
        flat = ImageOps.exif_transpose(flat)
    kind = "JPEG" if is_jpeg else "PNG"
    encoded = encode(flat, kind, quality=_JPEG_QUALITY, exif=b"")
    note = None
    if depth and depth < _DEPTHS[-1]:
        note = f"the 16-bit values were brightened: the brightest pixel suggests {depth}-bit data"
    return LoadedImage(encoded, kind, flat.size, orientation, note, depth)


def _on_a_background(image: Any) -> Any:
    """Returns a transparent image composited onto white, or onto black if its content is light.

    `image` is a Pillow image, and is returned as it is if it is opaque. TensorFlow's decoders drop
    the alpha channel, which would hide black drawings on a transparent background.
    """
    if not image.has_transparency_data or image.mode.startswith("I"):
        return image
    pixels = np.asarray(with_alpha := image.convert("RGBA"))
    if pixels[..., 3].min() == 255:
        return image
    visible = pixels[pixels[..., 3] > 127][:, :3]
    is_light = visible.size and visible.mean() > 224
    return Image.alpha_composite(
        Image.new("RGBA", image.size, "black" if is_light else "white"), with_alpha
    )


def _in_eight_bits(image: Any, is_deep: bool) -> tuple[Any, int | None]:
    pixels = np.asarray(image)
    if not is_deep:
        raise ValueError("its 32-bit values have no fixed range; convert it to 8 bits")
    # Pillow keeps only the high byte of each 16-bit colour value.
    if pixels.dtype == np.uint8:
        if pixels[..., :3].max() < 16:
            raise ValueError(
                "its 16-bit colours use at most 12 bits, so it would look black; rescale it to 8 "
                "bits"
            )
        return image, None
    depth = next(bits for bits in _DEPTHS if int(pixels.max()) < 1 << bits)
    return Image.fromarray((pixels >> (depth - 8)).astype(np.uint8)), depth


class OneDepth:
    """Checks that all 16-bit images of a data set are scaled to 8 bits by the same factor.

    A file does not say how many of its bits the camera used, so the bit depth is inferred from each
    image's brightest pixel. Images keep their relative brightness only if all depths agree.

    Call `check` for each image. With `may_differ` (--scale_each_image), it accepts any depths.
    """

    def __init__(self, may_differ: bool) -> None:
        self._may_differ = may_differ
        self._first: tuple[int, Path] | None = None

    def check(self, path: Path, depth: int | None) -> None:
        """Raises `InputError` if an image's bit depth differs from that of the first one checked.

        `depth` is the number of bits that the 16-bit image at `path` was inferred to use. It is
        None for other images, which always pass, as do all images if `may_differ` is set.
        """
        if not depth or self._may_differ:
            return
        first_depth, first_path = self._first = self._first or (depth, path)
        if depth != first_depth:
            raise InputError(
                f"{first_path} uses {first_depth} of its 16 bits and {path} uses {depth}, so one "
                "would be brightened more than the other. Convert all to 8 bits by one scale, or "
                "add --scale_each_image if their brightness does not matter."
            )
