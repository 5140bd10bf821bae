"""Defines the flags of `harness.freeze`, and checks them without importing TensorFlow."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.cli.flagset import Flags, FlagSet, fill, require, set_if_unset
from harness.errors import InputError
from harness.export import formats, manifest
from harness.storage import files

# For each --runtime: the formats that it reads (the default first), and its default --symmetric.
RUNTIMES: dict[str, tuple[tuple[str, ...], bool | None]] = {
    "tensorflow": (("graphdef", "saved_model"), None),
    "tensorflow_serving": (("saved_model",), None),
    "onnxruntime": (("onnx",), False),
    "tensorrt": (("onnx",), True),
    "litert": (("tflite",), None),
}
# The file suffixes that imply a format. `.pb` does not, since any protobuf may have it.
_FORMAT_OF_SUFFIX = {".onnx": "onnx", ".tflite": "tflite", ".pbtxt": "graphdef"}


def define_flags(flags: FlagSet) -> None:
    """Defines the flags of `harness.freeze` that apply to every model."""
    flags.group("Export")
    flags.text(
        "checkpoint",
        None,
        "What to export: a checkpoint prefix, a directory (for its newest valid checkpoint), a "
        "SavedModel or a frozen graph.",
    )
    flags.switch(
        "random_weights",
        False,
        "Export random weights in place of a --checkpoint, to measure speed.",
    )
    flags.output_file(
        "output_file", None, "Where to write the export. Its manifest is written to NAME.json."
    )
    flags.choice(
        "format",
        "graphdef",
        list(formats.FORMATS),
        "The export's format. An --output_file that ends in .onnx or .tflite sets it too.",
    )
    flags.choice(
        "runtime",
        None,
        list(RUNTIMES),
        "The runtime that will serve the model. Sets --format and --symmetric.",
    )
    flags.input_file(
        "labels_file",
        "A file of class names, one per line, to save beside the export. Default: the run's.",
    )
    flags.switch(
        "write_text_graphdef", False, "Write the GraphDef as text. Default: on for a .pbtxt file."
    )
    flags.integer("batch_size", None, "Fix the export's batch size. Default: any size is accepted.")

    flags.group("Quantization")
    flags.switch(
        "quantize",
        None,
        "Export in int8: keep the ranges of quantization-aware training if the checkpoint has "
        "them, and otherwise store the weights as int8. Default: on if harness trained the "
        "checkpoint with --quantize.",
    )
    flags.text(
        "calibration_files",
        None,
        "With --quantize: quantize the activations too, and find their ranges on these examples. "
        "Takes record files, images, or a file of the graph's inputs.",
    )
    flags.integer(
        "calibration_examples", 128, "Calibrate on at most this many examples.", high=1 << 16
    )
    flags.switch("float16_weights", False, "Store the weights as float16.")
    flags.switch("use_qdq", None, "Use signed QuantizeAndDequantize ops in place of FakeQuant ops.")
    flags.switch(
        "symmetric",
        None,
        "Calibrate symmetric ranges, without zero points, as TensorRT requires. Default: what "
        "suits --runtime, or else on for --format=onnx. Ranges from quantization-aware training "
        "are not changed.",
    )
    flags.text(
        "validation_files",
        None,
        "Examples on which to measure the export's error. Default: a fifth of the examples read "
        "from --calibration_files.",
    )
    flags.integer(
        "validation_examples", 256, "Measure the error on at most this many examples.", high=1 << 16
    )
    flags.number(
        "max_error",
        0.25,
        "Fail if a quantized or float16 export's relative error on the validation examples is "
        "larger than this.",
    )

    flags.group("Any TF1 graph or SavedModel")
    flags.switch("list_nodes", False, "Print likely input and output nodes, and export nothing.")
    flags.input_file(
        "input_graph", "A .meta, .pb or .pbtxt graph to use in place of the checkpoint's."
    )
    flags.text("output_node_names", None, "Comma-separated names of the output nodes to export.")
    flags.text(
        "input_node_names",
        None,
        "Comma-separated names of the tensors to replace with input placeholders. Default: the "
        "inputs that the outputs need.",
    )
    flags.text(
        "input_shapes",
        None,
        "The shapes of the inputs, if the graph does not record them. Separate shapes with colons, "
        "and write ? for any size: ?,224,224,3:?,10",
    )
    flags.text("constants", None, "Values for scalar placeholders, as in keep_prob=1,is_test=true")
    flags.switch(
        "use_moving_averages",
        None,
        "Export the moving average of each weight in place of the weight. If the checkpoint has "
        "such averages, either this flag or --nouse_moving_averages is required.",
    )
    flags.switch(
        "allow_sampling",
        None,
        "Keep random ops, for a model that is meant to sample. --noallow_sampling replaces "
        "additive and Gaussian noise with its mean. Default: fail if the graph has random ops "
        "other than dropout.",
    )
    flags.switch(
        "batched",
        None,
        "Whether dimension 0 of every input is a batch of independent examples. Default: on if the "
        "inputs agree in that dimension.",
    )


@dataclass(frozen=True)
class SubgraphSpec:
    """Selects the part of a stored graph to export, and how to convert it for inference.

    Empty `inputs` or `outputs` mean those of the SavedModel's signature, or else the inputs that
    the outputs need. The other fields hold the flags of similar names.
    """

    inputs: Sequence[str]
    outputs: Sequence[str]
    shapes: Sequence[list[int | None]]
    constants: Mapping[str, float]
    use_moving_averages: bool | None
    allow_sampling: bool | None
    batched: bool | None
    # A file of real inputs, in case the graph does not run on synthetic ones.
    real_inputs: str | None
    # True if the format cannot parse `tf.train.Example`s, so each feature must be an input.
    features_as_inputs: bool


@dataclass(frozen=True)
class ExportOptions:
    """The checked flags of one export. Every field but `subgraph` holds the flag of that name."""

    checkpoint: str | None
    input_graph: str | None
    output_file: Path
    format: str
    runtime: str | None
    labels_file: str | None
    write_text_graphdef: bool
    batch_size: int | None
    quantize: bool | None
    float16_weights: bool
    use_qdq: bool | None
    symmetric: bool | None
    calibration_files: str | None
    calibration_examples: int
    validation_files: str | None
    validation_examples: int
    max_error: float
    subgraph: SubgraphSpec


def read(flags: Flags) -> ExportOptions:
    """Checks the flags of `harness.freeze`, and returns them as `ExportOptions`.

    Defaults that depend on other flags are set in `flags` too. Invalid flags raise `InputError`.
    """
    _suit_runtime(flags)
    _suit_file_name(flags)
    output = _output_file(flags)
    _require_weights(flags)
    formats.require_installed(flags.format)
    _check_combinations(flags)
    return fill(ExportOptions, flags, output_file=output, subgraph=_subgraph(flags))


def _suit_runtime(flags: Flags) -> None:
    """Sets --format and --symmetric to suit --runtime, unless the user gave them.

    Raises `InputError` if that runtime cannot read the --format that the user gave.
    """
    if flags.runtime:
        readable, symmetric = RUNTIMES[flags.runtime]
        set_if_unset(flags, format=readable[0], symmetric=symmetric)
        if flags.format not in readable:
            raise InputError(
                f"--runtime={flags.runtime} does not read --format={flags.format}. Use "
                f"--format={readable[0]}, or remove --runtime."
            )


def _suit_file_name(flags: Flags) -> None:
    """Sets --format from the suffix of --output_file, such as .onnx, unless the user gave it.

    A .pbtxt suffix also turns on --write_text_graphdef. Raises `InputError` if --output_file is
    missing, or if --format or --runtime contradicts its suffix.
    """
    require(flags, "output_file")
    suffix = Path(flags.output_file).suffix.lower()
    if (promised := _FORMAT_OF_SUFFIX.get(suffix)) is None:
        return
    if not flags.runtime:
        set_if_unset(flags, format=promised)
    if flags.format != promised:
        flag = "format" if flags["format"].present else "runtime"
        raise InputError(
            f"--output_file ends in {suffix}, but --{flag}={flags[flag].value} writes the "
            f"{flags.format} format. Change the file's suffix, or remove --{flag}."
        )
    set_if_unset(flags, write_text_graphdef=suffix == ".pbtxt")


def _require_weights(flags: Flags) -> None:
    if flags.checkpoint and flags.random_weights:
        raise InputError(
            "--checkpoint and --random_weights exclude each other. Remove one of them."
        )
    if not (flags.checkpoint or flags.random_weights):
        raise InputError(
            "--checkpoint is required. To export an untrained network only to measure its speed, "
            "pass --random_weights instead."
        )


def _output_file(flags: Flags) -> Path:
    """Returns --output_file as a path, after checking that writing it destroys nothing else.

    An earlier export may be replaced. Raises `InputError` if the path is not local, is named like a
    checkpoint's file, or would overwrite the input, an unrelated directory or an unrelated JSON
    file.
    """
    output = Path(flags.output_file).expanduser()
    if "://" in flags.output_file or output.name in ("", ".."):
        raise InputError(
            f"--output_file: {flags.output_file} is not a local file name. Pass a path on this "
            "machine, such as model.pb."
        )
    is_earlier_export = manifest.describes_an_export(manifest.path_of(output))
    if output.is_dir() and not (
        formats.FORMATS[flags.format].is_directory and _is_disposable(output)
    ):
        raise InputError(
            f"--output_file: {output} is a directory that cannot be replaced, because it is not an "
            "earlier export of this format, or has been modified since. Choose another "
            "--output_file."
        )
    reserved = (".index", ".data-", ".meta", ".json", ".ranks")
    if output.suffix.startswith(reserved) or output.name == "checkpoint":
        raise InputError(
            f"--output_file: {output} is named like a checkpoint's file, and could overwrite one. "
            "Choose another name, such as model.pb."
        )
    if manifest.path_of(output).exists() and not is_earlier_export:
        raise InputError(
            f"--output_file: the export's manifest would replace {manifest.path_of(output)}, which "
            "is an unrelated file. Choose another --output_file."
        )
    source = Path(flags.checkpoint).expanduser().resolve() if flags.checkpoint else None
    if source and output.resolve() in (source, source / "saved_model.pb"):
        raise InputError(
            f"--output_file: {output} would replace the input that --checkpoint names. Choose "
            "another --output_file."
        )
    files.require_local_directory(output.parent, "--output_file")
    return output


def _is_disposable(directory: Path) -> bool:
    """Returns whether a directory is empty or an unmodified export, and so safe to replace."""
    try:
        return not any(directory.iterdir()) or bool(manifest.read(directory, ""))
    except InputError:
        return False


def _check_combinations(flags: Flags) -> None:
    if flags.float16_weights and (flags.quantize or flags.calibration_files):
        raise InputError(
            "--float16_weights and int8 quantization (--quantize, --calibration_files) exclude "
            "each other. Choose one of the two."
        )
    if flags.calibration_files and not flags.quantize:
        raise InputError("--calibration_files has no effect without --quantize. Add --quantize.")
    if flags.write_text_graphdef and not formats.FORMATS[flags.format].has_text_form:
        raise InputError(
            f"--write_text_graphdef does not apply to --format={flags.format}. Remove "
            "--write_text_graphdef, or use --format=graphdef."
        )
    if flags.output_node_names:
        require(flags, "checkpoint")
    elif not (flags.checkpoint and is_self_contained(flags.checkpoint)):
        names = ("input_graph", "input_node_names", "input_shapes", "constants")
        for name in (*names, "use_moving_averages"):
            if flags[name].value:
                raise InputError(
                    f"--{name} applies only when a checkpoint's .meta graph is exported, which "
                    f"needs --output_node_names. Add --output_node_names, or remove --{name}."
                )


def is_saved_model(name: str) -> bool:
    """Returns whether a path is a SavedModel directory, or the `saved_model.pb` in one."""
    path = Path(name).expanduser()
    return path.name == "saved_model.pb" or (path / "saved_model.pb").is_file()


def newest_version(directory: Path) -> Path:
    """Returns the highest-numbered SavedModel in `directory`, or `directory` if it has none."""
    found = (path.parent for path in directory.glob("*/saved_model.pb"))
    return max(
        (x for x in found if x.name.isdecimal()), key=lambda x: int(x.name), default=directory
    )


def is_graph_def(name: str) -> bool:
    """Returns whether a path names a GraphDef file, and not a SavedModel or a checkpoint."""
    path = Path(name).expanduser()
    is_other = path.is_dir() or is_saved_model(name) or Path(f"{path}.index").exists()
    return path.suffix in (".pb", ".pbtxt", ".graphdef") and not is_other


def is_self_contained(name: str) -> bool:
    """Returns whether a path is a SavedModel or a frozen GraphDef.

    Unlike a checkpoint, these can be exported without --output_node_names.
    """
    return is_saved_model(name) or is_graph_def(name)


def _subgraph(flags: Flags) -> SubgraphSpec:
    """Parses the flags that select the part of a stored graph to export into a `SubgraphSpec`.

    They include --input_node_names, --output_node_names, --input_shapes and --constants. Raises
    `InputError` if a shape or a constant is malformed.
    """

    def listed(text: str | None, separator: str = ",") -> list[str]:
        return list(filter(None, map(str.strip, (text or "").split(separator))))

    shapes = [listed(shape) for shape in listed(flags.input_shapes, ":")]
    if not all(re.fullmatch(r"\?|-1|[1-9]\d{0,5}", dim) for shape in shapes for dim in shape):
        raise InputError(
            f"--input_shapes={flags.input_shapes} is not valid. Each dimension must be ? or a "
            "positive integer below a million. Separate dimensions with commas and shapes with "
            "colons, as in ?,224,224,3:?,10."
        )
    constants = {}
    for name, _, text in (entry.partition("=") for entry in listed(flags.constants)):
        name = name.strip().removesuffix(":0")
        try:
            constants[name] = float({"true": "1", "false": "0"}.get(text.lower(), text))
        except ValueError:
            constants[name] = math.nan
        if not math.isfinite(constants[name]):
            raise InputError(
                f"--constants: the value of {name} must be a finite number, true or false, but is "
                f"{text!r}. For example, write {name}=1."
            )
    sizes = [[int(dim) if dim.isdecimal() else None for dim in shape] for shape in shapes]
    inputs, outputs = listed(flags.input_node_names), listed(flags.output_node_names)
    return fill(
        SubgraphSpec,
        flags,
        **{"inputs": inputs, "outputs": outputs, "shapes": sizes, "constants": constants},
        real_inputs=flags.validation_files or flags.calibration_files,
        features_as_inputs=not formats.FORMATS[flags.format].parses_examples,
    )
