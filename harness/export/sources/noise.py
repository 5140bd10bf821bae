"""Makes synthetic inputs for a graph, choosing valid values from the ops that read each input."""

import collections
import io
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from PIL import Image

from harness.compat import tf
from harness.errors import InputError
from harness.export import features
from harness.export.graph.editable import COPIES, Arrays, Graph, Node, data_inputs
from harness.export.graph.tables import READS
from harness.export.sources import parsers
from harness.export.sources.graph_files import Shape
from harness.export.sources.state import State

# The size of a dimension that the graph leaves unknown, and the exclusive limit on the length of a
# variable-length feature.
_OPEN_SIZE, _OPEN_LIST = 64, 3
# The sizes to try if that fails, since a table of position embeddings may have fewer rows.
SHORTER_SIZES = (16, 4)
# Ops that output the values of an input, at most reordered, reshaped or converted.
_PASS_THROUGH = COPIES | {
    *("Cast", "ConcatV2", "ExpandDims", "GatherNd", "Merge", "Pack", "Reshape", "Split"),
    *("Squeeze", "StridedSlice", "Tile", "Transpose", "Unique", "Unpack"),
    *("StringSplit", "StringSplitV2", "SparseToDense", "StringLower", "StaticRegexReplace"),
}
_GATHERS = {"Gather", "GatherV2", "ResourceGather"}
_COUNTERS = {"ReverseSequence", "Max", "Less", "GreaterEqual"}
_DECODERS = ("DecodeJpeg", "DecodePng", "DecodeImage")

# Takes a shape and a random generator, and returns an array of that shape.
_MakeValues = Callable[[Sequence[int], np.random.Generator], Any]
_T = TypeVar("_T")


def noise(dtype: Any, shape: Sequence[int | None], batch: int, random: np.random.Generator) -> Any:
    """Returns a batch of random values for an input about which nothing else is known.

    Args:
        dtype: The input's `tf.DType`. Floats lie in [0, 1), uint8 values in [0, 255], and other
            integers are 0 or 1.
        shape: The input's shape, including the batch dimension. Unknown dimensions get size 64.
        batch: The batch size.
        random: The generator to use.
    """
    return _numbers(dtype)([batch, *(dim or _OPEN_SIZE for dim in shape[1:])], random)


def first_accepted(
    attempt: Callable[[_T], object], full_size: Iterable[_T], shorter: Iterable[_T]
) -> _T:
    """Returns the first candidate input that a graph runs on, trying shorter ones last.

    If none works, raises the error of the last full-size candidate, because an error about a
    tiny input would mislead.

    Args:
        attempt: Runs the graph on one candidate, and raises if the graph fails.
        full_size: The preferred candidates. There must be at least one.
        shorter: Candidates with shorter sequences.
    """
    failures = []
    for group in (full_size, shorter):
        for candidate in group:
            try:
                attempt(candidate)
                return candidate
            except (InputError, tf.errors.OpError) as error:
                failures += [error] if group is full_size else []
    raise failures[-1]


def _numbers(dtype: Any, high: int | None = None) -> _MakeValues:
    """Returns a function that makes random floats in [0, 1), or random integers below `high`.

    The function takes a shape and a NumPy generator, and returns an array of the `tf.DType`
    `dtype`. `high` defaults to 256 for uint8, and to 2 for other integers.
    """
    if dtype.is_floating:
        return lambda size, random: np.asarray(random.random(size)).astype(dtype.as_numpy_dtype)
    # Integers other than pixels may be indices or masks.
    high = high or (256 if dtype.name == "uint8" else 2)

    def make(size: Sequence[int], random: np.random.Generator) -> Any:
        values = np.asarray(random.integers(0, high, size))
        # Zeros may mean padding, and many models fail on a sequence that is all padding.
        if values.ndim and values.shape[-1] > 1 and high > 1:
            values[..., 0] += ~values.any(axis=-1)
        return values.astype(dtype.as_numpy_dtype)

    return make


