"""Restores what the standard library, Pillow and PyYAML had in the days of TensorFlow 1."""

import base64
import collections.abc
import inspect
import math
import time
from typing import Any, NamedTuple

from harness.patching import Patch, When, within

_ABSTRACT_CLASSES = Patch(
    When.LEGACY,
    "collections.*",
    "Restores the aliases of the classes of `collections.abc`, such as `collections.Mapping`.",
)
_REMOVED_NAMES = Patch(
    When.LEGACY,
    [
        *within("base64", "encodestring decodestring"),
        *within("inspect", "ArgSpec getargspec"),
        "time.clock",
    ],
    "Restores names that Python has removed.",
    is_new=True,
)
_GCD = Patch(When.LEGACY, "fractions.gcd", "Restores a name that Python has removed.", is_new=True)
_RANDOM_METHODS = Patch(
    When.LEGACY,
    within("random.Random", "seed sample"),
    "Accepts any hashable value as a seed, and a set to sample from, as Python did before 3.11.",
)
_RANDOM_FUNCTIONS = Patch(
    When.LEGACY,
    within("random", "seed sample"),
    "Binds these functions again, to the patched methods of `random.Random`.",
)
_FILTERS = Patch(
    When.LEGACY,
    within("PIL.Image", "ANTIALIAS CUBIC LINEAR"),
    "Restores the old names of Pillow's resampling filters.",
    is_new=True,
)
_TEXT_SIZE = Patch(
    When.LEGACY,
    within("PIL.ImageFont", "ImageFont.getsize FreeTypeFont.getsize"),
    "Restores the method that measures a text, which Pillow 10 removed.",
    is_new=True,
)
_YAML_LOADER = Patch(
    When.LEGACY,
    within("yaml", "load load_all"),
    "Makes the `Loader` argument optional again, with `FullLoader` as its default.",
)


class _ArgSpec(NamedTuple):
    args: list[str]
    varargs: str | None
    keywords: str | None
    defaults: tuple[Any, ...] | None


def restore_standard_library() -> None:
    """Restores the names that `collections`, `base64`, `inspect` and `time` have lost."""
    for name in collections.abc.__all__:
        _ABSTRACT_CLASSES.assign(collections, name, getattr(collections.abc, name))
    _REMOVED_NAMES.set(
        base64.encodebytes,
        base64.decodebytes,
        _ArgSpec,
        lambda function: _ArgSpec(*inspect.getfullargspec(function)[:4]),
        time.process_time,
        keep_existing=True,
    )


def restore_random(random: Any) -> None:
    """Lets the `random` module take any hashable value as a seed, and sample from a set."""

    def seed(original: Any, self: Any, a: Any = None, version: int = 2) -> None:
        is_usual = isinstance(a, int | float | str | bytes | bytearray | None)
        original(self, a if is_usual else hash(a) % 2**64, version)

    def sample(original: Any, self: Any, population: Any, k: int, **options: Any) -> Any:
        is_set = isinstance(population, collections.abc.Set)
        return original(self, tuple(population) if is_set else population, k, **options)

    _RANDOM_METHODS.wrap(seed, sample)
    _RANDOM_FUNCTIONS.set(random._inst.seed, random._inst.sample)


def restore_fractions(fractions: Any) -> None:
    """Restores `fractions.gcd`."""
    _GCD.set(math.gcd, keep_existing=True)


def restore_pillow(image: Any) -> None:
    """Restores the old names of the resampling filters in the module `PIL.Image`."""
    _FILTERS.set(image.LANCZOS, image.BICUBIC, image.BILINEAR, keep_existing=True)


def restore_pillow_fonts(fonts: Any) -> None:
    """Restores the `getsize` method of the font classes in the module `PIL.ImageFont`."""
    _TEXT_SIZE.set(lambda self, *text, **options: self.getbbox(*text, **options)[2:])


def restore_yaml(yaml: Any) -> None:
    """Lets `yaml.load` and `yaml.load_all` be called without a `Loader`."""
    _YAML_LOADER.wrap(lambda load, stream, Loader=yaml.FullLoader: load(stream, Loader))
