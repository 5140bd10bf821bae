"""Turns published weights into a checkpoint: ResNets of Hugging Face transformers or timm.

python -m harness.weights import HUB_NAME_OR_FOLDER --output_dir=DIRECTORY
"""

import sys
from pathlib import Path

from harness.checkpoints import hub, lock
from harness.checkpoints.store import Store
from harness.cli import program
from harness.cli.flagset import Flags, FlagSet, require
from harness.errors import InputError
from harness.files import require_local_directory


def define_flags(flags: FlagSet) -> None:
    flags.text("output_dir", None, "A directory that holds no checkpoint yet.")


def main(flags: Flags, operands: list[str]) -> None:
    if len(operands) != 2 or operands[0] != "import":
        raise InputError(
            f"cannot make sense of {' '.join(operands)!r}. The usage is "
            "'import HUB_NAME_OR_FOLDER --output_dir=DIRECTORY'."
        )
    require(flags, "output_dir")
    store = Store(Path(flags.output_dir).expanduser())
    require_local_directory(store.directory, "--output_dir")
    if store.steps():
        raise InputError(f"--output_dir: {store.directory} holds a checkpoint. Choose another.")
    published = hub.read(operands[1])
    from harness.checkpoints import importing

    model, imported = importing.convert(published)
    with lock.exclusive(store.directory, "--output_dir"):
        importing.write(model, imported, published.name, store)


if __name__ == "__main__":
    own, others = program.split_arguments(sys.argv[1:], define_flags)
    program.run(lambda flags: main(flags, others), define_flags, own)
