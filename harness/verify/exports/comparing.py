"""Starts the comparison of two models, after the checks that need no TensorFlow."""

from pathlib import Path

from harness.cli.flagset import Flags
from harness.errors import InputError
from harness.host import process
from harness.verify.exports.flags import input_range, pairs
from harness.verify.outcome import Outcome


def compare(first: Path, second: Path, flags: Flags, reference_python: Path | None) -> Outcome:
    """Returns whether the model `second` gives the outputs of the model `first`, on the CPU.

    Args:
        first: A checkpoint, a frozen graph, a SavedModel, or an ONNX or TFLite file.
        second: Another of those.
        flags: The flags that `flags.define_flags` defines, and --seed.
        reference_python: The Python whose TensorFlow runs `first`, or None for this process.

    Raises:
        InputError: A model cannot be loaded or run, or the two cannot be paired.
    """
    first, second = first.expanduser(), second.expanduser()
    for path in (first, second):
        if path.suffix in (".onnx", ".tflite", ".pb", ".pbtxt") and not path.exists():
            raise InputError(f"{path} does not exist. Check the model's path.")
    input_range(flags)
    for name in ("input_node_names", "output_node_names"):
        pairs(flags, name)
    process.prepare()
    process.hide_gpus()
    from harness.verify.exports import deciding

    return deciding.decide(first, second, flags, reference_python)
