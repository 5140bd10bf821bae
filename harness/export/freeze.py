"""Freezing: from a checkpoint to an export that appears only once it has passed its checks."""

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
from harness.export.graph import draws, folding
from harness.export.graph.editable import Arrays, Graph, Runner
from harness.export.options import ExportOptions, holds_its_ends, is_graph_def
from harness.export.quantization import calibration, quantizers
from harness.export.sources import earlier_export, graph_files, meta_graph, model, stored_graph
from harness.export.sources.base import ExportSource
from harness.spec import Model

log = logging.getLogger(__name__)

# Gives the model that a manifest names.
Models = Callable[[str], list[Model]]


def freeze(options: ExportOptions, recognise: model.Recogniser, models: Models) -> None:
    """Loads, simplifies, verifies, quantizes, writes and verifies again."""
    format_ = formats.load(options.format)
    with _load(options, recognise, models) as source:
        graph, mode = source.graph, _mode(options, source)
        calibrating, held_out = examples.read(options, source)

        log.info("Simplifying the graph, and comparing it with %s.", source.compared_with)
        folding.simplify(graph, copies_kernels=bool(calibrating) and format_.quantizes_products)
        verify.require_faithful(source, mode, options.batch_size or source.usual_batch_size)

        # Only the ranges are found here. Each format puts in quantizers of its own kind.
        symmetric = format_.is_symmetric(options.symmetric, bool(options.use_qdq))
        ranges = _calibrate(source, calibrating, format_, symmetric)
        gain = format_.gain(mode, symmetric if ranges else quantizers.has_qdq(graph))
        batch_size, signature = _fix_batch(source, options), _signature(source, format_)
        as_text, float_bytes = options.write_text_graphdef, graph.weight_bytes
        writing = WriteOptions(graph, mode, signature.keys, ranges, symmetric, as_text)

        with manifest.replacing(options.output_file, _assets(source, options)) as (
            scratch,
            content,
        ):
            content.update(format=options.format, mode=mode, **source.origin)
            content.update(describing.describe(source, signature, batch_size))
            (sample,) = source.samples(batch_size or 1)
            twin = draws.fixed(graph)
            content |= format_.write(writing, scratch) or {}
            with _opened(options.format, writing, twin, signature, scratch, sample) as run:
                content |= verify.require_close(
                    source, run, batch_size, mode, held_out, options.max_error
                )
    describing.report(options.output_file, content, gain, source.compared_with)
    describing.warn_of_little_gain(content, float_bytes, options, symmetric)


def _load(
    options: ExportOptions, recognise: model.Recogniser, models: Models
) -> AbstractContextManager[ExportSource]:
    """A stored graph if the user names nodes or it is not ours; otherwise our model, rebuilt."""
    name, subgraph = options.checkpoint, options.subgraph
    is_whole_graph = name and is_graph_def(name) and not (subgraph.inputs or subgraph.outputs)
    path = Path(name or ".").expanduser()
    if is_whole_graph and manifest.describes_an_export(manifest.path_of(path)):
        return earlier_export.load(path, subgraph, models)
    if name and (subgraph.outputs or holds_its_ends(name)):
        return meta_graph.load(graph_files.read(name, options.input_graph), subgraph)
    name = name and hub_cache.resolve(name, "--checkpoint")
    checkpoint = loading.locate(name, "--checkpoint") if name else None
    if checkpoint and checkpoint.describe().model.startswith(OWN_PREFIX):
        return meta_graph.load(stored_graph.read(checkpoint), subgraph)
    return model.load(checkpoint, recognise)


@contextlib.contextmanager
def _opened(
    name: str, written: WriteOptions, twin: Graph, signature: Signature, path: Path, sample: Arrays
) -> Iterator[Runner]:
    """An export that samples is only tried. A copy with fixed draws is written and compared."""
    with tempfile.TemporaryDirectory() as scratch:
        if twin is not written.graph:
            with formats.opened(name, path, signature) as run:
                run(sample)
            path = Path(scratch, "twin")
            formats.load(name).write(dataclasses.replace(written, graph=twin), path)
        written.graph.values.clear()
        with formats.opened(name, path, signature) as run:
            yield run


def _assets(source: ExportSource, options: ExportOptions) -> dict[str, bytes]:
    names = labels.read(options.labels_file) if options.labels_file else ()
    return {**source.assets, **labels.as_asset(names)}


def _mode(options: ExportOptions, source: ExportSource) -> Mode:
    if quantizers.has_quantizers(source.graph):
        if options.calibration_files or options.float16_weights:
            raise InputError(
                "the checkpoint was trained with quantizers, which need neither calibration nor "
                "float16. Drop that flag" + ", or add --noquantize" * bool(source.serving) + "."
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
    if not batches:
        return {}
    log.info("Calibrating on %d examples.", len(batches))
    if size := source.batch_size:
        batches = [{name: x.repeat(size, 0) for name, x in batch.items()} for batch in batches]
    return calibration.calibrate(source.graph, batches, symmetric, format_.quantizes_products)


def _fix_batch(source: ExportSource, options: ExportOptions) -> int | None:
    if options.batch_size and not source.is_batched:
        raise InputError("--batch_size: the graph's inputs have no batch. Give --input_shapes.")
    size = options.batch_size or source.usual_batch_size or source.batch_size
    if source.batch_size not in (None, size):
        raise InputError(
            f"--batch_size: the graph runs only at {source.batch_size}. Drop the flag."
        )
    for name in source.graph.inputs if size else ():
        source.graph.nodes[name].attr["shape"].shape.dim[0].size = size
    return size


def _signature(source: ExportSource, format_: Format) -> Signature:
    inputs, outputs = source.graph.inputs, source.graph.outputs
    keys = {name: format_.key(source.signature_keys.get(name, name)) for name in inputs + outputs}
    return Signature(inputs, outputs, keys)
