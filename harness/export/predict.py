"""Runs an export on the user's files or text, using its manifest to interpret them."""

import collections
import contextlib
import itertools
import json
import logging
import shutil
import sys
import tempfile
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from harness.cli.flagset import Flags, set_if_unset
from harness.errors import InputError
from harness.export import comparison, describing, foreign, formats, input_files, labels, manifest
from harness.export.features import Feature
from harness.export.formats.base import Signature
from harness.export.graph.editable import Arrays, Runner
from harness.export.input_files import ARRAY_SUFFIXES, Inputs
from harness.export.options import SubgraphSpec
from harness.export.sources import graph_files, meta_graph
from harness.spec import Answer, Model, Predictor
from harness.storage import atomic, files

log = logging.getLogger(__name__)

_BATCH = 16
_INPUT = "the input"


@contextlib.contextmanager
def opened(path: Path, described: Mapping[str, Any]) -> Iterator[Runner]:
    """Loads an export whose manifest is `described`, and yields a function that runs one batch.

    The function accepts any number of examples, even if the export has a fixed batch size.
    """
    with formats.opened(described["format"], path, Signature.from_manifest(described)) as run:
        yield comparison.in_batches_of(_built_in_batch(described), run)


@contextlib.contextmanager
def opened_without_manifest(path: Path) -> Iterator[tuple[Mapping[str, Any], Runner]]:
    """Loads a model that another program exported, such as an Estimator or tf2onnx.

    Yields the entries that its manifest would have, and a function that runs one batch.
    """
    if name := foreign.format_of(path):
        with foreign.opened(name, path) as model:
            described = model.as_manifest()
            yield described, comparison.in_batches_of(_built_in_batch(described), model.run)
        return
    whole = SubgraphSpec((), (), (), {}, False, True, None, None, False)
    with contextlib.ExitStack() as stack:
        try:
            source = stack.enter_context(meta_graph.load(graph_files.read(str(path)), whole))
        except InputError as error:
            cause = str(error).removeprefix("--checkpoint: ")
            remedy = " Pass that flag to harness.freeze, and run its export." * ("--" in cause)
            raise InputError(f"--model: {cause}{remedy}") from None
        if size := source.batch_size:
            source.graph.set_batch_size(size)
        described = describing.describe(source, source.signature(), size)
        yield {**described, "assets": []}, comparison.in_batches_of(size, source.reference)


def predict(
    path: Path,
    described: Mapping[str, Any],
    flags: Flags,
    operands: list[str],
    models: Callable[[str], list[Model]],
    runner: Runner | None = None,
) -> None:
    """Runs an export on the inputs, and prints the results or writes them to --output_file.

    Args:
        path: The export.
        described: Its manifest.
        flags: The flags of `harness.predict`.
        operands: The inputs from the command line: file names, literal text, or "-".
        models: Looks up a built-in model by the name in the manifest.
        runner: Runs one batch, if the export is already loaded.
    """
    are_arrays = all(Path(operand).suffix in ARRAY_SUFFIXES for operand in operands)
    predictor, inputs = None if are_arrays else _predictor(described, models), _inputs(described)
    _use_own_files(path, described, flags, predictor)
    target, kept = Path(flags.output_file or "").expanduser(), collections.defaultdict(list)
    files.make_directory(target.parent, "--output_file")
    opening = contextlib.nullcontext(runner) if runner else opened(path, described)
    with opening as export, tempfile.TemporaryDirectory() as scratch:
        operands = list(_with_stdin(operands, flags.stdin_format, predictor, inputs, Path(scratch)))

        def run(batch: Arrays) -> Arrays:
            outputs = export(batch)
            for name, value in outputs.items() if target.suffix == ".npz" else ():
                kept[name].append(value)
            return outputs

        if predictor:
            answers = _with_cuts_marked(predictor.answer(run, flags, operands))
        else:
            show = _arrays if are_arrays and not target.name else _answers
            answers = show(map(run, _batches(described, inputs, operands)), described, flags)
        if target.suffix == ".jsonl":
            _write_lines(answers, target)
            return
        rows = []
        for answer in answers:
            rows += [answer.rows] if answer.fields else []
            if not (target.name and answer.fields):
                print(answer.line, flush=True)
    if target.name:
        if any(count != 1 for count in rows):
            kept["input_index"] = [np.repeat(np.arange(len(rows)), rows)]
        _write_arrays(kept, target)


