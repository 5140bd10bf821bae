"""Made-up inputs for a graph, as near to real ones as what reads them can tell."""

import collections
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from harness.compat import tf
from harness.export import features
from harness.export.graph.editable import COPIES, Arrays, Graph, Node, data_inputs
from harness.export.graph.tables import READS
from harness.export.sources import parsers
from harness.export.sources.graph_files import Shape
from harness.export.sources.state import State

# What a sample takes for a side that the graph leaves open.
_OPEN_SIZE, _OPEN_LIST = 64, 3
# The sizes to try next, since a table of position embeddings may have fewer rows than that.
SHORTER_SIZES = (16, 4)
# They hand on the values of an input, in another order or another shape.
_CARRIERS = COPIES | {
    *("Cast", "ConcatV2", "ExpandDims", "GatherNd", "Merge", "Pack", "Reshape", "Split"),
    *("Squeeze", "StridedSlice", "Tile", "Transpose", "Unique", "Unpack"),
    *("StringSplit", "StringSplitV2", "SparseToDense", "StringLower", "StaticRegexReplace"),
}
_GATHERS = {"Gather", "GatherV2", "ResourceGather"}
_COUNTERS = {"ReverseSequence", "Max", "Less", "GreaterEqual"}
_DECODERS = ("DecodeJpeg", "DecodePng", "DecodeImage")

# Values for (shape, generator).
_Draw = Callable[[Sequence[int], np.random.Generator], Any]


def noise(kind: Any, shape: Sequence[int | None], batch: int, random: np.random.Generator) -> Any:
    """A batch of numbers whose meaning is unknown."""
    return _numbers(kind)([batch, *(side or _OPEN_SIZE for side in shape[1:])], random)


def _numbers(kind: Any, high: int | None = None) -> _Draw:
    if kind.is_floating:
        return lambda size, random: np.asarray(random.random(size)).astype(kind.as_numpy_dtype)
    # Integers other than pixels may be indices or masks.
    high = high or (256 if kind.name == "uint8" else 2)

    def draw(size: Sequence[int], random: np.random.Generator) -> Any:
        values = np.asarray(random.integers(0, high, size))
        # Zeros may be padding, and many a model fails on a sequence of nothing else.
        if values.ndim and values.shape[-1] > 1 and high > 1:
            values[..., 0] += ~values.any(axis=-1)
        return values.astype(kind.as_numpy_dtype)

    return draw


@dataclass(frozen=True)
class Noise:
    """Batches for a graph's inputs. If `is_timid`, integers are 0 or 1, which suits most uses."""

    graph: Graph
    state: State
    shapes: Mapping[str, Shape]
    is_batched: bool
    is_timid: bool = False
    open_size: int = _OPEN_SIZE

    def sampler(self) -> Callable[[int, np.random.Generator], Arrays]:
        consumers = self.graph.consumers()
        draws = {name: self._for_input(name, consumers) for name in self.shapes}

        def sample(batch: int, random: np.random.Generator) -> Arrays:
            return {name: draw(self._size(name, batch), random) for name, draw in draws.items()}

        return sample

    def _size(self, name: str, batch: int) -> list[int]:
        size = [side or self.open_size for side in self.shapes[name]]
        return [batch, *size[1:]] if self.is_batched else size

    def _for_input(self, name: str, consumers: Any) -> _Draw:
        if not (parser := parsers.find(self.graph, name)):
            return self._draw(name, consumers)
        listed = parsers.features(self.graph, parser)
        draws = [(feature, self._draw(tensor, consumers)) for feature, tensor in listed]

        def one(random: np.random.Generator) -> bytes:
            return features.serialize(
                (x, draw([side or random.integers(1, _OPEN_LIST) for side in x.sides], random))
                for x, draw in draws
            )

        return _each(one)

    def _draw(self, tensor: str, consumers: Any) -> _Draw:
        kind, readers = self.graph.type_of(tensor), list(self._readers(tensor, consumers))
        dtype, ops = kind.as_numpy_dtype, {node.op for node, _ in readers}
        if kind.is_floating:
            return _numbers(kind)
        if ops.intersection(_DECODERS):
            return _each(_photo)
        looked_up = (self.graph.origin(node.input[0]) for node, _ in readers if node.op in READS)
        keys = [x.keys.ravel() for x in map(self.state.tables.get, looked_up) if x]
        if (keys and not self.is_timid) or dtype is object:
            unknown = [b"1", b"23", b"456"] if dtype is object else [0]
            known = np.concatenate([*keys, np.array(unknown, dtype)])
            if ops.intersection(("StringSplit", "StringSplitV2")):
                return _each(lambda random: b" ".join(random.choice(known, 5)))
            return lambda size, random: np.asarray(random.choice(known, size), dtype)
        if self.is_timid:
            return _numbers(kind)
        limits = [limit for reader in readers if (limit := self._limit(*reader))]
        if (
            not limits
            and ops & _COUNTERS
            and tensor in self.shapes
            and kind in (tf.int32, tf.int64)
        ):
            return self._lengths(tensor, dtype)
        return _numbers(kind, min(limits, default=None))

    def _lengths(self, name: str, dtype: Any) -> _Draw:
        """Those of the sequences in another input. The first fills its row, as the longest does."""
        rank = len(self.shapes[name])
        others = (self._size(x, 1) for x in self.shapes if len(self.shapes[x]) > rank)
        longest = min((size[rank if self.is_batched else 0] for size in others), default=1)

        def draw(size: Sequence[int], random: np.random.Generator) -> Any:
            lengths = np.asarray(random.integers(1, longest + 1, size), dtype)
            lengths.flat[0] = longest
            return lengths

        return draw

    def _limit(self, node: Node, place: int) -> int | None:
        """The number of rows or classes, if the node takes indices there."""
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
        pending, seen = [tensor], set()
        while pending:
            for node in consumers.get(current := pending.pop(), ()):
                if node.op in _CARRIERS and node.name not in seen:
                    seen.add(node.name)
                    pending += [node.name, *(f"{node.name}:{port}" for port in (1, 2))]
                elif node.op:
                    yield node, data_inputs(node).index(current)


def _each(one: Callable[[np.random.Generator], bytes]) -> _Draw:
    def draw(size: Sequence[int], random: np.random.Generator) -> Any:
        return np.array([one(random) for _ in range(int(np.prod(size)))], object).reshape(size)

    return draw


def _photo(random: np.random.Generator) -> bytes:
    pixels = random.integers(0, 256, (_OPEN_SIZE, _OPEN_SIZE, 3), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()
