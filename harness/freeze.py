"""Exports a checkpoint as a frozen inference graph, checked before the file appears.

python -m harness.freeze --checkpoint runs/tiny --output_file model.pb
python -m harness.freeze --checkpoint runs/r50 --output_file model.onnx --runtime=onnxruntime \\
    --quantize --calibration_files='shards/train-*'
python -m harness.freeze --checkpoint old/model.ckpt-20 --list_nodes
python -m harness.freeze --checkpoint old/frozen.pb --output_file model.tflite --format=tflite
"""

from harness import app, registry
from harness.checkpoints.info import CheckpointInfo
from harness.cli.flagset import Flags, FlagSet, require
from harness.errors import InputError
from harness.export import options
from harness.host import process
from harness.spec import Description, Model


def define_flags(flags: FlagSet) -> None:
    """Defines the flags of `harness.freeze`: the general ones, and those of each model."""
    options.define_flags(flags)
    registry.define_export_flags(flags, registry.models())


def main(flags: Flags) -> None:
    """Exports --checkpoint as an inference model, such as a frozen graph, to --output_file.

    With --list_nodes it exports nothing, and prints the stored graph's likely input and output
    nodes.
    """
    process.prepare()
    process.hide_gpus()
    if flags.list_nodes:
        require(flags, "checkpoint")
        from harness.export.sources import graph_files, suggestions

        stored = graph_files.read(flags.checkpoint, flags.input_graph)
        print(*suggestions.describe(stored), sep="\n")
        return
    chosen = options.read(flags)
    if chosen.checkpoint and options.is_self_contained(chosen.checkpoint):
        _refuse_model_flags(flags)
    # This imports TensorFlow, which is slow, so the flags are checked first.
    from harness.export.freeze import freeze

    freeze(chosen, lambda checkpoint: recognise(checkpoint, flags), registry.models)


def _refuse_model_flags(flags: Flags) -> None:
    """Raises an `InputError` if an export flag of a built-in model, such as --pooling, was passed.

    It is called when --checkpoint is a SavedModel or a frozen graph. Those are not rebuilt from the
    model's code, so such a flag would be silently ignored.
    """
    options.define_flags(shared := FlagSet())
    define_flags(every := FlagSet())
    for name in every.values:
        if flags[name].present and flags[name].name not in shared.values:
            raise InputError(
                f"--{name} has no effect on {flags.checkpoint}, which is a finished graph (a "
                f"SavedModel or a frozen GraphDef). Remove --{name}, or set --checkpoint to the "
                "training checkpoint that the graph was made from."
            )


def recognise(checkpoint: CheckpointInfo | None, flags: Flags) -> tuple[Model, Description]:
    """Returns the built-in model that a checkpoint belongs to, and the settings to rebuild it with.

    The settings are a pair of JSON objects, the architecture and the serving options, from which
    the model builds its inference graph.

    Args:
        checkpoint: What is known about the checkpoint, or None for --random_weights.
        flags: The parsed flags, which supply any settings that the checkpoint does not record.

    Raises:
        InputError: No built-in model recognises the checkpoint.
    """
    for model in registry.models(checkpoint.model if checkpoint else ""):
        if described := model.recognise(checkpoint, flags):
            return model, described
    assert checkpoint is not None, "some model freezes with random weights"
    raise InputError(
        f"--checkpoint: cannot tell which model {checkpoint.prefix} belongs to. If harness wrote "
        "this checkpoint, copy the checkpoint's .json file into the same directory. Otherwise pass "
        "--output_node_names to freeze its .meta graph; --list_nodes suggests node names."
    )


if __name__ == "__main__":
    app.run(main, define_flags)