def _with_cuts_marked(answers: Iterable[Answer]) -> Iterator[Answer]:
    """Yields the predictions `answers`, noting in each how many input tokens were cut off, if any.

    The note goes into both the printed line and the JSON fields. After the last answer, one warning
    is logged that lists the truncated inputs.
    """
    cut = []
    for number, answer in enumerate(answers, 1):
        if count := answer.truncated:
            cut.append(number)
            line = f"{answer.line}\t(truncated: {count} tokens left out)"
            answer = answer._replace(line=line, fields={**answer.fields, "truncated_tokens": count})
        yield answer
    if cut:
        log.warning(
            "%d input(s) are longer than the model takes, and were truncated: number %s. Split "
            "those texts, or freeze the model again with a larger --max_seq_length.",
            len(cut),
            textwrap.shorten(", ".join(map(str, cut)), 200),
        )


def _built_in_batch(described: Mapping[str, Any]) -> int | None:
    """Returns the fixed batch size in the export's manifest `described`, or None if it has none."""
    return described["inputs"][0]["shape"][0] if described.get("batched", True) else None


def _predictor(
    described: Mapping[str, Any], models: Callable[[str], list[Model]]
) -> Predictor | None:
    """Returns the `Predictor` with which a built-in model's export runs on raw images or text.

    `described` is the export's manifest, and `models` looks up a built-in model by the name in it.
    The result is None if the manifest names no model, or the model has no `Predictor`.
    """
    settings = (described.get(key) or {} for key in ("config", "serving"))
    stored_name = str(described.get("model") or "")
    return models(stored_name)[0].serving(*settings).predictor if stored_name else None


def _inputs(described: Mapping[str, Any]) -> Inputs:
    entries = described["inputs"]
    return Inputs(
        {entry["name"]: (entry["dtype"], entry["shape"]) for entry in entries},
        {entry["name"]: entry["key"] for entry in entries},
        described.get("batched", True),
        [Feature(*map(feature.get, Feature._fields)) for feature in described.get("features", ())],
        described.get("examples_input"),
    )


def _use_own_files(
    path: Path, described: Mapping[str, Any], flags: Flags, predictor: Predictor | None
) -> None:
    """Sets flags such as --labels_file and --vocab_file to the files beside the export, if unset.

    Args:
        path: The export.
        described: Its manifest, which lists those files.
        flags: The flags of `harness.predict`, which are changed in place.
        predictor: The model's pre- and postprocessing, if any, which gives the flag for each of its
            files.
    """
    flag_of = {labels.NAME: "labels_file", **(predictor.asset_flags if predictor else {})}
    for name, beside in manifest.asset_files(path, described, flag_of).items():
        if name in flag_of and beside.exists():
            set_if_unset(flags, **{flag_of[name]: str(beside)})


def _with_stdin(
    operands: list[str],
    given: str | None,
    predictor: Predictor | None,
    inputs: Inputs,
    scratch: Path,
) -> Iterator[str]:
    """Yields the command line's inputs, with `-` replaced by a file that holds standard input.

    For an image model, `-` is replaced by the file names that standard input lists.

    Args:
        operands: The inputs from the command line: file names, literal text, or "-".
        given: The flag --stdin_format, which becomes the file's suffix. None means txt if there is
            a `predictor` or the graph takes text, and jsonl otherwise.
        predictor: The pre- and postprocessing of a built-in model, or None.
        inputs: Describes the graph's inputs.
        scratch: A temporary directory for the file.
    """
    for operand in operands:
        if operand != "-":
            yield operand
            continue
        path = scratch / f"stdin.{given or ('txt' if predictor or inputs.takes_text else 'jsonl')}"
        with path.open("ab") as file:
            shutil.copyfileobj(sys.stdin.buffer, file)
        if predictor and not predictor.takes_text:
            yield from filter(None, map(str.strip, files.read_lines(path, "standard input")))
        else:
            yield str(path)


