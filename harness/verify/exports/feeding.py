"""Pairs the inputs of two models, and reads or makes the examples that both run on."""

import functools
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from harness.cli.flagset import Flags
from harness.errors import InputError
from harness.export import comparison, examples, input_files
from harness.export.foreign.base import Port
from harness.export.graph.editable import Arrays
from harness.export.sources import noise
from harness.export.sources.base import Sampler
from harness.export.sources.graph_files import Shape
from harness.verify.exports import pairing
from harness.verify.exports.flags import input_range, pairs
from harness.verify.exports.sides import Side

_FLAG = "--validation_files"
_FROM_FILES, _RANDOM = 256, 64
_MAX_RANDOM_BYTES = 4 << 30
# The permutations from NHWC to NCHW, and back.
LAYOUT_CHANGES = ((0, 3, 1, 2), (0, 2, 3, 1))


@dataclass(frozen=True)
class Link:
    """An input of each model. The second gets the first's values, transposed by any `axes`."""

    first: Port
    second: Port
    axes: Sequence[int] | None


@dataclass(frozen=True)
class Feed:
    """Two models with paired inputs. Its methods take arrays by the first model's names."""

    first: Side
    second: Side
    links: Sequence[Link]

    @property
    def is_batched(self) -> bool:
        """Whether dimension 0 of the inputs is a batch of examples in both models."""
        sides = (self.first, self.second)
        return all(side.is_batched for side in sides) and all(self.shapes().values())

    def shapes(self) -> dict[str, Shape]:
        """Returns the shape of each of the first model's inputs, with what the second adds."""
        found = {}
        for link in self.links:
            own, other = link.first.shape, link.second.shape
            if other and link.axes:
                other = [other[axis] for axis in np.argsort(link.axes)]
            if (known := other if own is None else own) is None:
                raise InputError(
                    f"neither model records the shape of the input {link.first.name}. Pass "
                    "--input_shapes, or --constants if it is a scalar setting."
                )
            found[link.first.name] = [a or b for a, b in zip(known, other or known, strict=True)]
        return found

    def run_first(self, batch: Arrays) -> Arrays:
        """Runs the first model on any number of examples."""
        return self._run(self.first, batch)

    def run_second(self, batch: Arrays) -> Arrays:
        """Runs the second model on any number of examples."""
        return self._run(self.second, self.for_second(batch))

    def for_second(self, batch: Arrays) -> Arrays:
        """Converts a batch to the names, layouts and types of the second model's inputs."""
        found = {}
        for link in self.links:
            value = batch[link.first.name]
            value = value.transpose(link.axes) if link.axes else value
            found[link.second.name] = _cast(value, link.second, self.second)
        return found

    def for_first(self, batch: Arrays) -> Arrays:
        """Converts a batch of the second model's inputs to one of the first's."""
        found = {}
        for link in self.links:
            value = batch[link.second.name]
            value = value.transpose(np.argsort(link.axes)) if link.axes else value
            found[link.first.name] = _cast(value, link.first, self.first)
        return found

    def _run(self, side: Side, batch: Arrays) -> Arrays:
        size = side.batch_size if self.is_batched else None
        if size and size == len(next(iter(batch.values()))):
            size = None
        return comparison.in_batches_of(size, side.run)(batch)


def connect(first: Side, second: Side, flags: Flags) -> Feed:
    """Pairs every input of each model with one of the other, or raises `InputError`."""
    flag, names = "input_node_names", (first.input_names, second.input_names)
    left, right = ({port.name: port for port in side.inputs} for side in (first, second))

    def fits(a: str, b: str) -> bool:
        kinds = {re.sub(r"^u|\d+$", "", port.dtype) for port in (left[a], right[b])}
        return len(kinds) == 1 and _fit(left[a].shape, right[b].shape)

    found = pairing.complete(pairing.given(pairs(flags, flag), *names, flag), *names, fits, flag)
    if any(rest := pairing.unpaired(found, *names)):
        said = [
            f"the {which} model's {', '.join(_described(ports[x]) for x in lone)}"
            for which, ports, lone in zip(("first", "second"), (left, right), rest, strict=True)
            if lone
        ]
        raise InputError(
            f"these inputs have no partner: {', and '.join(said)}. Pair them with "
            f"--{flag}=FIRST=SECOND, or give a scalar its value with --constants=NAME=VALUE."
        )
    return Feed(first, second, [_link(left[a], right[b], flags.transpose_images) for a, b in found])