@dataclass(frozen=True)
class SyntheticInputs:
    """Makes random batches that are valid for a graph's inputs.

    It uses the keys of lookup tables, the sizes of embeddings and the lengths of sequences where
    the graph shows them. With `binary_integers`, integer inputs are only 0 or 1 (uint8 still covers
    0 to 255), which is valid for most uses. `open_size` is the size of unknown dimensions.
    """

    graph: Graph
    state: State
    shapes: Mapping[str, Shape]
    is_batched: bool
    binary_integers: bool = False
    open_size: int = _OPEN_SIZE

    def sampler(self) -> Callable[[int, np.random.Generator], Arrays]:
        """Returns a function that takes a batch size and a generator, and returns a batch."""
        consumers = self.graph.consumers()
        makers = {name: self._for_input(name, consumers) for name in self.shapes}

        def sample(batch: int, random: np.random.Generator) -> Arrays:
            return {name: make(self._size(name, batch), random) for name, make in makers.items()}

        return sample

    def _size(self, name: str, batch: int) -> list[int]:
        size = [dim or self.open_size for dim in self.shapes[name]]
        return [batch, *size[1:]] if self.is_batched else size

    def _for_input(self, name: str, consumers: Any) -> _MakeValues:
        if not (parser := parsers.find(self.graph, name)):
            return self._values_for(name, consumers)
        listed = parsers.features(self.graph, parser)
        makers = [(feature, self._values_for(tensor, consumers)) for feature, tensor in listed]

        def one(random: np.random.Generator) -> bytes:
            return features.serialize(
                (x, make([dim or random.integers(1, _OPEN_LIST) for dim in x.dims], random))
                for x, make in makers
            )

        return _each(one)

    def _values_for(self, tensor: str, consumers: Any) -> _MakeValues:
        """Returns a function that makes values for a tensor which suit the ops that read it.

        For example, it makes JPEG files for an image decoder, known keys for a lookup table, and
        valid indices for an embedding. The function takes a shape and a random generator.
        `consumers` is the result of `Graph.consumers`.
        """
        dtype, readers = self.graph.type_of(tensor), list(self._readers(tensor, consumers))
        numpy_type, ops = dtype.as_numpy_dtype, {node.op for node, _ in readers}
        if dtype.is_floating:
            return _numbers(dtype)
        if ops.intersection(_DECODERS):
            return _each(_photo)
        looked_up = (self.graph.origin(node.input[0]) for node, _ in readers if node.op in READS)
        keys = [x.keys.ravel() for x in map(self.state.tables.get, looked_up) if x]
        if (keys and not self.binary_integers) or numpy_type is object:
            unknown = [b"1", b"23", b"456"] if numpy_type is object else [0]
            known = np.concatenate([*keys, np.array(unknown, numpy_type)])
            if ops.intersection(("StringSplit", "StringSplitV2")):
                return _each(lambda random: b" ".join(random.choice(known, 5)))
            return lambda size, random: np.asarray(random.choice(known, size), numpy_type)
        if self.binary_integers:
            return _numbers(dtype)
        limits = [limit for reader in readers if (limit := self._limit(*reader))]
        is_length = ops & _COUNTERS and tensor in self.shapes and dtype in (tf.int32, tf.int64)
        if is_length and not limits:
            return self._lengths(tensor, numpy_type)
        return _numbers(dtype, min(limits, default=None))

    def _lengths(self, name: str, numpy_type: Any) -> _MakeValues:
        """Returns a function that makes random values for `name`, an input of sequence lengths.

        The function takes a shape and a random generator. The lengths run from 1 to the padded
        length of the sequences in the other inputs. The first is that maximum, as a padded batch
        has one sequence of full length.
        """
        rank = len(self.shapes[name])
        others = (self._size(x, 1) for x in self.shapes if len(self.shapes[x]) > rank)
        longest = min((size[rank if self.is_batched else 0] for size in others), default=1)

        def make(size: Sequence[int], random: np.random.Generator) -> Any:
            lengths = np.asarray(random.integers(1, longest + 1, size), numpy_type)
            lengths.flat[0] = longest
            return lengths

        return make

    def _limit(self, node: Node, place: int) -> int | None:
        """Returns the exclusive upper bound for indices in the node's input number `place`.

        That is the number of rows that a Gather reads from, or the depth of a OneHot. For other ops
        and inputs it is None.
        """
        values = collections.ChainMap(self.graph.values, self.state.variables)
        if node.op in _GATHERS and place == 1:
            return len(x) if np.ndim(x := values.get(self._table(node.input[0]), 0)) else None
        if node.op == "OneHot" and place == 0:
            return int(values.get(node.input[1], 0))
        return None

    def _table(self, tensor: str) -> str:
        node = self.graph.producer(self.graph.origin(tensor))
        return self._table(node.input[0]) if node.op == "ReadVariableOp" else str(node.name)

    def _readers(self, tensor: str, consumers: Any) -> Iterator[tuple[Node, int]]:
        """Yields (node, input index) for the ops that use a tensor's values, past any reshaping.

        It looks through ops that only copy, cast or rearrange values. `consumers` is the result of
        `Graph.consumers`.
        """
        pending, seen = [tensor], set()
        while pending:
            for node in consumers.get(current := pending.pop(), ()):
                if node.op in _PASS_THROUGH and node.name not in seen:
                    seen.add(node.name)
                    pending += [node.name, *(f"{node.name}:{port}" for port in (1, 2))]
                elif node.op:
                    yield node, data_inputs(node).index(current)


def _each(one: Callable[[np.random.Generator], bytes]) -> _MakeValues:
    """Returns a function that fills an array of strings by calling `one` for each element.

    `one` takes a NumPy generator and returns bytes. The result takes a shape and a generator.
    """

    def make(size: Sequence[int], random: np.random.Generator) -> Any:
        return np.array([one(random) for _ in range(int(np.prod(size)))], object).reshape(size)

    return make


def _photo(random: np.random.Generator) -> bytes:
    """Returns a JPEG file of random pixels."""
    pixels = random.integers(0, 256, (_OPEN_SIZE, _OPEN_SIZE, 3), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()
