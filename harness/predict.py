"""Runs an export of harness.freeze, in any format, on images, text or arrays.

python -m harness.predict --model=model.onnx photo.jpg photos/ [--labels_file=labels.txt]
python -m harness.predict --model=model.pb 'Paris is in [MASK].' lines.txt table.tsv
python -m harness.predict --model=squad.pb 'Who wrote it?' --pair=article.txt
python -m harness.predict --model=detector.pb photos/ 'records/test-*' [--output_dir=drawn]
python -m harness.predict --model=model.pb inputs.npz [--output_file=outputs.npz]
"""

import sys
from pathlib import Path

from harness.cli import program
from harness.cli.flagset import Flags, FlagSet, require
from harness.errors import InputError
from harness.export import formats, manifest
from harness.training import host


def define_flags(flags: FlagSet) -> None:
    flags.text("model", None, "The export, with its manifest beside it.")
    flags.integer("top", 3, "Classes or tokens to show.")
    flags.input_file("labels_file", "For images: class names, one a line.")
    flags.input_file("vocab_file", "For text: the WordPiece vocabulary. Default: the export's.")
    flags.input_file("spm_model_file", "For text: the SentencePiece model. Default: the export's.")
    flags.switch("do_lower_case", None, "For text: lower its case. Default: as trained, or on.")
    flags.text("pair", None, "For text: the second text of each pair, or each question's context.")
    flags.number("min_score", 0.5, "For detectors: the lowest score to show.", high=1)
    flags.output("output_dir", None, "For detectors: a directory for the images, with boxes drawn.")
    flags.output_file("output_file", None, "For arrays: an .npz file for all outputs.")


def main(flags: Flags, operands: list[str]) -> None:
    require(flags, "model")
    if not operands:
        raise InputError("there is nothing to run the model on. Add images, text or an .npz file.")
    if unknown := [word for word in operands if word.startswith("--")]:
        raise InputError(f"{unknown[0]} is not a flag of this program. --help lists them.")
    if flags.output_file:
        are_arrays = all(word.endswith((".npy", ".npz")) for word in operands)
        is_input = Path(flags.output_file).resolve() in (Path(word).resolve() for word in operands)
        if not are_arrays or is_input or not flags.output_file.endswith(".npz"):
            raise InputError("--output_file takes the outputs for arrays. Name a new .npz file.")
    path = Path(flags.model).expanduser()
    described = manifest.read(path, "--model")
    formats.require_installed(described["format"])
    host.prepare_process()
    from harness.export import predicting

    predicting.predict(path, described, flags, operands)


if __name__ == "__main__":
    own, others = program.split_arguments(sys.argv[1:], define_flags)
    program.run(lambda flags: main(flags, others), define_flags, own)
