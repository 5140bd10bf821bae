"""Freezes a checkpoint into an export, whose file appears only after it has passed its checks."""

import contextlib
import dataclasses
import logging
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from harness.checkpoints import hub_cache, loading
from harness.checkpoints.manifest import OWN_PREFIX
from harness.errors import InputError
from harness.export import describing, examples, formats, labels, manifest, verify
from harness.export.formats.base import Format, Mode, Signature, WriteOptions
from harness.export.graph import folding, random_ops
from harness.export.graph.editable import Arrays, Graph, Runner
from harness.export.options import ExportOptions, is_graph_def, is_self_contained
from harness.export.quantization import calibration, quantizers
from harness.export.sources import earlier_export, graph_files, meta_graph, model, stored_graph
from harness.export.sources.base import ExportSource
from harness.spec import Model

log = logging.getLogger(__name__)

# Looks up built-in models by the name that a manifest records.
Models = Callable[[str], list[Model]]


def freeze(options: ExportOptions, recognise: model.Recogniser, models: Models) -> None:
    """Writes the export that `options` describes, and its manifest.

    Loads the model, simplifies its graph, checks it against the original, quantizes it, writes it,
    and checks the written file in its own runtime.

    Args:
        options: The checked flags.
        recognise: Identifies the built-in model that a checkpoint belongs to.
        models: Looks up a built-in model by the name in an earlier export's manifest.
    """
    format_ = formats.load(options.format)
    with _load(options, recognise, models) as source:
        graph, mode = source.graph, _mode(options, source)
        calibrating, held_out = examples.read(options, source)

        log.info("Simplifying the graph, and comparing it with %s.", source.compared_with)
        folding.simplify(graph, copies_kernels=bool(calibrating) and format_.quantizes_matmuls)
        verify.require_faithful(source, mode, options.batch_size or source.usual_batch_size)

        # Only the ranges are found here. Each format inserts its own kind of quantization ops.
        symmetric = format_.is_symmetric(options.symmetric, bool(options.use_qdq))
        ranges = _calibrate(source, calibrating, format_, symmetric)
        gain = format_.gain(mode, symmetric if ranges else quantizers.has_qdq(graph))
        batch_size, signature = _fix_batch(source, options), source.signature(format_.key)
        as_text, float_bytes = options.write_text_graphdef, graph.weight_bytes
        writing = WriteOptions(graph, mode, signature.keys, ranges, symmetric, as_text)

        assets = _assets(source, options)
        with manifest.replacing(options.output_file, assets) as (scratch, content):
            content.update(format=options.format, mode=mode, **source.origin)
            content.update(describing.describe(source, signature, batch_size))
            (sample,) = source.samples(batch_size or 1)
            deterministic = random_ops.with_fixed_values(graph)
            content |= format_.write(writing, scratch) or {}
            with _opened(options.format, writing, deterministic, signature, scratch, sample) as run:
                content |= verify.require_close(
                    source, run, batch_size, mode, held_out, options.max_error
                )
    describing.report(options.output_file, content, gain, source.compared_with)
    describing.warn_of_little_gain(content, float_bytes, options, symmetric)


def _load(
    options: ExportOptions, recognise: model.Recogniser, models: Models
) -> AbstractContextManager[ExportSource]:
    """Returns a context manager that loads --checkpoint, and yields it as an `ExportSource`.

    A built-in model is rebuilt from its code, unless the user names output nodes. Anything else is
    read from its stored graph.

    Args:
        options: The checked flags.
        recognise: Identifies the built-in model that a checkpoint belongs to.
        models: Looks up a built-in model by the name in an earlier export's manifest.
    """
    name, subgraph = options.checkpoint, options.subgraph
    is_whole_graph = name and is_graph_def(name) and not (subgraph.inputs or subgraph.outputs)
    path = Path(name or ".").expanduser()
    if is_whole_graph and manifest.describes_an_export(manifest.path_of(path)):
        return earlier_export.load(path, subgraph, models)
    if name and (subgraph.outputs or is_self_contained(name)):
        return meta_graph.load(graph_files.read(name, options.input_graph), subgraph)
    name = name and hub_cache.resolve(name, "--checkpoint")
    checkpoint = loading.locate(name, "--checkpoint") if name else None
    if checkpoint and checkpoint.describe().model.startswith(OWN_PREFIX):
        return meta_graph.load(stored_graph.read(checkpoint), subgraph)
    return model.load(checkpoint, recognise)