def _batches(described: Mapping[str, Any], inputs: Inputs, operands: list[str]) -> Iterator[Arrays]:
    """Reads the command line's inputs, and yields them in batches that the export can run.

    Args:
        described: The export's manifest.
        inputs: Describes the graph's inputs, and reads them from files.
        operands: File names, or literal text if the graph takes text.
    """

    def read(operand: str) -> Iterable[Arrays]:
        is_array = Path(operand).suffix in ARRAY_SUFFIXES
        if inputs.takes_text and not is_array and input_files.is_text(operand):
            return [inputs.batch_of(dict.fromkeys(inputs.specs, operand), _INPUT)]
        return inputs.read(operand, _INPUT)

    batches = (batch for operand in operands for batch in read(operand))
    if not inputs.is_batched:
        yield from batches
        return
    # Only built-in models are known to have the batch as dimension 0 of every output.
    if described.get("model"):
        batches = (row for batch in batches for row in input_files.rows_of(batch))
    size = _built_in_batch(described)
    for batch in input_files.joined(batches, _BATCH * (size or 1) if size != 1 else 1):
        count = len(next(iter(batch.values())))
        for entry in described["outputs"] if size not in (None, count) else ():
            if (first := (entry["shape"] or [1])[0]) is not None and first % (size or 1):
                raise InputError(
                    f"the model has a fixed batch size of {size}, and its output {entry['name']} "
                    f"has no batch dimension, so the results for {count} examples cannot be "
                    f"assembled. Pass exactly {size} examples."
                )
        yield batch


def _arrays(
    batches: Iterable[Arrays], described: Mapping[str, Any], flags: Flags
) -> Iterator[Answer]:
    """Yields the `Answer`s to print when the inputs are NumPy files and there is no --output_file.

    First comes each output's name, shape and values, joined over all batches. With --labels_file,
    each example's top classes follow as JSON.

    Args:
        batches: The export's outputs for each batch, by name.
        described: The export's manifest.
        flags: The flags of `harness.predict`.
    """
    batches = list(batches)
    for _, group in itertools.groupby(batches, lambda x: [np.shape(y)[1:] for y in x.values()]):
        alike = list(group)
        for name in alike[0]:
            value = _whole([outputs[name] for outputs in alike])
            yield Answer(f"{name} {list(np.shape(value))}\n{value}", {})
    for answer in _answers(batches, described, flags) if flags.labels_file else ():
        if classes := {key: x for key, x in answer.fields.items() if key in labels.TOP_KEYS}:
            yield Answer(json.dumps(classes, ensure_ascii=False), classes)


def _whole(parts: list[Any]) -> Any:
    return np.concatenate(list(map(np.atleast_1d, parts))) if parts[1:] else parts[0]


def _answers(
    batches: Iterable[Arrays], described: Mapping[str, Any], flags: Flags
) -> Iterator[Answer]:
    """Yields an `Answer` with the export's outputs as a JSON object, for each example.

    If the outputs have no common batch dimension, it yields one for each batch.

    Args:
        batches: The export's outputs for each batch, by name.
        described: The export's manifest, whose signature keys become the JSON keys.
        flags: The flags of `harness.predict`. With --labels_file, the --top best classes are added.
    """
    names = labels.read(flags.labels_file) if flags.labels_file else []
    keys = {entry["name"]: entry["key"] for entry in described["outputs"]}
    for outputs in batches:
        sizes = {np.shape(value)[:1] for value in outputs.values()}
        has_rows = described.get("batched", True) and len(sizes) == 1 and () not in sizes
        rows = ({k: x[0] for k, x in row.items()} for row in input_files.rows_of(outputs))
        for row in rows if has_rows else [outputs]:
            fields = {keys[name]: _plain(value).tolist() for name, value in row.items()}
            scores = np.squeeze(row.get(described.get("scores", ""), 0))
            if names and np.ndim(scores) == 1:
                fields |= labels.top(scores, names, flags.top)
            yield Answer(json.dumps(fields, ensure_ascii=False), fields)


def _plain(value: Any) -> Any:
    """Returns a value as an array with str in place of bytes, which JSON and .npz can hold."""
    if (array := np.asarray(value)).dtype.kind not in "OS":
        return array
    texts = [x.decode(errors="backslashreplace") for x in array.ravel().tolist()]
    return np.array(texts, str).reshape(array.shape)


def _write_lines(answers: Iterable[Answer], target: Path) -> None:
    with atomic.replacing(target) as scratch, scratch.open("w", encoding="utf-8") as file:
        for answer in answers:
            if answer.fields:
                print(json.dumps(answer.fields, default=lambda x: x.tolist()), file=file)
            else:
                print(answer.line, flush=True)


def _write_arrays(kept: Mapping[str, list[Any]], target: Path) -> None:
    results: dict[str, Any] = {}
    for name, parts in kept.items():
        if len({np.shape(part)[1:] for part in parts}) > 1:
            raise InputError(
                f"--output_file: the output {name} has different shapes for different inputs, "
                "which an .npz file cannot hold. Use an --output_file that ends in .jsonl."
            )
        results[name] = _plain(_whole(parts))
    with atomic.replacing(target) as scratch, scratch.open("wb") as file:
        np.savez(file, **results)
