"""Runs an export through its manifest, on what a user has at hand."""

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
from harness.export import comparison, describing, formats, input_files, labels, manifest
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
    inputs, outputs = described["inputs"], described["outputs"]
    takes, gives = ([end["name"] for end in side] for side in (inputs, outputs))
    signature = Signature(takes, gives, {end["name"]: end["key"] for end in inputs + outputs})
    with formats.opened(described["format"], path, signature) as run:
        yield comparison.in_batches_of(_built_in_batch(described), run)


@contextlib.contextmanager
def opened_saved_model(path: Path) -> Iterator[tuple[Mapping[str, Any], Runner]]:
    """One that has no manifest, such as an Estimator's: what that would say, and its runner."""
    whole = SubgraphSpec((), (), (), {}, False, True, None, None, False)
    with meta_graph.load(graph_files.read(str(path)), whole) as source:
        inputs, outputs = source.graph.inputs, source.graph.outputs
        keys = {name: source.signature_keys.get(name, name) for name in inputs + outputs}
        for name in inputs if source.batch_size else ():
            source.graph.nodes[name].attr["shape"].shape.dim[0].size = source.batch_size
        described = describing.describe(source, Signature(inputs, outputs, keys), source.batch_size)
        yield (
            {**described, "assets": []},
            comparison.in_batches_of(source.batch_size, source.reference),
        )


def predict(
    path: Path,
    described: Mapping[str, Any],
    flags: Flags,
    operands: list[str],
    models: Callable[[str], list[Model]],
    runner: Runner | None = None,
) -> None:
    """`models` gives the model that a manifest names. `runner` is the export, if it is open."""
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
    """Each answer for a text that was cut says so, and a closing warning lists them."""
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
            "them, or freeze with a larger --max_seq_length.",
            len(cut),
            textwrap.shorten(", ".join(map(str, cut)), 200),
        )


def _built_in_batch(described: Mapping[str, Any]) -> int | None:
    return described["inputs"][0]["shape"][0] if described.get("batched", True) else None


def _predictor(
    described: Mapping[str, Any], models: Callable[[str], list[Model]]
) -> Predictor | None:
    settings = (described.get(key) or {} for key in ("config", "serving"))
    stored_name = str(described.get("model") or "")
    return models(stored_name)[0].serving(*settings).predictor if stored_name else None


def _inputs(described: Mapping[str, Any]) -> Inputs:
    ends = described["inputs"]
    return Inputs(
        {end["name"]: (end["dtype"], end["shape"]) for end in ends},
        {end["name"]: end["key"] for end in ends},
        described.get("batched", True),
        [Feature(*map(feature.get, Feature._fields)) for feature in described.get("features", ())],
        described.get("examples_input"),
    )


def _use_own_files(
    path: Path, described: Mapping[str, Any], flags: Flags, predictor: Predictor | None
) -> None:
    """The export's files stand in for those that no flag names."""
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
    """`-` becomes a file of what comes in, or for an image model the files that its lines name."""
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
    def read(operand: str) -> Iterable[Arrays]:
        is_array = Path(operand).suffix in ARRAY_SUFFIXES
        if inputs.takes_text and not is_array and input_files.is_text(operand):
            return [inputs.batch_of(dict.fromkeys(inputs.takes, operand), _INPUT)]
        return inputs.read(operand, _INPUT)

    batches = (batch for operand in operands for batch in read(operand))
    if not inputs.is_batched:
        yield from batches
        return
    # Only our own models are known to have the batch first in every output.
    if described.get("model"):
        batches = (row for batch in batches for row in input_files.rows_of(batch))
    size = _built_in_batch(described)
    for batch in input_files.joined(batches, _BATCH * (size or 1) if size != 1 else 1):
        count = len(next(iter(batch.values())))
        for end in described["outputs"] if size not in (None, count) else ():
            if (first := (end["shape"] or [1])[0]) is not None and first % (size or 1):
                raise InputError(
                    f"the model takes {size} examples at once, and its {end['name']} cannot be "
                    f"joined over several batches. Give {size} examples."
                )
        yield batch


def _arrays(
    batches: Iterable[Arrays], described: Mapping[str, Any], flags: Flags
) -> Iterator[Answer]:
    """Each output whole, and then each example's likeliest classes if they have names."""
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
    """A JSON object for each example, or for each batch if its outputs have no rows in common."""
    names = labels.read(flags.labels_file) if flags.labels_file else []
    keys = {end["name"]: end["key"] for end in described["outputs"]}
    for outputs in batches:
        sizes = {np.shape(value)[:1] for value in outputs.values()}
        has_rows = described.get("batched", True) and len(sizes) == 1 and () not in sizes
        rows = ({k: x[0] for k, x in row.items()} for row in input_files.rows_of(outputs))
        for row in rows if has_rows else [outputs]:
            fields = {keys[name]: _plain(value).tolist() for name, value in row.items()}
            if (
                names
                and np.ndim(scores := np.squeeze(row.get(described.get("scores", ""), 0))) == 1
            ):
                fields |= labels.top(scores, names, flags.top)
            yield Answer(json.dumps(fields, ensure_ascii=False), fields)


def _plain(value: Any) -> Any:
    """With text in place of bytes, which JSON refuses and an .npz file would pickle."""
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
                f"--output_file: the rows of {name} differ in shape, which an .npz file cannot "
                "hold. Name a .jsonl file."
            )
        results[name] = _plain(_whole(parts))
    with atomic.replacing(target) as scratch, scratch.open("wb") as file:
        np.savez(file, **results)
