"""The flags of `harness.freeze`, and the checks that need no TensorFlow."""

import math
import re
from pathlib import Path

from harness import files, models
from harness.bundle import find_model
from harness.cli.flagset import Flags, FlagSet, require
from harness.errors import InputError
from harness.export import formats, manifest


def define(flags: FlagSet) -> None:
    flags.group("Export")
    flags.text(
        "checkpoint",
        None,
        "A checkpoint's prefix, a directory for its newest good one, or a SavedModel. Without "
        "it, random weights are frozen.",
    )
    flags.output_file("output_file", None, "The export. Its manifest gets this name and .json.")
    flags.choice("format", "graphdef", list(formats.FORMATS), "What to write.")
    flags.switch("write_text_graphdef", False, "Write the GraphDef as text.")
    flags.integer("batch_size", None, "A fixed batch size. Default: any.")

    flags.group("Quantization")
    flags.switch(
        "quantize",
        None,
        "Keep the checkpoint's trained quantizers, or else store the weights as int8. Default: "
        "on for a run that harness trained with it.",
    )
    flags.text(
        "calibration_files",
        None,
        "Records, images or an .npz file on which to quantize the activations too.",
    )
    flags.integer("calibration_examples", 128, "Most examples to calibrate on.", high=1 << 16)
    flags.switch("float16_weights", False, "Store the weights as float16.")
    flags.switch("use_qdq", None, "Use signed QuantizeAndDequantize ops in place of FakeQuant.")
    flags.switch(
        "symmetric",
        None,
        "Calibrate without zero points, as TensorRT needs. Default: on for onnx, where ONNX "
        "Runtime's CPU kernels need --nosymmetric to be fast. Trained ranges are only read.",
    )
    flags.text(
        "validation_files",
        None,
        "Examples to measure the error on. Default: a fifth of those drawn for calibration.",
    )
    flags.integer("validation_examples", 256, "Most examples to measure on.", high=1 << 16)
    flags.number("max_error", 0.25, "Fail if the relative error on those examples is larger.")

    flags.group("Any TF1 graph or SavedModel")
    flags.switch("list_nodes", False, "Suggest inputs and outputs, and export nothing.")
    flags.text("output_node_names", None, "Comma list of nodes of the checkpoint's .meta graph.")
    flags.text("input_node_names", None, "Comma list of tensors that become placeholders.")
    flags.text("input_shapes", None, "Their shapes, if the graph lacks them: ?,224,224,3:?,10")
    flags.text("constants", None, "Values for other placeholders: keep_prob=1,is_test=true")
    flags.switch("use_moving_averages", None, "Take each weight's ExponentialMovingAverage.")
    for model in map(find_model, models.NAMES):
        model.define_export_flags(flags)


def check(flags: Flags) -> Path:
    """Returns the output's path."""
    require(flags, "output_file")
    output = Path(flags.output_file).expanduser()
    if "://" in flags.output_file or output.name in ("", ".."):
        raise InputError(
            f"--output_file: {flags.output_file} is not a local file's name. Give one."
        )
    is_earlier_export = manifest.describes_an_export(manifest.path_of(output))
    if output.is_dir() and not (flags.format == "saved_model" and _is_disposable(output)):
        raise InputError(
            f"--output_file: {output} is a directory, and not an earlier export of this format "
            "as it was written. Name a new file."
        )
    if (
        output.suffix.startswith((".index", ".data-", ".meta", ".json"))
        or output.name == "checkpoint"
    ):
        raise InputError(f"--output_file: {output} is named like a checkpoint's. Use .pb.")
    if manifest.path_of(output).exists() and not is_earlier_export:
        raise InputError(
            f"--output_file: its manifest would replace {manifest.path_of(output)}. Rename it."
        )
    source = Path(flags.checkpoint).expanduser().resolve() if flags.checkpoint else None
    if source and output.resolve() in (source, source / "saved_model.pb"):
        raise InputError(f"--output_file: {output} would replace the input. Name a new file.")
    files.require_local_directory(output.parent, "--output_file")
    formats.require_installed(flags.format)
    _check_combinations(flags)
    read_cut(flags)
    return output


def _is_disposable(directory: Path) -> bool:
    try:
        return not any(directory.iterdir()) or bool(manifest.read(directory, ""))
    except InputError:
        return False


def _check_combinations(flags: Flags) -> None:
    if flags.float16_weights and (flags.quantize or flags.calibration_files):
        raise InputError("--float16_weights and int8 quantization exclude each other. Drop one.")
    if flags.calibration_files and not flags.quantize:
        raise InputError("--calibration_files has no effect alone. Add --quantize.")
    if flags.write_text_graphdef and flags.format != "graphdef":
        raise InputError(
            f"--write_text_graphdef does not apply to --format={flags.format}. Drop it."
        )
    if flags.output_node_names:
        require(flags, "checkpoint")
    elif not (flags.checkpoint and is_saved_model(flags.checkpoint)):
        for name in ("input_node_names", "input_shapes", "constants", "use_moving_averages"):
            if flags[name].value:
                raise InputError(f"--{name} is for a .meta graph. Add --output_node_names.")


def is_saved_model(name: str) -> bool:
    path = Path(name).expanduser()
    return path.name == "saved_model.pb" or (path / "saved_model.pb").is_file()


def read_cut(
    flags: Flags,
) -> tuple[list[str], list[str], list[list[int | None]], dict[str, float]]:
    """The inputs, the outputs, the inputs' shapes and the constants."""

    def listed(text: str | None, separator: str = ",") -> list[str]:
        return list(filter(None, map(str.strip, (text or "").split(separator))))

    shapes = [listed(shape) for shape in listed(flags.input_shapes, ":")]
    if not all(re.fullmatch(r"\?|-1|[1-9]\d{0,5}", side) for shape in shapes for side in shape):
        raise InputError(
            f"--input_shapes={flags.input_shapes} is not valid. Write ?,224,224,3:?,10."
        )
    constants = {}
    for name, _, text in (entry.partition("=") for entry in listed(flags.constants)):
        name = name.strip().removesuffix(":0")
        try:
            constants[name] = float({"true": "1", "false": "0"}.get(text.lower(), text))
        except ValueError:
            constants[name] = math.nan
        if not math.isfinite(constants[name]):
            raise InputError(f"--constants: {name} needs a number, true or false. Write {name}=1.")
    sizes = [[int(side) if side.isdecimal() else None for side in shape] for shape in shapes]
    return listed(flags.input_node_names), listed(flags.output_node_names), sizes, constants
