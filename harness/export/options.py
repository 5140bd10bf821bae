"""The flags of `harness.freeze`, and `ExportOptions`: their values, checked without TensorFlow."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.cli.flagset import Flags, FlagSet, fill, require, set_if_unset
from harness.errors import InputError
from harness.export import formats, manifest
from harness.storage import files

# For each runtime: the formats that it reads, the usual one first, and --symmetric for it.
RUNTIMES: dict[str, tuple[tuple[str, ...], bool | None]] = {
    "tensorflow": (("graphdef", "saved_model"), None),
    "tensorflow_serving": (("saved_model",), None),
    "onnxruntime": (("onnx",), False),
    "tensorrt": (("onnx",), True),
    "litert": (("tflite",), None),
}
# The file endings that promise a format. Any protocol buffer may be called .pb.
_FORMAT_OF_SUFFIX = {".onnx": "onnx", ".tflite": "tflite", ".pbtxt": "graphdef"}


def define_flags(flags: FlagSet) -> None:
    flags.group("Export")
    flags.text(
        "checkpoint",
        None,
        "A checkpoint's prefix, a directory for its newest good one, a SavedModel or a frozen "
        "graph.",
    )
    flags.switch(
        "random_weights", False, "Freeze a network of random weights, to time it. No checkpoint."
    )
    flags.output_file("output_file", None, "The export. Its manifest gets this name and .json.")
    flags.choice(
        "format",
        "graphdef",
        list(formats.FORMATS),
        "What to write. An --output_file that ends in .onnx or .tflite picks that format.",
    )
    flags.choice(
        "runtime", None, list(RUNTIMES), "What will serve it. It picks the format and the ranges."
    )
    flags.input_file("labels_file", "Class names to carry along, one a line. Default: the run's.")
    flags.switch("write_text_graphdef", False, "Write the GraphDef as text. On for a .pbtxt file.")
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
        "Records, images or a file of the graph's inputs on which to quantize the activations too.",
    )
    flags.integer("calibration_examples", 128, "Most examples to calibrate on.", high=1 << 16)
    flags.switch("float16_weights", False, "Store the weights as float16.")
    flags.switch("use_qdq", None, "Use signed QuantizeAndDequantize ops in place of FakeQuant.")
    flags.switch(
        "symmetric",
        None,
        "Calibrate without zero points, as TensorRT needs. Default: what suits --runtime, or else "
        "on for onnx. Trained ranges are only read.",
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
    flags.input_file("input_graph", "A .meta, .pb or .pbtxt graph in place of the checkpoint's.")
    flags.text("output_node_names", None, "Comma list of nodes of the checkpoint's .meta graph.")
    flags.text("input_node_names", None, "Comma list of tensors that become placeholders.")
    flags.text("input_shapes", None, "Their shapes, if the graph lacks them: ?,224,224,3:?,10")
    flags.text("constants", None, "Values for other placeholders: keep_prob=1,is_test=true")
    flags.switch(
        "use_moving_averages",
        None,
        "Export each weight's moving average in its place. A checkpoint that has such averages "
        "needs this or --nouse_moving_averages.",
    )
    flags.switch(
        "allow_sampling",
        None,
        "Keep random ops, for a model that is meant to sample. --noallow_sampling replaces added "
        "and Gaussian noise by its mean. Default: refuse a graph that has any.",
    )
    flags.switch(
        "batched",
        None,
        "The first side of every input is a batch of independent examples. Default: on if they "
        "agree on that side.",
    )


@dataclass(frozen=True)
class SubgraphSpec:
    """The part of a `.meta` graph or SavedModel to export.

    Empty lists mean the SavedModel's signature, or the inputs that the outputs need.
    """

    inputs: Sequence[str]
    outputs: Sequence[str]
    shapes: Sequence[list[int | None]]
    constants: Mapping[str, float]
    use_moving_averages: bool | None
    allow_sampling: bool | None
    batched: bool | None
    # A file of inputs, in case the graph does not run on made-up ones.
    real_inputs: str | None
    # Set for a format that cannot parse serialized examples.
    features_as_inputs: bool


@dataclass(frozen=True)
class ExportOptions:
    """The flags of one export, checked. Each field but `subgraph` is the flag of that name."""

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
    _suit_runtime(flags)
    _suit_file_name(flags)
    output = _output_file(flags)
    _require_weights(flags)
    formats.require_installed(flags.format)
    _check_combinations(flags)
    return fill(ExportOptions, flags, output_file=output, subgraph=_subgraph(flags))


def _suit_runtime(flags: Flags) -> None:
    if flags.runtime:
        readable, symmetric = RUNTIMES[flags.runtime]
        set_if_unset(flags, format=readable[0], symmetric=symmetric)
        if flags.format not in readable:
            raise InputError(
                f"--runtime={flags.runtime} does not read --format={flags.format}. Drop one."
            )


def _suit_file_name(flags: Flags) -> None:
    """Picks the format that the output's name promises, and refuses flags that contradict it."""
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
            f"{flags.format} format. Rename the file, or drop that flag."
        )
    set_if_unset(flags, write_text_graphdef=suffix == ".pbtxt")


