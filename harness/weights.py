"""Moves weights to and from Hugging Face's format, and looks into checkpoints.

python -m harness.weights import HUB_NAME_OR_FOLDER --output_dir=DIRECTORY
python -m harness.weights export CHECKPOINT --output_dir=FOLDER
python -m harness.weights strip CHECKPOINT --output_dir=DIRECTORY
python -m harness.weights show CHECKPOINT
python -m harness.weights diff CHECKPOINT OTHER [--tolerance=1e-5]

`import` reads BERT and its heads, and the ResNets of transformers and timm. `export` writes BERT.
`strip` leaves out the state of training. `diff` exits with 1 if the weights differ.
"""

import sys
from pathlib import Path

from harness import models
from harness.bundle import find_model
from harness.checkpoints import hub, lock
from harness.checkpoints.store import Store
from harness.cli import program
from harness.cli.flagset import Flags, FlagSet, require
from harness.errors import InputError
from harness.files import require_local_directory

_OPERANDS = {"import": 1, "export": 1, "strip": 1, "show": 1, "diff": 2}


def define_flags(flags: FlagSet) -> None:
    flags.output("output_dir", None, "Where import, export and strip write. They replace nothing.")
    flags.switch("all", False, "Let show and diff cover the state of training too.")
    flags.number("tolerance", 0, "The largest absolute difference that diff passes over.")
    for model in map(find_model, models.NAMES):
        if model.publish:
            model.define_export_flags(flags)


def main(flags: Flags, operands: list[str]) -> None:
    action, *names = operands or [""]
    if len(names) != _OPERANDS.get(action):
        raise InputError(
            f"cannot make sense of {' '.join(operands)!r}. The usage is 'import "
            "HUB_NAME_OR_FOLDER', 'export CHECKPOINT', 'strip CHECKPOINT', 'show CHECKPOINT' or "
            "'diff CHECKPOINT OTHER'."
        )
    if action in ("show", "diff"):
        from harness.checkpoints import inspecting

        if action == "show":
            inspecting.show(names[0], flags.all)
        else:
            inspecting.diff(names[0], names[1], flags.all, flags.tolerance)
        return
    store = _empty_store(flags, must_be_bare=action == "export")
    published = hub.read(names[0]) if action == "import" else None
    from harness.checkpoints import importing, publishing

    if action == "export":
        publishing.export(names[0], flags, store.directory)
    elif published:
        model, imported = importing.convert(published)
        with lock.exclusive(store.directory, "--output_dir"):
            importing.write(model, imported, published.name, store)
    else:
        publishing.strip(names[0], store)


def _empty_store(flags: Flags, must_be_bare: bool) -> Store:
    require(flags, "output_dir")
    store = Store(Path(flags.output_dir).expanduser())
    require_local_directory(store.directory, "--output_dir")
    if store.steps():
        raise InputError(f"--output_dir: {store.directory} holds a checkpoint. Choose another.")
    if must_be_bare and any(store.directory.glob("*")):
        raise InputError(f"--output_dir: {store.directory} is not empty. Choose another.")
    return store


if __name__ == "__main__":
    own, others = program.split_arguments(sys.argv[1:], define_flags)
    program.run(lambda flags: main(flags, others), define_flags, own)
