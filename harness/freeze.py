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
    options.define_flags(flags)
    registry.define_export_flags(flags, registry.models())


def main(flags: Flags) -> None:
    process.prepare()
    process.hide_gpus()
    if flags.list_nodes:
        require(flags, "checkpoint")
        from harness.export.sources import graph_files, suggestions

        stored = graph_files.read(flags.checkpoint, flags.input_graph)
        print(*suggestions.describe(stored), sep="\n")
        return
    chosen = options.read(flags)
    if chosen.checkpoint and options.holds_its_ends(chosen.checkpoint):
        _refuse_model_flags(flags)
    from harness.export.freeze import freeze  # It imports TensorFlow, so the flags come first.

    freeze(chosen, lambda checkpoint: recognise(checkpoint, flags), registry.models)


def _refuse_model_flags(flags: Flags) -> None:
    """A finished graph is not built again, so a flag such as --pooling would be ignored."""
    options.define_flags(shared := FlagSet())
    define_flags(every := FlagSet())
    for name in every.values:
        if flags[name].present and flags[name].name not in shared.values:
            raise InputError(
                f"--{name} has no effect on {flags.checkpoint}, which is a finished graph. Drop "
                "it, or give the checkpoint that the graph was made from."
            )


def recognise(checkpoint: CheckpointInfo | None, flags: Flags) -> tuple[Model, Description]:
    """The model that a checkpoint is of, with its config and its serving settings."""
    for model in registry.models(checkpoint.model if checkpoint else ""):
        if described := model.recognise(checkpoint, flags):
            return model, described
    assert checkpoint is not None, "some model freezes with random weights"
    raise InputError(
        f"--checkpoint: nothing in or beside {checkpoint.prefix} says which model it is. If "
        "harness wrote it, copy its .json file too. Otherwise name the nodes of its .meta graph "
        "with --output_node_names; --list_nodes suggests some."
    )


if __name__ == "__main__":
    app.run(main, define_flags)
