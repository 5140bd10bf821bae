"""Previews the Python generators behind an `input_fn`, so that the ranks can compare their data."""

import contextlib
import copy
import hashlib
import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from harness.compat import tf
from harness.patching import Patch, When

_MAX_BYTES_AHEAD = 64 << 20

# TF1's Dataset class calls this one.
_FROM_GENERATOR = Patch(
    When.PLAIN_MODEL_FN,
    "tensorflow.compat.v2.data.Dataset.from_generator",
    "While several ranks build their training input, wraps each generator so that its first "
    "elements can be read ahead. The ranks compare those to learn whether they read the same data.",
)


class Generator:
    """Wraps the function given to `Dataset.from_generator`, to read it ahead or shuffle it.

    The ranks compare hashes of the elements that they read ahead, to learn whether they have the
    same data. Calling the wrapper starts a pass, and the first pass includes those elements.

    Args:
        begin: Calls the user's generator function, and returns its iterable for one pass.
    """

    def __init__(self, begin: Callable[[], Any]) -> None:
        self._begin, self._passes, self._bytes = begin, 0, 0
        self._rest: Iterator[Any] | None = None
        self._ahead: list[Any] = []
        self._seed: int | None = None
        # A hash of each element that was read ahead, and whether those are a whole pass.
        self.digests: list[str] = []
        self.has_ended = False

    def __call__(self, *arguments: Any) -> Iterator[Any]:
        ahead, rest, self._ahead, self._rest = self._ahead, self._rest, [], None
        elements = itertools.chain(ahead, self._begin() if rest is None else rest)
        self._passes += 1
        if self._seed is None:
            return elements
        ordered = sorted(map(copy.deepcopy, elements), key=lambda x: _digest(x)[0])
        places = np.random.default_rng([self._seed, self._passes]).permutation(len(ordered))
        return (ordered[place] for place in places)

    def read_ahead(self, count: int) -> None:
        """Buffers the generator's first elements, and adds a hash of each to `digests`.

        It stops when `count` elements or 64 MiB are buffered, or when the generator ends, which
        sets `has_ended`. The first pass will still yield the buffered elements.
        """
        # On another thread, as in tf.data, since this one is building a graph.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(self._read, count).result()

    def shuffle_by(self, seed: int) -> None:
        """Makes each later pass yield its elements in a random order that is derived from `seed`.

        A pass is then read whole and sorted before it is shuffled. So ranks whose generators yield
        the same elements in different orders all get the same order.
        """
        self._seed = seed

    def _read(self, count: int) -> None:
        self._rest = iter(self._begin()) if self._rest is None else self._rest
        while len(self._ahead) < count and self._bytes < _MAX_BYTES_AHEAD:
            try:
                element = copy.deepcopy(next(self._rest))  # It may fill one array again and again.
            except StopIteration:
                self.has_ended = True
                return
            digest, size = _digest(element)
            self._ahead.append(element)
            self.digests.append(digest)
            self._bytes += size


@contextlib.contextmanager
def captured() -> Iterator[list[Generator]]:
    """Patches `Dataset.from_generator` during the block, to wrap each generator in a `Generator`.

    It yields a list, to which each wrapper is added, so that the caller can read the generators
    ahead and compare them across ranks. Calls whose `args` are tensors are left alone.
    """
    found: list[Generator] = []

    def from_generator(original: Any, generator: Any, *rest: Any, **more: Any) -> Any:
        arguments = (rest[2] if len(rest) > 2 else more.get("args")) or ()
        if callable(generator) and not any(map(tf.is_tensor, tf.nest.flatten(arguments))):
            values = [tf.make_ndarray(tf.make_tensor_proto(x))[()] for x in arguments]
            own = generator
            found.append(generator := Generator(lambda: own(*values)))
        return original(generator, *rest, **more)

    with _FROM_GENERATOR.wrapping(tf.autograph.experimental.do_not_convert(from_generator)):
        yield found


def _digest(element: Any) -> tuple[str, int]:
    """Returns a hash of an element's values, and their size in bytes."""
    total, size = hashlib.sha256(), 0
    for leaf in tf.nest.flatten(element, expand_composites=True):
        array = np.asarray(leaf)
        content = repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
        total.update(content)
        size += len(content)
    return total.hexdigest()[:16], size
