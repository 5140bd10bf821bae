"""Runs an export of harness.freeze, or any other program's, on images, text, tables or arrays.

python -m harness.predict --model=model.onnx photo.jpg photos/ [--labels_file=labels.txt]
python -m harness.predict --model=model.pb 'Paris is in [MASK].' lines.txt table.tsv
python -m harness.predict --model=squad.pb 'Who wrote it?' --pair=article.txt
python -m harness.predict --model=detector.pb photos/ 'records/test-*' [--output_dir=drawn]
python -m harness.predict --model=model.pb inputs.npz rows.csv rows.jsonl [--output_file=out.jsonl]
cat rows.jsonl | python -m harness.predict --model=model.pb -
"""

import os
from pathlib import Path

from harness import app, registry
from harness.cli.flagset import Flags, FlagSet, require
from harness.errors import InputError
from harness.export import foreign, formats, manifest
from harness.export.options import is_self_contained, newest_version
from harness.host import process
from harness.storage import atomic


def define_flags(flags: FlagSet) -> None:
    """Defines the flags of `harness.predict`."""
    flags.text(
        "model",
        None,
        "The model: an export of harness.freeze, an --export_dir, or any frozen graph, SavedModel, "
        "ONNX or TFLite file.",
    )
    flags.integer("top", 3, "How many of the likeliest classes or tokens to show.")
    flags.input_file("labels_file", "A file with one class name per line. Default: the export's.")
    flags.input_file("vocab_file", "WordPiece vocabulary of a text model. Default: the export's.")
    flags.input_file(
        "spm_model_file", "SentencePiece model of a text model. Default: the export's."
    )
    flags.switch(
        "do_lower_case", None, "Lower-case a text model's input. Default: as in training, or on."
    )
    flags.text(
        "pair", None, "For text models: the second text of each pair, or a question's context."
    )
    flags.number("min_score", 0.5, "For detectors: hide detections below this score.", high=1)
    flags.output("output_dir", None, "For detectors: a directory for the images, with boxes drawn.")
    flags.output_file(
        "output_file", None, "Where to write the predictions (.jsonl), or the raw outputs (.npz)."
    )
    flags.choice(
        "stdin_format",
        None,
        ("txt", "csv", "tsv", "jsonl"),
        "The format of standard input, which is read when an input is given as '-'. Default: txt "
        "(one text or image file name per line) for text and image models, and otherwise jsonl.",
    )


def main(flags: Flags, operands: list[str]) -> None:
    """Runs the exported --model on `operands`, and prints or writes its predictions.

    `operands` are the command's positional arguments: files, directories, texts, or "-" for
    standard input.
    """
    require(flags, "model")
    if not operands:
        raise InputError(
            "there is nothing to run the model on. After the flags, list the inputs: image files, "
            "text, or .npz, .csv or .jsonl files."
        )
    if unknown := [word for word in operands if word.startswith("--")]:
        raise InputError(f"{unknown[0]} is not a flag of this program. --help lists the flags.")
    if flags.output_file:
        if Path(flags.output_file).suffix not in (".jsonl", ".npz"):
            raise InputError(
                f"--output_file: {flags.output_file} must end in .jsonl or .npz. Use .jsonl for "
                "the predictions, or .npz for the raw output tensors."
            )
        if os.path.realpath(flags.output_file) in map(os.path.realpath, operands):
            raise InputError(
                f"--output_file: {flags.output_file} is also an input, and would be overwritten. "
                "Choose another --output_file."
            )
    path, described = Path(flags.model).expanduser(), None
    if _has_manifest(path) or not _is_model(path := newest_version(path)):
        if path.exists() and not manifest.path_of(path).exists():
            raise InputError(
                f"--model: {path} is not a frozen graph (.pb), a SavedModel, or an .onnx or "
                ".tflite file, and has no .json manifest. To run a checkpoint, first export it "
                "with harness.freeze."
            )
        described = manifest.read(path, "--model")
        formats.require_installed(described["format"])
    process.prepare()
    process.hide_gpus()
    from harness.export import predict

    if described:
        predict.predict(path, described, flags, operands, registry.models)
        return
    with predict.opened_without_manifest(path) as (found, runner):
        predict.predict(path, found, flags, operands, registry.models, runner)


def _has_manifest(path: Path) -> bool:
    """Returns whether an export has a manifest, or had one that a killed freeze left unfinished."""
    beside = manifest.path_of(path)
    return beside.exists() or atomic.scratch_of(beside).exists()


def _is_model(path: Path) -> bool:
    return path.exists() and bool(foreign.format_of(path) or is_self_contained(str(path)))


if __name__ == "__main__":
    app.run_with_operands(main, define_flags)