def _require_weights(flags: Flags) -> None:
    if flags.checkpoint and flags.random_weights:
        raise InputError("--checkpoint and --random_weights exclude each other. Drop one.")
    if not (flags.checkpoint or flags.random_weights):
        raise InputError(
            "--checkpoint is required. Give it, or give --random_weights for an untrained network "
            "that is only to be timed."
        )


def _output_file(flags: Flags) -> Path:
    output = Path(flags.output_file).expanduser()
    if "://" in flags.output_file or output.name in ("", ".."):
        raise InputError(
            f"--output_file: {flags.output_file} is not a local file's name. Give one."
        )
    is_earlier_export = manifest.describes_an_export(manifest.path_of(output))
    if output.is_dir() and not (
        formats.FORMATS[flags.format].is_directory and _is_disposable(output)
    ):
        raise InputError(
            f"--output_file: {output} is a directory, and not an earlier export of this format "
            "as it was written. Name a new file."
        )
    if (
        output.suffix.startswith((".index", ".data-", ".meta", ".json", ".ranks"))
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
    if flags.write_text_graphdef and not formats.FORMATS[flags.format].has_text_form:
        raise InputError(
            f"--write_text_graphdef does not apply to --format={flags.format}. Drop it."
        )
    if flags.output_node_names:
        require(flags, "checkpoint")
    elif not (flags.checkpoint and holds_its_ends(flags.checkpoint)):
        names = (
            "input_graph",
            "input_node_names",
            "input_shapes",
            "constants",
            "use_moving_averages",
        )
        for name in names:
            if flags[name].value:
                raise InputError(f"--{name} is for a .meta graph. Add --output_node_names.")


def is_saved_model(name: str) -> bool:
    path = Path(name).expanduser()
    return path.name == "saved_model.pb" or (path / "saved_model.pb").is_file()


def newest_version(directory: Path) -> Path:
    """The highest-numbered SavedModel of an Estimator's export directory. Any other path stays."""
    found = (path.parent for path in directory.glob("*/saved_model.pb"))
    return max(
        (x for x in found if x.name.isdecimal()), key=lambda x: int(x.name), default=directory
    )


def is_graph_def(name: str) -> bool:
    path = Path(name).expanduser()
    is_other = path.is_dir() or is_saved_model(name) or Path(f"{path}.index").exists()
    return path.suffix in (".pb", ".pbtxt", ".graphdef") and not is_other


def holds_its_ends(name: str) -> bool:
    """Whether its inputs and outputs can be told without their names."""
    return is_saved_model(name) or is_graph_def(name)


def _subgraph(flags: Flags) -> SubgraphSpec:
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
    inputs, outputs = listed(flags.input_node_names), listed(flags.output_node_names)
    return fill(
        SubgraphSpec,
        flags,
        **{"inputs": inputs, "outputs": outputs, "shapes": sizes, "constants": constants},
        real_inputs=flags.validation_files or flags.calibration_files,
        features_as_inputs=not formats.FORMATS[flags.format].parses_examples,
    )