def _link(first: Port, second: Port, may_transpose: bool) -> Link:
    shape = first.shape or []
    changes = LAYOUT_CHANGES if len(shape) == 4 else ()
    axes = next((x for x in changes if _fit([shape[axis] for axis in x], second.shape)), None)
    if axes and may_transpose:
        return Link(first, second, axes)
    is_text = {port.dtype == "string" for port in (first, second)}
    if _fit(first.shape, second.shape) and len(is_text) == 1:
        return Link(first, second, None)
    remedy = (
        "One is NHWC and the other NCHW. If that is meant, add --transpose_images."
        if axes
        else "Export the second with the same input, or pair others with --input_node_names."
    )
    raise InputError(
        f"the models cannot take the same inputs: the first takes {_described(first)}, and the "
        f"second {_described(second)}. {remedy}"
    )


def _fit(one: Shape | None, other: Shape | None) -> bool:
    """Returns whether one array can have both shapes. Batch sizes may differ."""
    if one is None or other is None:
        return True
    sizes = zip(one[1:], other[1:], strict=False)
    return len(one) == len(other) and all(None in (a, b) or a == b for a, b in sizes)


def _described(port: Port) -> str:
    return f"{port.key} ({port.dtype} {port.shape})"


def _cast(value: Any, port: Port, side: Side) -> Any:
    """Returns `value` in the type of an input, or raises `InputError` if that would change it."""
    # Bytes that go to a quantized input are its codes, and not real numbers to quantize.
    is_codes = (side.kind, port.dtype, value.dtype.itemsize) == ("TFLite", "float32", 1)
    if port.dtype == "string" or is_codes:
        return value
    cast = value.astype(port.dtype, copy=False)
    if cast.dtype.kind != "f" and not np.array_equal(cast, value):
        raise InputError(
            f"{side.path} takes {_described(port)}, which cannot hold the {value.dtype} values "
            f"that the other model gets. Pass {_FLAG} with values that both types hold."
        )
    return cast


def read(feed: Feed, flags: Flags) -> dict[str, Arrays]:
    """Returns examples from all over --validation_files, each under a label that locates it."""
    place, most = flags.validation_files, flags.validation_examples or _FROM_FILES
    random, first = np.random.default_rng(flags.seed or 0), feed.first

    def chosen(count: int) -> list[int]:
        return [int(number) for number in random.permutation(count)[:most]]

    owner = first if first.serving else feed.second
    if not (serving := owner.serving) or Path(place).suffix in input_files.ARRAY_SUFFIXES:
        rows = _rows(feed, place)
        return {f"example {number}": rows[number] for number in chosen(len(rows))}
    if serving.predictor and (paths := serving.predictor.find(place)):
        paths = [paths[number] for number in chosen(len(paths))]
        found = dict(zip(map(str, paths), serving.predictor.load(paths), strict=True))
    elif serving.records:
        records = examples.each_record(*serving.records(_FLAG, place, True), most)
        found = {f"sampled record {number}": x for number, x in enumerate(records)}
    else:
        return {f"example {number}": x for number, x in enumerate(_rows(feed, place)[:most])}
    return {label: _served(feed, owner, batch) for label, batch in found.items()}


