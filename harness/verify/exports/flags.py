"""Defines and parses the flags for comparing two models, without importing TensorFlow."""

import math
from typing import NamedTuple

from harness.cli.flagset import Flags, FlagSet
from harness.errors import InputError


def define_flags(flags: FlagSet) -> None:
    """Defines the flags of `harness.verify` that apply to two models."""
    flags.group("Two models")
    flags.text(
        "validation_files",
        None,
        "The inputs to run both models on, as for harness.freeze: an .npz, .npy, .csv or .jsonl "
        "file, or a built-in model's records or images. Default: seeded random inputs.",
    )
    flags.integer(
        "validation_examples",
        None,
        "Compare on at most this many examples. Default: 256 from files, or 64 random ones.",
        high=1 << 16,
    )
    flags.text("input_range", "0,1", "The range of random float inputs, such as 0,255 for pixels.")
    flags.text(
        "output_node_names",
        None,
        "Compare only these outputs, separated by commas. Write FIRST=SECOND where the two models' "
        "names differ. In a TensorFlow graph, any tensor may be named. Default: all outputs.",
    )
    flags.text(
        "input_node_names",
        None,
        "The inputs, written as in --output_node_names. Default: paired by name or by shape.",
    )
    flags.text(
        "input_shapes",
        None,
        "The shapes of the first model's inputs, if it does not record them. Separate shapes with "
        "colons, and write ? for any size: ?,224,224,3:?,10",
    )
    flags.text("constants", None, "Values for scalar placeholders, as in keep_prob=1,is_test=true")
    flags.switch(
        "transpose_images",
        False,
        "One model is meant to be NHWC and the other NCHW: transpose between the two layouts.",
    )
    flags.number(
        "max_error",
        None,
        "Accept outputs whose relative error (the norm of the difference over the norm of the "
        "first model's output) is at most this. Default: 0.1 if a model is int8, 0.01 if it is "
        "float16, and otherwise only rounding.",
    )
    flags.number(
        "min_agreement",
        None,
        "The least share of top classes, integers, strings and detections that must agree. "
        "Default: 0.9 if a model is quantized or --max_error is given, and otherwise all.",
        high=1,
    )
    flags.input_file("input_graph", "For a checkpoint: a .meta graph to use in place of its own.")
    flags.switch(
        "use_moving_averages", None, "For a checkpoint: run it with its weights' moving averages."
    )


class Pair(NamedTuple):
    """The names of one input or output in the two models."""

    first: str
    second: str


def pairs(flags: Flags, name: str) -> list[Pair]:
    """Parses the flag `name`, whose entries are NAME or FIRST=SECOND."""
    found = []
    for entry in filter(None, map(str.strip, (flags[name].value or "").split(","))):
        names = [part.strip() for part in entry.split("=")]
        if len(names) > 2 or not all(names):
            raise InputError(
                f"--{name}: {entry!r} is not valid. Write NAME, or FIRST=SECOND if the models' "
                "names differ, and separate entries with commas."
            )
        found.append(Pair(names[0], names[-1]))
    return found


def input_range(flags: Flags) -> tuple[float, float]:
    """Returns the two ends of --input_range."""
    try:
        low, high = map(float, flags.input_range.split(","))
    except ValueError:
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        raise InputError(
            f"--input_range={flags.input_range} is not valid. Write two finite numbers, the "
            "smaller first, as in --input_range=-1,1."
        )
    return low, high