@contextlib.contextmanager
def _opened(
    name: str,
    written: WriteOptions,
    deterministic: Graph,
    signature: Signature,
    path: Path,
    sample: Arrays,
) -> Iterator[Runner]:
    """Opens a newly written export in its runtime, and yields a function that runs one batch.

    If the graph has random ops, its outputs cannot be compared with the original model's. The
    export is then only run once, and `deterministic` is written to a temporary file and opened in
    its place.

    Args:
        name: The export's format, such as "onnx".
        written: What the export was written from. Its graph's weights are cleared, to free memory.
        deterministic: A copy of that graph with fixed values for its random ops, or the same object
            if it has none.
        signature: The names of the inputs and outputs.
        path: The export.
        sample: A batch of inputs, for the single run of an export that has random ops.
    """
    with tempfile.TemporaryDirectory() as scratch:
        if deterministic is not written.graph:
            with formats.opened(name, path, signature) as run:
                run(sample)
            path = Path(scratch, "deterministic")
            formats.load(name).write(dataclasses.replace(written, graph=deterministic), path)
        written.graph.values.clear()
        with formats.opened(name, path, signature) as run:
            yield run


def _assets(source: ExportSource, options: ExportOptions) -> dict[str, bytes]:
    """Returns the files to write beside the export, such as class names and a vocabulary.

    The result maps file names to contents. They are those that came with the model `source`, except
    that --labels_file replaces its class names.
    """
    names = labels.read(options.labels_file) if options.labels_file else ()
    return {**source.assets, **labels.as_asset(names)}


def _mode(options: ExportOptions, source: ExportSource) -> Mode:
    """Returns how the export will be quantized, such as "float32" or "int8_weights".

    The flags in `options` decide, unless the graph of `source` has quantization ops from training.
    Then it is "int8_trained", and --calibration_files or --float16_weights raises `InputError`.
    """
    if quantizers.has_quantizers(source.graph):
        if options.calibration_files or options.float16_weights:
            flag = "--float16_weights" if options.float16_weights else "--calibration_files"
            other = ", or add --noquantize to export it without them" if source.serving else ""
            raise InputError(
                f"{flag} cannot be used here: the checkpoint was trained with quantizers, so it is "
                f"exported as int8 with its trained ranges. Remove {flag}{other}."
            )
        return "int8_trained"
    if options.calibration_files:
        return "int8_calibrated"
    if options.quantize:
        return "int8_weights"
    return "float16_weights" if options.float16_weights else "float32"


def _calibrate(
    source: ExportSource, batches: Sequence[Arrays], format_: Format, symmetric: bool
) -> dict[str, calibration.Range]:
    """Runs the model on real examples, and returns the int8 range of each activation, by name.

    Args:
        source: The model to export.
        batches: The examples, each a batch of one. If there are none, the result is empty.
        format_: The export's format, which decides whether the outputs of matmuls are quantized.
        symmetric: Whether the quantizers will be symmetric around zero.
    """
    if not batches:
        return {}
    log.info("Calibrating on %d examples.", len(batches))
    if size := source.batch_size:
        batches = [{name: x.repeat(size, 0) for name, x in batch.items()} for batch in batches]
    return calibration.calibrate(source.graph, batches, symmetric, format_.quantizes_matmuls)


def _fix_batch(source: ExportSource, options: ExportOptions) -> int | None:
    """Fixes the batch size of the inputs of `source.graph`, in place, and returns that size.

    The size is --batch_size, or else the model's default, or else the only size that the graph runs
    at. If there is none, the graph is left to accept any, and the result is None. Raises
    `InputError` if the graph cannot have the requested size.
    """
    if options.batch_size and not source.is_batched:
        raise InputError(
            "--batch_size cannot be used, because the graph's inputs have no batch dimension. "
            "Remove --batch_size, and set the inputs' full shapes with --input_shapes."
        )
    size = options.batch_size or source.usual_batch_size or source.batch_size
    if source.batch_size not in (None, size):
        raise InputError(
            f"--batch_size={size} cannot be used, because the graph runs only at batch size "
            f"{source.batch_size}. Remove --batch_size."
        )
    if size:
        source.graph.set_batch_size(size)
    return size