def _rows(feed: Feed, place: str) -> list[Arrays]:
    """Reads a file of input values, which may use the names of either model."""
    shapes, first = feed.shapes(), feed.first
    specs = {port.name: (port.dtype, shapes[port.name]) for port in first.inputs}
    failures = []
    for suffix in ("", ":0"):
        for role in (0, 1):
            ports = ((x.first.name, (x.first, x.second)[role]) for x in feed.links)
            keys = {name: port.key.removesuffix(":0") + suffix for name, port in ports}
            inputs = input_files.Inputs(
                specs, keys, feed.is_batched, first.features, first.examples_input
            )
            try:
                return input_files.examples(inputs, place, _FLAG)
            except InputError as error:
                failures.append(error)
    raise failures[0]


def _served(feed: Feed, owner: Side, batch: Arrays) -> Arrays:
    """Converts a batch that the built-in model of `owner` made to one of the first model."""
    assert owner.serving
    own = {}
    for name, value in batch.items():
        key = owner.serving.signature_keys.get(name, name)
        own[pairing.find(key, owner.input_names) or pairing.find(name, owner.input_names)] = value
    batch = {port.name: own[port.name] for port in owner.inputs}
    return batch if owner is feed.first else feed.for_first(batch)


def make(feed: Feed, flags: Flags) -> dict[str, Arrays]:
    """Returns seeded random examples that are valid for the models, each under a label."""
    low, high = input_range(flags)
    random = np.random.default_rng(flags.seed or 0)

    def rows(sample: Sampler, size: int) -> list[Arrays]:
        batch = dict(sample(size, random))
        for name, value in batch.items() if flags["input_range"].present else ():
            if value.dtype.kind == "f":
                batch[name] = random.uniform(low, high, value.shape).astype(value.dtype)
        return list(input_files.rows_of(batch)) if size > 1 else [batch]

    def attempt(way: tuple[Sampler, int]) -> None:
        for row in rows(*way):
            feed.run_first(row)

    # Only the first sequence of a sampled batch has the full length, so batches vary the lengths.
    sizes = (8, 1) if feed.is_batched else (1,)
    usual, *others = itertools.product(_samplers(feed), sizes)
    way = noise.first_accepted(attempt, [usual], others)
    count, found = flags.validation_examples or _RANDOM, rows(*way)
    if count * sum(value.nbytes for value in found[0].values()) > _MAX_RANDOM_BYTES:
        raise InputError(
            f"{count} random examples would take over {_MAX_RANDOM_BYTES >> 30} GB. Lower "
            "--validation_examples."
        )
    while len(found) < count:
        found += rows(*way)
    return {f"random example {number}": x for number, x in enumerate(found[:count])}


def _samplers(feed: Feed) -> Iterator[Sampler]:
    """Yields ways to make the first model's inputs, from the model that shows most about them."""
    first, second, shapes = feed.first, feed.second, feed.shapes()

    def converted(sample: Sampler, convert: Callable[[Arrays], Arrays]) -> Sampler:
        return lambda size, random: convert(sample(size, random))

    for side in (first, second):
        if side.serving:
            yield converted(side.serving.sample, functools.partial(_served, feed, side))
    # Integers are valid floats too, and a TensorFlow graph shows more than the other formats do.
    is_opaque = [side.kind in ("ONNX", "TFLite") for side in (first, second)]
    floats = {("float" in x.first.dtype, "float" in x.second.dtype) for x in feed.links}
    if (False, True) not in floats and ((True, False) in floats or is_opaque == [True, False]):
        theirs = {}
        for link in feed.links:
            shape = shapes[link.first.name]
            theirs[link.second.name] = [shape[axis] for axis in link.axes or range(len(shape))]
        yield from (converted(sample, feed.for_first) for sample in second.samplers(theirs))
    yield from first.samplers(shapes)


def describe(feed: Feed, examples: Mapping[str, Arrays]) -> str:
    """Returns a phrase with the range of each input's values."""
    parts = []
    for name, key, dtype, _ in feed.first.inputs:
        if dtype != "string":
            ends = [float(end) for x in examples.values() for end in (x[name].min(), x[name].max())]
            low, high = round(min(ends), 2), round(max(ends), 2)
            parts.append(f"{key} from {low:g} to {high:g}")
        else:
            parts.append(f"{key} as strings")
    return ", ".join(parts)
