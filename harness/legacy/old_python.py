"""Python's standard library, Pillow and PyYAML as they were in TensorFlow 1's day."""

import base64
import collections.abc
import functools
import inspect
import math
import time
from typing import Any, NamedTuple


class _ArgSpec(NamedTuple):
    args: list[str]
    varargs: str | None
    keywords: str | None
    defaults: tuple[Any, ...] | None


def add_names(module: Any, **names: Any) -> None:
    for name, value in names.items():
        vars(module).setdefault(name, value)


def restore_standard_library() -> None:
    add_names(
        collections, **{name: getattr(collections.abc, name) for name in collections.abc.__all__}
    )
    add_names(base64, encodestring=base64.encodebytes, decodestring=base64.decodebytes)
    add_names(
        inspect, ArgSpec=_ArgSpec, getargspec=lambda f: _ArgSpec(*inspect.getfullargspec(f)[:4])
    )
    add_names(time, clock=time.process_time)


def restore_random(random: Any) -> None:
    """Any hashable value was a seed, and a set could be sampled."""
    seed, sample = random.Random.seed, random.Random.sample

    def seed_with_any(self: Any, a: Any = None, version: int = 2) -> None:
        is_usual = isinstance(a, int | float | str | bytes | bytearray | None)
        seed(self, a if is_usual else hash(a) % 2**64, version)

    def sample_any(self: Any, population: Any, k: int, **options: Any) -> Any:
        is_set = isinstance(population, collections.abc.Set)
        return sample(self, tuple(population) if is_set else population, k, **options)

    random.Random.seed, random.Random.sample = seed_with_any, sample_any
    random.seed, random.sample = random._inst.seed, random._inst.sample


def restore_fractions(fractions: Any) -> None:
    add_names(fractions, gcd=math.gcd)


def restore_pillow(image: Any) -> None:
    add_names(image, ANTIALIAS=image.LANCZOS, CUBIC=image.BICUBIC, LINEAR=image.BILINEAR)


def restore_pillow_fonts(fonts: Any) -> None:
    for kind in (fonts.ImageFont, fonts.FreeTypeFont):
        kind.getsize = lambda self, *text, **options: self.getbbox(*text, **options)[2:]


def restore_yaml(yaml: Any) -> None:
    for name in ("load", "load_all"):
        setattr(yaml, name, _with_default_loader(getattr(yaml, name), yaml.FullLoader))


def _with_default_loader(load: Any, default: Any) -> Any:
    return functools.wraps(load)(lambda stream, Loader=default: load(stream, Loader))
