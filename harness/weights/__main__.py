"""Converts weights to and from Hugging Face's format, and inspects checkpoints.

python -m harness.weights import HUB_NAME_OR_FOLDER --output_dir=DIRECTORY
python -m harness.weights export CHECKPOINT --output_dir=FOLDER
python -m harness.weights strip CHECKPOINT --output_dir=DIRECTORY
python -m harness.weights show CHECKPOINT
python -m harness.weights diff CHECKPOINT OTHER [--tolerance=1e-5]

`import` reads BERT and its heads, and the ResNets of transformers and timm. `export` writes BERT.
`strip` removes optimizer slots and counters. `show` lists the weights. `diff` exits with status 1
if the weights differ.
"""

from pathlib import Path

from harness import app, registry
from harness.checkpoints import hub
from harness.checkpoints.directory import CheckpointDir
from harness.cli.flagset import Flags, FlagSet, require
from harness.errors import InputError
from harness.host import process
from harness.storage import lock
from harness.storage.files import require_local_directory

_OPERANDS = {"import": 1, "export": 1, "strip": 1, "show": 1, "diff": 2}


def define_flags(flags: FlagSet) -> None:
    """Defines the flags of `harness.weights`."""
    flags.output(
        "output_dir",
        None,
        "The directory that import, export and strip write to. It must not hold a checkpoint, and "
        "for export it must be empty or new.",
    )
    flags.switch("all", False, "For show and diff: include optimizer slots and step counters.")
    flags.number("tolerance", 0, "For diff: the largest absolute difference that counts as equal.")
    flags.input_file(
        "labels_file",
        "For export: class names, one per line. Default: those saved with the checkpoint.",
    )
    registry.define_export_flags(flags, (model for model in registry.models() if model.publish))


def main(flags: Flags, operands: list[str]) -> None:
    """Runs the subcommand in `operands[0]` on the checkpoints that the other operands name."""
    action, *names = operands or [""]
    if len(names) != _OPERANDS.get(action):
        raise InputError(
            f"expected a subcommand and its arguments, but got {' '.join(operands)!r}. The usage "
            "is 'import HUB_NAME_OR_FOLDER', 'export CHECKPOINT', 'strip CHECKPOINT', 'show "
            "CHECKPOINT' or 'diff CHECKPOINT OTHER'."
        )
    process.hide_gpus()
    if action in ("show", "diff"):
        from harness.weights import inspecting

        if action == "show":
            inspecting.show(names[0], flags.all)
        else:
            inspecting.diff(names[0], names[1], flags.all, flags.tolerance)
        return
    store = _empty_store(flags, must_be_bare=action == "export")
    published = hub.read(names[0]) if action == "import" else None
    from harness.weights import exporting, importing

    if action == "export":
        exporting.export(names[0], flags, store.path)
    elif published:
        model, converted = importing.convert(published)
        with lock.exclusive(store.path, "--output_dir"):
            importing.write(model, converted, published.name, store)
    else:
        exporting.strip(names[0], store)


def _empty_store(flags: Flags, must_be_bare: bool) -> CheckpointDir:
    """Returns --output_dir as a `CheckpointDir`, after checking that nothing would be overwritten.

    Raises `InputError` if the directory holds a checkpoint or, with `must_be_bare`, any file.
    """
    require(flags, "output_dir")
    store = CheckpointDir(Path(flags.output_dir).expanduser())
    require_local_directory(store.path, "--output_dir")
    if store.steps():
        raise InputError(
            f"--output_dir: {store.path} already holds a checkpoint, which is never overwritten. "
            "Pass a new directory."
        )
    if must_be_bare and any(store.path.glob("*")):
        raise InputError(f"--output_dir: {store.path} is not empty. Pass a new directory.")
    return store


if __name__ == "__main__":
    app.run_with_operands(main, define_flags)
