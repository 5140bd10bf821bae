"""From a checkpoint to an export that appears only once it has passed its checks."""

import contextlib
import json
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from harness import files
from harness.bundle import OWN_PREFIX
from harness.checkpoints import assets, hub_cache, loading
from harness.cli.flagset import Flags
from harness.compat import tf
from harness.errors import InputError
from harness.export import (
    calibration,
    checking,
    describing,
    examples,
    foreign,
    formats,
    manifest,
    meta_graphs,
    quantizing,
    simplifying,
    stored_graph,
    verdicts,
)
from harness.export import subject as subjects
from harness.export.flags import is_saved_model, read_cut
from harness.export.graph import Arrays, Graph
from harness.export.plan import Ends, Mode, Plan
from harness.export.subject import Subject
from harness.version import __version__

log = logging.getLogger(__name__)

_SYNTHETIC_EXAMPLES = 8
_LITTLE_GAIN, _TINY_BYTES = 0.75, 1e6


def freeze(flags: Flags, output: Path) -> None:
    with _subject(flags) as subject:
        graph, mode = subject.graph, _mode(flags, subject)
        calibrating, held_out = examples.for_flags(flags, subject)
        original = checking.in_batches_of(subject.batch_size, subject.reference)
        random = np.random.default_rng(0)
        samples = [subject.sample(batch, random) for batch in (1, 3)]
        log.info("Simplifying the graph, and comparing it with the checkpoint.")
        simplifying.simplify(graph)
        verdicts.require_faithful(subject, original, samples, mode)

        symmetric = _is_symmetric(flags)
        ranges = _calibrate(subject, calibrating, flags) if calibrating else {}
        batch_size = _fix_batch(graph, subject, flags)
        keys = _signature_keys(subject, flags)
        ends = Ends(graph.inputs, graph.outputs, keys)
        described = describing.describe_ends(subject, ends, batch_size)
        if mode != "float32":
            samples = [subject.sample(1, random) for _ in range(_SYNTHETIC_EXAMPLES)]
        is_signed = symmetric if ranges else quantizing.has_qdq(graph)
        float_bytes = graph.weight_bytes
        format_ = formats.load(flags.format)
        with _replacing(output) as (scratch, content):
            format_.write(
                Plan(graph, mode, keys, ranges, symmetric, flags.write_text_graphdef), scratch
            )
            graph.values.clear()
            with formats.opened(flags.format, scratch, ends) as run:
                run, original = (checking.in_batches_of(batch_size, x) for x in (run, original))
                difference = checking.compare(
                    original,
                    run,
                    held_out or samples,
                    _scores(subject),
                    subject.align,
                    mode == "float32",
                )
                verdicts.require_close(difference, mode, flags.max_error, bool(held_out))
                seconds = checking.latency(run, samples[0])
            content.update(
                version=manifest.VERSION,
                format=flags.format,
                mode=mode,
                **described,
                preprocessing=dict(subject.serving.preprocessing) if subject.serving else {},
                size_bytes=sum(path.stat().st_size for path in manifest.members(scratch)),
                sha256=manifest.digest(scratch),
                error=describing.describe_error(difference, bool(held_out)),
                latency_ms=round(1000 * seconds, 3),
                **subject.origin,
                versions={"harness": __version__, "tensorflow": tf.__version__},
            )
    for name, asset in subject.assets.items():
        with files.replacing(assets.beside_export(output, name)) as scratch:
            scratch.write_bytes(asset)
    if mode != "float32" and content["size_bytes"] > _LITTLE_GAIN * float_bytes > _TINY_BYTES:
        log.warning("most weights are still float32, since they lie in layers of other kinds.")
    describing.report(output, content, is_signed)


def _subject(flags: Flags) -> contextlib.AbstractContextManager[Subject]:
    def cut(meta: meta_graphs.MetaGraph) -> contextlib.AbstractContextManager[Subject]:
        return foreign.subject(meta, foreign.Cut(*read_cut(flags), flags.use_moving_averages))

    name = flags.checkpoint
    if name and (flags.output_node_names or is_saved_model(name)):
        return cut(meta_graphs.read(name))
    name = name and hub_cache.resolve(name, "--checkpoint")
    checkpoint = loading.locate(name, "--checkpoint") if name else None
    if checkpoint and checkpoint.describe().model.startswith(OWN_PREFIX):
        return cut(stored_graph.read(checkpoint))
    return subjects.of_our_model(checkpoint, flags)


def _mode(flags: Flags, subject: Subject) -> Mode:
    if quantizing.has_quantizers(subject.graph):
        if flags.calibration_files or flags.float16_weights:
            raise InputError(
                "the checkpoint was trained with quantizers, which need neither calibration nor "
                "float16. Drop that flag" + ", or add --noquantize" * bool(subject.serving) + "."
            )
        return "int8_trained"
    if flags.calibration_files:
        return "int8_calibrated"
    if flags.quantize:
        return "int8_weights"
    return "float16_weights" if flags.float16_weights else "float32"


def _signature_keys(subject: Subject, flags: Flags) -> dict[str, str]:
    names = subject.graph.inputs + subject.graph.outputs
    keys = {name: subject.signature_keys.get(name, name) for name in names}
    if flags.format == "tflite":  # Its signature is that of a Python function.
        return {name: re.sub(r"\W", "_", key) for name, key in keys.items()}
    return keys


def _is_symmetric(flags: Flags) -> bool:
    usual = flags.format == "onnx" or flags.use_qdq
    return flags.format != "tflite" and bool(usual if flags.symmetric is None else flags.symmetric)


def _calibrate(subject: Subject, batches: Sequence[Arrays], flags: Flags) -> dict[str, Any]:
    log.info("Calibrating on %d examples.", len(batches))
    if size := subject.batch_size:
        batches = [{name: x.repeat(size, 0) for name, x in batch.items()} for batch in batches]
    # TFLite stores a matrix as int8 only if the result of its product is int8 too.
    after_products = flags.format == "tflite"
    return calibration.calibrate(subject.graph, batches, _is_symmetric(flags), after_products)


def _fix_batch(graph: Graph, subject: Subject, flags: Flags) -> int | None:
    size: int | None = flags.batch_size or subject.batch_size
    if subject.batch_size not in (None, size):
        raise InputError(
            f"--batch_size: the graph runs only at {subject.batch_size}. Drop the flag."
        )
    for name in graph.inputs if size else ():
        graph.nodes[name].attr["shape"].shape.dim[0].size = size
    return size


def _scores(subject: Subject) -> str | None:
    """The output that holds class scores."""
    if subject.serving:
        return subject.serving.scores
    graph = subject.graph
    return next((name for name in graph.outputs if graph.nodes[name].op == "Softmax"), None)


@contextlib.contextmanager
def _replacing(output: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Yields a scratch path and the manifest to fill. Both take their places if all goes well."""
    files.make_directory(output.parent, "--output_file")
    content: dict[str, Any] = {}
    with files.replacing(manifest.path_of(output)) as described, files.replacing(output) as scratch:
        yield scratch, content
        described.write_text(json.dumps(content, indent=2) + "\n")
