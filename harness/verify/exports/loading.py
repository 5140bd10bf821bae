"""Finds out what each of the two models is, and loads it in its own runtime."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from harness import app, registry
from harness.cli.flagset import Flags, FlagSet
from harness.compat import tf
from harness.errors import InputError
from harness.export import features, foreign, manifest, options
from harness.export.features import Feature
from harness.export.foreign.base import share_a_batch
from harness.export.graph.editable import Arrays
from harness.export.options import SubgraphSpec
from harness.export.sources import graph_files, noise
from harness.export.sources.base import Sampler
from harness.export.sources.graph_files import Shape
from harness.verify.exports import checkpoints, stored
from harness.verify.exports.flags import pairs
from harness.verify.exports.sides import Side

_OPEN_SIZES = (64, *noise.SHORTER_SIZES)


@contextlib.contextmanager
def opened(first: Path, second: Path, flags: Flags, python: Path | None) -> Iterator[list[Side]]:
    """Yields both models, loaded. `python` runs the first, unless it is None."""
    paths = [options.newest_version(path) for path in (first, second)]
    export_flags, whole = _as_for_freeze(flags)
    inputs, outputs = pairs(flags, "input_node_names"), pairs(flags, "output_node_names")
    for name in ("input_graph", "use_moving_averages"):
        if flags[name].present and all(map(_is_export, paths)):
            raise InputError(f"--{name} applies to a checkpoint, and neither model is. Remove it.")
    sides: dict[int, Side] = {}
    with contextlib.ExitStack() as stack:
        manifests = [_manifest(path) for path in paths]
        # A checkpoint comes last, because the other model can tell which of its nodes to run.
        for place in sorted((0, 1), key=lambda place: not _is_export(paths[place])):
            path, described, old = paths[place], manifests[place], None if place else python
            wanted = dataclasses.replace(
                whole,
                inputs=[pair[place] for pair in inputs],
                outputs=[pair[place] for pair in outputs],
                shapes=() if place and (_is_export(path) or whole.shapes[1:]) else whole.shapes,
            )
            with _in_our_words(path):
                if format_ := foreign.format_of(path):
                    opening = _foreign(format_, path, wanted, old)
                elif _is_export(path):
                    opening = stored.opened(graph_files.read(str(path)), wanted, described, old)
                else:
                    peer = sides.get(1 - place), manifests[1 - place]
                    opening = checkpoints.opened(path, wanted, export_flags, *peer, old)
                sides[place] = _with_manifest(stack.enter_context(opening), described)
        if unused := set(whole.constants).difference(*(x.constants for x in sides.values())):
            raise InputError(
                f"--constants: neither model needs a placeholder {min(unused)}. Correct its name, "
                "or remove it."
            )
        yield [_taking_examples(sides[place], sides[1 - place]) for place in (0, 1)]


def _is_export(path: Path) -> bool:
    return bool(foreign.format_of(path)) or options.is_self_contained(str(path))


def _as_for_freeze(flags: Flags) -> tuple[Flags, SubgraphSpec]:
    """Returns the flags of `harness.freeze` that ours amount to, and its reading of them."""

    def define(all_flags: FlagSet) -> None:
        options.define_flags(all_flags)
        registry.define_export_flags(all_flags, registry.models())

    shared = ("input_shapes", "constants", "input_graph", "use_moving_averages", "validation_files")
    with tempfile.TemporaryDirectory() as scratch:
        # The two files are never opened. They are named because `harness.freeze` requires them.
        required = [f"--checkpoint={scratch}/in.pb", f"--output_file={scratch}/out.pb"]
        parsed = app.parse(define, [*required, "--allow_sampling"])
        for name in shared:
            parsed[name].value = flags[name].value
        return parsed, options.read(parsed).subgraph


@contextlib.contextmanager
def _in_our_words(path: Path) -> Iterator[None]:
    """Rewords the errors of the loaders of `harness.freeze`, which name flags that we lack."""
    try:
        yield
    except InputError as error:
        said = str(error).removeprefix("--checkpoint: ")
        said = said.replace("--list_nodes", f"'harness freeze --checkpoint={path} --list_nodes'")
        raise InputError(said if str(path) in said else f"{path}: {said}") from None


def _manifest(path: Path) -> Mapping[str, Any]:
    """Returns the manifest of an export, or an empty mapping if it has none that fits the file."""
    if _is_export(path) and manifest.describes_an_export(manifest.path_of(path)):
        with contextlib.suppress(InputError):
            return manifest.read(path, "")
    return {}


def _with_manifest(side: Side, described: Mapping[str, Any]) -> Side:
    """Returns `side` with what its manifest adds: signature keys, features and the model."""
    if not described:
        if _is_export(side.path) and manifest.describes_an_export(manifest.path_of(side.path)):
            note = f"{manifest.path_of(side.path)} does not fit its export, and was ignored."
            return dataclasses.replace(side, notes=[*side.notes, note])
        return side
    keys = {entry["name"]: entry["key"] for entry in described["inputs"] + described["outputs"]}
    serving = None
    if name := described.get("model"):
        serving = registry.models(name)[0].serving(described["config"], described["serving"])
    return dataclasses.replace(
        side,
        inputs=[port._replace(key=keys.get(port.name, port.key)) for port in side.inputs],
        outputs={name: (keys.get(name, x[0]), *x) for name, x in side.outputs.items()},
        serving=serving,
        features=[Feature(*map(x.get, Feature._fields)) for x in described.get("features", ())],
    )


@contextlib.contextmanager
def _foreign(name: str, path: Path, wanted: SubgraphSpec, python: Path | None) -> Iterator[Side]:
    """Loads an ONNX or TFLite file. `name` is its format."""
    kind = {"onnx": "ONNX", "tflite": "TFLite"}[name]
    if python:
        raise InputError(
            f"--reference_python runs the first model on the old TensorFlow, but {path} is {kind}. "
            "Put the TensorFlow model first, or remove the flag."
        )
    with foreign.opened(name, path) as model:
        keys = {port.name: port.key.removesuffix(":0") for port in model.inputs}
        keys = {name: key for name, key in keys.items() if key in wanted.constants}
        constants = {
            x.name: np.full([1] * len(x.shape or ()), wanted.constants[keys[x.name]], x.dtype)
            for x in model.inputs
            if x.name in keys
        }
        ports = [port for port in model.inputs if port.name not in constants]
        if wanted.shapes and len(wanted.shapes) != len(ports):
            raise InputError(
                f"--input_shapes needs a shape for each of {', '.join(x.key for x in ports)}, but "
                f"has {len(wanted.shapes)}. Pass one per input, in that order, separated by colons."
            )
        if wanted.shapes:
            ports = [x._replace(shape=shape) for x, shape in zip(ports, wanted.shapes, strict=True)]
        dtypes = {port.name: port.dtype for port in ports}
        yield Side(
            path,
            kind,
            model.runtime,
            ports,
            {port.name: (port.key,) for port in model.outputs},
            lambda batch: model.run({**batch, **constants}),
            lambda shapes: (_sampler(dtypes, shapes, model.index_limits, x) for x in _OPEN_SIZES),
            model.size_bytes,
            model.precision,
            constants={key: wanted.constants[key] for key in keys.values()},
        )


def _sampler(
    dtypes: Mapping[str, str], shapes: Mapping[str, Shape], limits: Mapping[str, int], size: int
) -> Sampler:
    """Returns a maker of random inputs. `size` is the size of the dimensions that are unknown."""
    is_batched = share_a_batch(shapes.values())

    def values(name: str, batch: int, random: np.random.Generator) -> Any:
        dims: Sequence[int] = [dim or size for dim in shapes[name]]
        dims = [batch, *dims[1:]] if is_batched else dims
        if dtypes[name] == "string":
            return features.as_array(random.integers(0, 1000, dims).astype(str), "string")
        if name in limits:
            return random.integers(0, limits[name], dims).astype(dtypes[name])
        return noise.noise(tf.as_dtype(dtypes[name]), [1, *dims], 1, random)[0, ...]

    return lambda batch, random: {name: values(name, batch, random) for name in dtypes}


def _taking_examples(side: Side, peer: Side) -> Side:
    """Returns `side`, made to take `tf.train.Example`s if `peer` does and it takes their features.

    ONNX and TFLite cannot parse examples, so such an export has an input for each feature.
    """
    known = {feature.name: feature for feature in peer.features}
    parts = {x.name: known[key] for x in side.inputs if (key := x.key.removesuffix(":0")) in known}
    if side.examples_input or not peer.examples_input or len(parts) < len(side.inputs):
        return side
    (port,) = (port for port in peer.inputs if port.name == peer.examples_input)

    def run(batch: Arrays) -> Arrays:
        return side.run(features.columns(parts, batch[port.name]))

    return dataclasses.replace(
        side,
        inputs=[port._replace(shape=[side.batch_size])],
        run=run,
        samplers=peer.samplers,
        features=peer.features,
        examples_input=port.name,
    )
